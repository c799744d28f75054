"""From physical units to a model's inputs, by statistics of the training shots alone.

Every normaliser centres and scales a signal, transforms it, clips it and smooths it, in that order.
A signal's recent changes, if they are asked for, are treated as further signals. The types are in
normaliser_types.py.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from frnn.preprocess.derive import MAX_LOOK_BACK
from frnn.preprocess.features import banded, changes_stage, in_bands, with_changes, with_changes_at
from frnn.preprocess.normaliser_types import METHODS, Knots, Method, columns_of
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Shot, Signal
from frnn.primitives.step import Array, Held, Stage
from frnn.primitives.threads import in_threads

_VALUES_AT_ONCE, _FEWEST_STEPS_AT_ONCE = 2**17, 256
"""A long shot is normalised in pieces that stay in the processor's cache."""
_Fit = tuple[float, float, Knots]
"""One signal's part of a `Scaling`."""


class NormaliserSettings(Settings):
    type: str = "robust"
    clip: float | None = Field(None, gt=0, le=60_000)
    """Outputs stay within plus or minus this. None means 10 for `robust`, else 100."""
    window: int = Field(10, ge=1, le=10_000)
    """The number of time steps that `averagevar` averages."""
    window_decay: float = Field(2.0, gt=0)
    """The number of time steps over which its weights fall by a factor e."""
    mark_missing: bool = True
    """Also feed the model one flag for each signal, which is set while that signal is missing."""
    bands: int | None = Field(None, ge=1)
    """First average neighbouring channels of a profile, so that it has at most this many."""
    changes: tuple[Annotated[int, Field(ge=1, le=MAX_LOOK_BACK)], ...] = Field((), max_length=8)
    """Also feed it each signal's change over each of these numbers of time steps."""

    @field_validator("type")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"should be one of {', '.join(METHODS)}")
        return name


class Scaling(Settings):
    """Each signal becomes (x - centre) * gain. A profile's channels share one centre and gain.

    The gain is zero for a signal that never varied in training, since a model knows nothing of it.
    """

    centre: tuple[float, ...]
    gain: tuple[float, ...]
    knots: tuple[Knots, ...] = ()
    """Further fitted numbers for each signal, such as the quantiles of its scaled values."""


def unused_keys(settings: NormaliserSettings) -> list[str]:
    """The keys that are off their default, although the chosen type does not read them."""
    read = ("type", "clip", "mark_missing", "bands", "changes", *METHODS[settings.type].keys)
    changed = settings.model_dump(exclude_defaults=True)
    return [f"data.normaliser.{key}" for key in changed if key not in read]


