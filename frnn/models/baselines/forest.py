"""A random forest."""

from collections.abc import Iterable

from sklearn.ensemble import RandomForestClassifier

from frnn.models.baseline import Arrays, Example
from frnn.models.baselines._features import Sample
from frnn.models.baselines._trees import Trees, as_arrays


class Forest(Trees):
    def fit(self, examples: Iterable[Example], seed: int) -> Arrays:
        sample, _ = self.sample(examples, seed)
        return as_arrays(self.grow(sample, seed).estimators_, gain=1 / self.task.settings.trees)

    def grow(self, sample: Sample, seed: int) -> RandomForestClassifier:
        """Each tree has a seed of its own, so the forest is the same on any number of cores."""
        forest = RandomForestClassifier(
            self.task.settings.trees, min_samples_leaf=3, max_samples=0.3, random_state=seed
        )
        forest.set_params(n_jobs=-1).fit(sample.rows, sample.positive)
        return forest.set_params(n_jobs=1)  # Threads would add up the trees' scores in any order.
