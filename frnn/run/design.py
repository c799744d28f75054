"""What is fixed about a predictor before training begins."""

from frnn.evaluate import AlarmSettings
from frnn.kernels import Loop
from frnn.models.baselines.task import Task
from frnn.models.blueprint import Blueprint
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.models.targets import Objective
from frnn.preprocess.normalise import Normaliser
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.settings import Settings


class Design(Settings):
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

    def blueprint(self, loop: Loop) -> Blueprint:
        return Blueprint(self.model, self.normaliser.inputs, self.objective.outputs, loop)