class Normaliser(Settings):
    settings: NormaliserSettings
    channels: tuple[int, ...]
    """The number of channels of each signal."""
    machines: dict[str, Scaling]
    pooled: Scaling
    """Fitted to all machines together, for a machine that training never saw."""

    @property
    def banded(self) -> tuple[int, ...]:
        """The number of channels of each signal as a model sees it."""
        return banded(self.channels, self.settings.bands)

    @property
    def scaled(self) -> tuple[int, ...]:
        """The width of all that is scaled: the signals, then their changes over each span."""
        return self.banded * (1 + len(self.settings.changes))

    @property
    def inputs(self) -> tuple[int, ...]:
        """The width of each of a model's inputs: those, then any flags."""
        flags = (1,) * len(self.channels) if self.settings.mark_missing else ()
        return self.scaled + flags

    @property
    def features(self) -> int:
        return sum(self.inputs)

    @property
    def smooths(self) -> bool:
        """Whether an input depends on the inputs before it, beyond `scale_step`."""
        return METHODS[self.settings.type].smooth is not Method.smooth

    def scaling(self, machine: str) -> Scaling:
        return self.machines.get(machine, self.pooled)

    def __call__(self, shot: Shot) -> np.ndarray:
        """(steps, features) float32, all finite. A row depends on no later row."""
        method, scaling = self._method(), self.scaling(shot.id.machine)
        limit = self.settings.clip or method.default_clip
        centre, gain = self._by_channel(scaling.centre), self._by_channel(scaling.gain)
        values = in_bands(np, shot.values, self.channels, self.settings.bands)
        values = with_changes(values, self.settings.changes)
        x = np.empty(values.shape, np.float32)
        steps = max(_VALUES_AT_ONCE // len(centre), _FEWEST_STEPS_AT_ONCE)
        for start in range(0, len(x), steps):
            with np.errstate(over="ignore", invalid="ignore"):
                piece = values[start : start + steps] - centre
                piece *= gain
            piece = method.transform(piece, scaling.knots)
            np.clip(piece, -limit, limit, out=piece)
            piece[np.isnan(piece)] = 0
            x[start : start + steps] = piece
        x = method.smooth(x)
        return np.hstack([x, shot.missing]) if self.settings.mark_missing else x

    def stage(self, xp: ModuleType, machine: str) -> Stage:
        """The one-step form. It takes the held signals in order, and whether the shot has begun."""
        smoothing = self._method().smooth_stage(xp)
        changes = changes_stage(xp, self.settings.changes, sum(self.banded))

        def advance(state: Any, signals: Sequence[Held], begun: Array) -> tuple[Any, Array]:
            x = xp.where(begun, xp.concatenate([signal.values for signal in signals]), np.nan)
            x = in_bands(xp, x, self.channels, self.settings.bands)
            past, x = changes.advance(state[0], x)
            recent, x = smoothing.advance(state[1], self.scale_step(xp, x, machine), begun)
            flags = xp.stack([signal.missing for signal in signals]).astype(np.float32)
            return (past, recent), xp.concatenate([x, flags]) if self.settings.mark_missing else x

        return Stage((changes.state, smoothing.state), advance)

    def scale_step(self, xp: ModuleType, x: Array, machine: str) -> Array:
        """Scale, transform and clip one time step's signals and changes. NaN becomes zero."""
        method, scaling = self._method(), self.scaling(machine)
        limit = self.settings.clip or method.default_clip
        x = (x - self._by_channel(scaling.centre)) * self._by_channel(scaling.gain)
        known = ~xp.isnan(x)
        x = method.transform_step(xp, xp.where(known, x, 0), scaling.knots)
        return xp.where(known, x.clip(-limit, limit), 0)

    def _method(self) -> Method:
        return METHODS[self.settings.type](self.settings, self.scaled)

    def _by_channel(self, values: Sequence[float]) -> np.ndarray:
        return np.repeat(values, self.scaled).astype(np.float32)


def fit_normaliser(
    settings: NormaliserSettings,
    signals: Sequence[Signal],
    shots: Iterable[Any],
    map_shots: Callable[..., Iterable[Any]] = in_threads,
) -> Normaliser:
    """Held values do not count, so a dead diagnostic cannot drag its signal's statistics.

    With a store's `map` as `map_shots`, the `shots` are its entries.
    """
    channels = tuple(signal.channels for signal in signals)
    copies = 1 + len(settings.changes)
    scaled = banded(channels, settings.bands) * copies
    method, columns = METHODS[settings.type](settings, scaled), columns_of(scaled)
    signal_of_column = np.tile(np.arange(len(signals)), copies).repeat(scaled)

    def summarise(shot: Shot) -> tuple[str, list[np.ndarray | None]]:
        values = in_bands(np, shot.values, channels, settings.bands)
        # Only the changes are slow enough to be worth taking at a sample of the time steps.
        if not settings.changes or (steps := method.sample(len(values))) is None:
            values, missing = with_changes(values, settings.changes), shot.missing
        else:
            values, missing = with_changes_at(values, settings.changes, steps), shot.missing[steps]
        known = np.isfinite(values)
        if missing.any():
            known &= ~missing.T[signal_of_column].T
        if max(scaled) > 1:
            measured = [values[:, own].ravel()[known[:, own].ravel()] for own in columns]
        elif known.all():
            measured = list(values.T)
        else:  # One mask serves all, since each call to NumPy hands over the GIL.
            joined, ends = values.T[known.T], known.sum(axis=0).cumsum().tolist()
            measured = [joined[start:end] for start, end in pairwise([0, *ends])]
        return shot.id.machine, [method.summarise(x) if len(x) else None for x in measured]

    summaries: dict[str, list[list[np.ndarray]]] = defaultdict(lambda: [[] for _ in scaled])
    for machine, own in map_shots(summarise, shots):
        for k, summary in enumerate(own):
            if summary is not None:
                summaries[machine][k].append(summary)
    everything = ([s for own in summaries.values() for s in own[k]] for k in range(len(scaled)))
    fits = list(in_threads(functools.partial(_fit, method), everything))

    def fit_machine(own: list[list[np.ndarray]]) -> Scaling:
        """A signal that the machine lacks takes its pooled statistics, as all do on a lone one."""
        return _scaling(
            _fit(method, signal) if signal and len(summaries) > 1 else fit
            for signal, fit in zip(own, fits, strict=True)
        )

    machines = dict(zip(summaries, in_threads(fit_machine, summaries.values()), strict=True))
    pooled = _scaling(fits)
    return Normaliser(settings=settings, channels=channels, machines=machines, pooled=pooled)


def _fit(method: Method, summaries: list[np.ndarray]) -> _Fit:
    centre, spread = method.centre_and_spread(summaries) if summaries else (0.0, 0.0)
    gain = 1 / float(spread) if np.float64(spread) > np.finfo(np.float32).tiny else 0.0
    return float(centre), gain, method.knots(summaries, float(centre), gain)


def _scaling(fits: Iterable[_Fit]) -> Scaling:
    centre, gain, knots = zip(*fits, strict=True)
    return Scaling(centre=centre, gain=gain, knots=knots if any(knots) else ())
