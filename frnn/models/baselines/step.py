# mypy: ignore-errors
from frnn.models.baseline import make_baseline


def baseline_stage(task, weights):
    return make_baseline(task).stage(weights)
