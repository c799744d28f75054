"""What a network's output is trained to mean: one class for each `target.type`.

A target is a function of the lead, the seconds to the disruption, which is infinite throughout a
clean shot. Under every target a higher score is more dangerous.

Configurations take their choices from here and must load without JAX. So this file does not import
it: each method takes `jax.numpy` from the array that it is given.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from frnn.evaluate.alarms import TIME_TOLERANCE

if TYPE_CHECKING:
    from jax import Array

    from frnn.models.settings import TargetSettings

TARGETS: dict[str, type[Target]] = {}

UNKNOWN_CAUSE = -1


class Truth(NamedTuple):
    """The labels of a patch. Each is (time, batch)."""

    lead: Array
    first: Array
    """Whether a shot begins at this time step."""
    weight: Array
    """The sample weight of the shot, or zero in padding."""
    cause: Array
    """An int32 index into `Objective.causes`, or UNKNOWN_CAUSE."""


@dataclass(frozen=True)
class Target(ABC):
    """A subclass with a `name` is a choice of `target.type`. It has one output for each horizon."""

    settings: TargetSettings

    reads: ClassVar[tuple[str, ...]] = ()
    """The keys of `target` that it uses, beyond those that every target does."""
    is_probability: ClassVar[bool] = False
    """Whether the score is the probability of a disruption within the warning time."""
    reports_horizons: ClassVar[bool] = False
    """Whether predictions gain a column for each horizon."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            TARGETS[name] = cls

    @property
    def warning(self) -> float:
        assert self.settings.warning is not None, "a resolved configuration has a warning time"
        return self.settings.warning

    @property
    def horizons(self) -> tuple[float, ...]:
        """The leads that it tells apart, in rising order. One of them is the warning time."""
        return (self.warning,)

    def scores(self, outputs: Array) -> Array:
        """From the network's outputs (..., horizons) to the score at each horizon."""
        return outputs

    @abstractmethod
    def losses(self, outputs: Array, positive: Array, truth: Truth) -> Array:
        """From outputs (time, batch, horizons) to the loss at each time step, (time, batch).

        `positive` says where the lead is under the warning time.
        """


class Binary(Target, name="binary"):
    """Cross-entropy, written as a discrete-time hazard with a single horizon.

    Output k is the log-odds of disrupting by horizon k, having lasted to the one before.
    """

    is_probability = True

    def scores(self, outputs: Array) -> Array:
        jnp = outputs.__array_namespace__()
        return -jnp.expm1(-jnp.cumsum(jnp.logaddexp(outputs, 0), axis=-1))

    def losses(self, outputs: Array, positive: Array, truth: Truth) -> Array:
        jnp, lead = outputs.__array_namespace__(), truth.lead[..., None]
        ends = jnp.array([-jnp.inf, *self.horizons])[None, None] - TIME_TOLERANCE
        at_risk, happens = lead >= ends[..., :-1], lead < ends[..., 1:]
        return jnp.sum(at_risk * jnp.logaddexp(jnp.where(happens, -outputs, outputs), 0), axis=-1)


class Hazard(Binary, name="hazard"):
    reads = ("horizons",)
    reports_horizons = True

    @property
    def horizons(self) -> tuple[float, ...]:
        others = self.settings.horizons or [share * self.warning for share in (0.25, 0.5, 2.0)]
        return tuple(sorted({self.warning, *others}))


class Hinge(Target, name="hinge"):
    def losses(self, outputs: Array, positive: Array, truth: Truth) -> Array:
        jnp, output = outputs.__array_namespace__(), outputs[..., 0]
        shortfall = 1 - jnp.where(positive, output, -output)
        return jnp.where(shortfall <= 0, 0, shortfall)


class MaxHinge(Hinge, name="maxhinge"):
    """Within a patch, the weight of all of a shot's time steps goes to its highest one."""

    def losses(self, outputs: Array, positive: Array, truth: Truth) -> Array:
        jnp, (length, batch) = outputs.__array_namespace__(), truth.first.shape
        # Each shot of the patch gets a number under length * batch.
        shot = jnp.cumsum(truth.first.at[0].set(False), axis=0) + length * jnp.arange(batch)[None]
        live = truth.weight > 0
        output = jnp.where(live, outputs[..., 0], -jnp.inf)
        highest = live & (output == jnp.full(shot.size, -jnp.inf).at[shot].max(output)[shot])
        steps, ties = (jnp.zeros(shot.size).at[shot].add(marks)[shot] for marks in (live, highest))
        return super().losses(outputs, positive, truth) * (highest * steps / jnp.maximum(ties, 1))


class Regression(Target):
    """Least squares against a function of u, the lead over the warning time and at most 1."""

    @abstractmethod
    def label(self, u: Array) -> Array:
        """Falls as u rises, and is of order one."""

    def losses(self, outputs: Array, positive: Array, truth: Truth) -> Array:
        return (outputs[..., 0] - self.label((truth.lead / self.warning).clip(0, 1))) ** 2


class Ttd(Regression, name="ttd"):
    def label(self, u: Array) -> Array:
        return -u.__array_namespace__().log10(u + 0.01)


class TtdInv(Regression, name="ttdinv"):
    def label(self, u: Array) -> Array:
        return 0.25 / (u + 0.1)


class TtdLinear(Regression, name="ttdlinear"):
    def label(self, u: Array) -> Array:
        return 1 - u
