"""A random forest."""

from collections.abc import Iterable

from sklearn.ensemble import RandomForestClassifier

from frnn.models.baselines.base import Arrays, Example, Task
from frnn.models.baselines.features import levels_and_changes
from frnn.models.baselines.sample import Sample, draw
from frnn.models.baselines.trees import as_arrays, sum_of_leaves

_SAMPLES = 100_000

score = sum_of_leaves


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    sample, _ = draw(task, examples, levels_and_changes, task.settings.samples or _SAMPLES, seed)
    return as_arrays(grow(task, sample, seed).estimators_, gain=1 / task.settings.trees)


def grow(task: Task, sample: Sample, seed: int) -> RandomForestClassifier:
    forest = RandomForestClassifier(
        task.settings.trees, min_samples_leaf=3, max_samples=0.3, random_state=seed
    )
    return forest.fit(sample.rows, sample.positive)
