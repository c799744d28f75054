"""Two layers of support vector machines, in the manner of JET's APODIS.

Each of three consecutive windows has a machine with a Gaussian kernel, which sees every signal's
mean and the standard deviation of its spectrum. A linear machine combines their decisions.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import rfft
from sklearn.svm import SVC, LinearSVC

from frnn.models.baseline import Arrays, Example, Layout
from frnn.models.baselines._features import FeatureBaseline, Sample, scaled, scaling
from frnn.primitives.errors import InputError

_WINDOWS, _FOLDS = 3, 3
_FEWEST_STEPS = 4
"""A shorter window has a single frequency beside its mean, and so no deviation."""
_VALUES_AT_ONCE = 2**22


class Svm(FeatureBaseline):
    reads = ("samples", "window")
    default_samples = 4000
    layout: ClassVar[Layout] = {
        "centre": (np.float32, "columns"),
        "gain": (np.float32, "columns"),
        "vectors": (np.float32, "vectors columns"),
        "duals": (np.float32, f"{_WINDOWS} vectors"),
        "offsets": (np.float32, f"{_WINDOWS}"),
        "gamma": (np.float32, ""),
        "mixture": (np.float32, f"{_WINDOWS}"),
        "bias": (np.float32, ""),
    }

    @property
    def window(self) -> int:
        """In time steps."""
        return max(round(self.task.settings.window / self.task.dt), _FEWEST_STEPS)

    @property
    def lags(self) -> np.ndarray:
        return np.arange(_WINDOWS * self.window)

    def features(self, inputs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The means and the spectral deviations in each window, the newest window first."""
        length = self.window
        ends, places = np.unique(steps[:, None] - length * np.arange(_WINDOWS), return_inverse=True)
        first = max(ends.min(initial=len(inputs)) - length, 0)
        series, summaries = self.levels(inputs[first : steps.max(initial=0) + 1]), []
        pieces = 1 + len(ends) * length * series.shape[1] // _VALUES_AT_ONCE
        for some in np.array_split(ends, pieces):
            windows = series[np.maximum(some[:, None] - first + np.arange(1 - length, 1), 0)]
            spectra = np.abs(rfft(windows, axis=1)[:, 1:])
            summaries.append(np.hstack([windows.mean(axis=1), spectra.std(axis=1)]))
        return np.concatenate(summaries)[places].reshape(len(steps), _WINDOWS * 2 * series.shape[1])

    def step_features(self, past: jax.Array) -> jax.Array:
        """Here each window runs backwards in time, which changes no Fourier magnitude."""
        length = self.window
        windows = past.reshape(_WINDOWS, length, -1)
        phase = 2 * np.pi / length * np.outer(np.arange(1, length // 2 + 1), np.arange(length))
        real, imag = (jnp.einsum("ft,wtl->wfl", wave(phase), windows) for wave in (np.cos, np.sin))
        spread = jnp.sqrt(real**2 + imag**2).std(axis=1)
        return jnp.hstack([windows.mean(axis=1), spread]).ravel()

    def fit(self, examples: Iterable[Example], seed: int) -> Arrays:
        sample, _ = self.sample(examples, seed)
        weights = scaling(sample.rows)
        rows = scaled(sample.rows, weights)
        machines, combiner = train(sample._replace(rows=rows))
        duals = np.zeros((_WINDOWS, len(rows)))
        for dual, machine in zip(duals, machines, strict=True):
            dual[machine.support_] = machine.dual_coef_[0]
        support = duals.any(axis=0)
        fitted = {
            "vectors": rows[support],
            "duals": duals[:, support],
            "offsets": [machine.intercept_[0] for machine in machines],
            "gamma": machines[0].gamma,
            "mixture": combiner.coef_[0],
            "bias": combiner.intercept_[0],
        }
        return weights | {name: np.asarray(array, np.float32) for name, array in fitted.items()}

    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        decisions = []
        windows = jnp.split(scaled(rows, weights), _WINDOWS, axis=1)
        for k, vectors in enumerate(jnp.split(weights["vectors"], _WINDOWS, axis=1)):
            norms = jnp.sum(windows[k] ** 2, axis=1)[:, None] + jnp.sum(vectors**2, axis=1)[None]
            squares = jnp.maximum(norms - 2 * windows[k] @ vectors.T, 0)
            kernel = jnp.exp(-weights["gamma"] * squares)
            decisions.append(kernel @ weights["duals"][k] + weights["offsets"][k])
        return jnp.stack(decisions, axis=1) @ weights["mixture"] + weights["bias"]


def train(sample: Sample) -> tuple[list[SVC], LinearSVC]:
    """The second layer learns from decisions on shots that the first had not seen."""
    windows, positive = np.split(sample.rows, _WINDOWS, axis=1), sample.positive
    fold, unseen = _folds(sample), np.empty((len(positive), _WINDOWS))
    for held in (fold == k for k in np.unique(fold)):
        for k, rows in enumerate(windows):
            unseen[held, k] = _machine(rows[~held], positive[~held]).decision_function(rows[held])
    combiner = LinearSVC(class_weight="balanced", dual=False).fit(unseen, positive)
    return [_machine(rows, positive) for rows in windows], combiner


def _machine(rows: np.ndarray, positive: np.ndarray) -> SVC:
    return SVC(gamma=1 / rows.shape[1], class_weight="balanced").fit(rows, positive)


def _folds(sample: Sample) -> np.ndarray:
    """Keep consecutive shots together, as they are alike, and share out the disruptive ones."""
    disruptive = np.unique(sample.shot[sample.positive])
    starts = [part[0] for part in np.array_split(disruptive, _FOLDS)[1:] if len(part)]
    fold = np.searchsorted(starts, sample.shot, side="right")
    if len(np.unique(fold[~sample.positive])) < 2:
        raise InputError("the svm baseline needs more training shots, both disruptive and clean")
    return fold
