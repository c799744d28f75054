"""Everything from raw sample to alarm, saved together."""

from dataclasses import dataclass
from pathlib import Path

from frnn.evaluate import AlarmSettings
from frnn.models.baselines.base import Task
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, Weights
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.models.targets import Objective
from frnn.preprocess.normalise import Normaliser
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays
from frnn.primitives.settings import Settings


class PredictorSpec(Settings):
    recipe: ResolvedRecipe
    normaliser: Normaliser
    model: ModelSettings
    target: TargetSettings
    causes: tuple[str, ...] = ()
    """That the second head tells apart, if there is one."""
    alarm: AlarmSettings
    simulated: bool

    @property
    def objective(self) -> Objective:
        return Objective(self.target, self.causes)

    @property
    def task(self) -> Task:
        """For a baseline."""
        model, signals = self.model, tuple(self.recipe.layout)
        times = self.recipe.dt, self.objective.warning, self.alarm.min_warning
        return Task(model.type, model.baseline, signals, *times)

    def blueprint(self, loop: RnnBackend) -> NetworkModel:
        return NetworkModel(self.model, self.normaliser.inputs, self.objective.outputs, loop)


PREDICTOR = Format("frnn predictor", version=1)


@dataclass(frozen=True)
class Predictor:
    design: PredictorSpec
    weights: Weights
    threshold: float

    def save(self, path: Path) -> None:
        with PREDICTOR.create(path) as file:
            file["design"], file["threshold"] = self.design.model_dump_json(), self.threshold
            write_arrays(file.create_group("weights"), self.weights)

    @classmethod
    def load(cls, path: Path) -> "Predictor":
        with PREDICTOR.read(path) as file:
            design = PredictorSpec.model_validate_json(file["design"][()])
            return cls(design, read_arrays(file["weights"]), float(file["threshold"][()]))
