"""What a predictor is fed, and on which machine."""

from dataclasses import dataclass

import numpy as np

from frnn.preprocess.normalise import Scaling
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.preprocess.units import conversion
from frnn.primitives.errors import InputError
from frnn.run.design import Design
from frnn.run.predictor import Predictor


@dataclass(frozen=True)
class Wiring:
    predictor: Predictor
    recipe: ResolvedRecipe
    """The predictor's signals, as this machine records them."""
    machine: str
    delay: bool = False
    """Samples come at their time stamps, so the step itself must wait out each latency."""

    @property
    def design(self) -> Design:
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
