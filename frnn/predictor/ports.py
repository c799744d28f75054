"""What a predictor is fed, and on which machine."""

from dataclasses import dataclass

import numpy as np

from frnn.evaluate.rules import describe_rule
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.preprocess.calibrate import conversion
from frnn.preprocess.normalise import Scaling
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds
from frnn.primitives.shot import UNNAMED_MACHINE
from frnn.primitives.step import Port


@dataclass(frozen=True)
class StepSpec:
    predictor: Predictor
    recipe: ResolvedRecipe
    """The predictor's signals, as this machine records them."""
    machine: str
    delay: bool = False
    """Samples come at their time stamps, so the step itself must wait out each latency."""

    @property
    def design(self) -> PredictorSpec:
        return self.predictor.design

    @property
    def scaling(self) -> Scaling:
        normaliser = self.design.normaliser
        return normaliser.machines.get(self.machine, normaliser.pooled)

    @property
    def measured(self) -> dict[str, SignalRecipe]:
        """The signals of a sample, in its order."""
        return {name: how for name, how in self.recipe.signals.items() if not how.derive}

    @property
    def places(self) -> dict[str, slice]:
        """Of each signal in a sample."""
        return spans(self.measured)

    @property
    def level(self) -> float | None:
        """What the window's signal must reach for a shot to begin."""
        threshold = self.recipe.window.threshold if self.recipe.window else None
        if not isinstance(threshold, dict):
            return threshold
        if self.machine not in threshold:
            raise InputError(f"window.threshold has no value for the machine '{self.machine}'")
        return threshold[self.machine]


def spans(signals: dict[str, SignalRecipe]) -> dict[str, slice]:
    """Where each signal lies when their channels stand side by side."""
    ends = np.cumsum([0, *(how.channels or 1 for how in signals.values())]).tolist()
    return dict(zip(signals, map(slice, ends[:-1], ends[1:]), strict=True))


def unit_fed(how: SignalRecipe) -> str:
    return how.source_unit or how.unit or ""


def factor(how: SignalRecipe) -> float:
    """From what is fed, or derived, to what the predictor sees."""
    return how.scale * (1 if how.derive else conversion(unit_fed(how), how.unit or ""))


def input_ports(wiring: StepSpec) -> tuple[Port, ...]:
    labels = [
        label
        for name, how in wiring.measured.items()
        for label in [_label(name, how, wiring.delay)] * (how.channels or 1)
    ]
    sample = (
        "what has arrived since the last step, in this order and these units. Pass NaN where "
        "nothing has. That, an infinity and a value out of range are gaps, over which the last "
        "good value is held, and marked missing once it is too old."
    )
    age = (
        "for each signal, the seconds from its sample's arrival until this step. Zeros are exact "
        "for signals that are sampled on the steps."
    )
    return (
        Port("time", "seconds on the shot's clock, as in the training data.", np.float64),
        Port("sample", sample, np.float64, tuple(labels)),
        Port("age", age, np.float64, tuple(wiring.measured), optional=True),
    )


def output_ports(design: PredictorSpec) -> tuple[Port, ...]:
    ports = [
        Port("score", "After the alarm rule; the lowest float while the alarm is not armed."),
        Port("alarm", "From the first score above the threshold until the next reset.", np.bool_),
        Port("begun", "Whether the shot has begun. Until then the rest means nothing.", np.bool_),
    ]
    if design.target.type == "hazard" and not design.model.is_baseline:
        horizons = tuple(f"{1e3 * horizon:g}ms" for horizon in design.objective.horizons)
        ports.append(Port("within", "The chance of a disruption within:", labels=horizons))
    if design.causes and not design.model.is_baseline:
        ports.append(Port("causes", "The chance of each cause:", labels=design.causes))
    return tuple(ports)


def describe(wiring: StepSpec) -> tuple[str, ...]:
    design, recipe, machine = wiring.design, wiring.recipe, wiring.machine
    about = f"A disruption predictor: {design.model.type}"
    about += f", an ensemble of {design.model.ensemble}" * (design.model.ensemble > 1)
    about += f", for the machine '{machine}'" * (machine != UNNAMED_MACHINE) + "."
    if machine not in design.normaliser.machines:
        about += " Training never saw this machine, so the statistics are those of all others."
    if design.simulated:
        about += " It was trained on SIMULATED shots, and says nothing about a real machine."
    begins = "The shot begins at the first step after the reset."
    if recipe.window:
        unit = recipe.signals[recipe.window.signal].unit
        begins = (
            f"The shot begins at the first step at which the magnitude of {recipe.window.signal}, "
            f"once scaled, reaches {f'{wiring.level:g} {unit}'.strip()}; until then samples are "
            "only held. Training cut each shot at the last such sample, which cannot be known in "
            "time: steps go on, and alarms after that point were never judged."
        )
    paragraphs = [
        about,
        f"Reset before each shot, then step once every {milliseconds(recipe.dt)}, whether or not "
        f"a sample has come. {begins}",
        f"{describe_rule(design.alarm, recipe.layout)} The threshold is "
        f"{wiring.predictor.threshold:.9g}.",
    ]
    if any(how.latency for how in wiring.measured.values()):
        paragraphs.append(
            "Pass samples at their time stamps, as recorded: each is held back by its latency."
            if wiring.delay
            else "Pass each sample when it arrives. Training assumed the latencies that are "
            "listed with the signals, and they are not added again."
        )
    if derived := [name for name, how in recipe.signals.items() if how.derive]:
        paragraphs.append(f"Derived inside: {', '.join(derived)}.")
    return tuple(paragraphs)


def _label(name: str, how: SignalRecipe, delay: bool) -> str:
    parts = [f"{name} in {unit_fed(how)}" if unit_fed(how) else f"{name}, as in the training data"]
    if how.channel is not None:
        parts.append(f"channel {how.channel} alone")
    if grid := how.grid:
        parts.append(f"on {grid.points} even points from {grid.start:g} to {grid.stop:g}")
    if how.scale != 1:
        parts.append(f"multiplied inside by {how.scale:g}")
    if how.absolute:
        parts.append("of either sign")
    limits = zip(("from", "up to"), how.valid, strict=True)
    if valid := " ".join(f"{word} {limit:g}" for word, limit in limits if limit is not None):
        parts.append(f"valid {valid} {how.unit or ''}".strip())
    if how.latency:
        parts.append(f"{'held back' if delay else 'late'} by {milliseconds(how.latency)}")
    return ", ".join([*parts, f"missing after {milliseconds(how.max_age or 0)}"])
