# mypy: ignore-errors
from frnn.models.baseline import make_baseline
from frnn.models.baselines.neighbours import similar_moments  # noqa: F401


def fit_baseline(task, examples, seed):
    return make_baseline(task).fit(examples, seed)


def score_baseline(task, weights, inputs, devices):
    return [scores[:, 0] for scores in make_baseline(task).score(weights, inputs, devices)]
