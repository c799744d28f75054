"""Everything from raw sample to alarm, saved together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

from frnn.evaluate import AlarmSettings
from frnn.kernels import choose_loop
from frnn.models.blueprint import Blueprint, Weights
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.preprocess.normalise import Normaliser
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays
from frnn.primitives.settings import Settings
from frnn.primitives.shot import ScoredShot, Shot
from frnn.run.scoring import Scorer

PREDICTOR = Format("frnn predictor", version=1)

_VALUES_AT_ONCE = 2**27


class Design(Settings):
    """What is fixed before training begins."""

    recipe: ResolvedRecipe
    normaliser: Normaliser
    model: ModelSettings
    target: TargetSettings
    alarm: AlarmSettings
    simulated: bool

    def score(
        self, weights: Weights, shots: Iterable[Shot], devices: Sequence[jax.Device]
    ) -> list[ScoredShot]:
        """In float32 whatever training used, so that a threshold means the same on any device."""
        loop = choose_loop("scan", self.model.width, jnp.float32, devices[0])
        blueprint = Blueprint(self.model, self.normaliser.features, loop)
        scored = []
        for group in _in_groups(shots):
            scored += Scorer(group, self.normaliser, blueprint, self.target, devices)(weights)[0]
        return scored


@dataclass(frozen=True)
class Predictor:
    design: Design
    weights: Weights
    threshold: float

    def save(self, path: Path) -> None:
        with PREDICTOR.create(path) as file:
            file["design"], file["threshold"] = self.design.model_dump_json(), self.threshold
            write_arrays(file.create_group("weights"), self.weights)

    @classmethod
    def load(cls, path: Path) -> "Predictor":
        with PREDICTOR.read(path) as file:
            design = Design.model_validate_json(file["design"][()])
            return cls(design, read_arrays(file["weights"]), float(file["threshold"][()]))


def _in_groups(shots: Iterable[Shot]) -> Iterator[list[Shot]]:
    """Enough shots to fill the lanes, and few enough to fit in memory."""
    group: list[Shot] = []
    size = 0
    for shot in shots:
        group.append(shot)
        if (size := size + shot.values.size) >= _VALUES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group
