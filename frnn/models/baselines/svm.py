"""Two layers of support vector machines, in the manner of JET's APODIS.

Each of three consecutive windows has a machine with a Gaussian kernel, which sees every signal's
mean and the standard deviation of its spectrum. A linear machine combines their decisions.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import rfft
from sklearn.svm import SVC, LinearSVC

from frnn.models.baselines.base import (
    Arrays,
    Example,
    Layout,
    Task,
    check_layout,
    columns,
    described,
    map_rows,
)
from frnn.models.baselines.features import levels, scaled, scaling
from frnn.models.baselines.sample import Sample, draw
from frnn.primitives.errors import InputError

_SAMPLES = 4000
WINDOWS, _FOLDS = 3, 3
FEWEST_STEPS = 4
"""A shorter window has a single frequency beside its mean, and so no deviation."""
_VALUES_AT_ONCE = 2**22
_LAYOUT: Layout = {
    "centre": (np.float32, "columns"),
    "gain": (np.float32, "columns"),
    "vectors": (np.float32, "vectors columns"),
    "duals": (np.float32, "windows vectors"),
    "offsets": (np.float32, "windows"),
    "gamma": (np.float32, ""),
    "mixture": (np.float32, "windows"),
    "bias": (np.float32, ""),
}


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    sample, _ = draw(task, examples, three_windows, task.settings.samples or _SAMPLES, seed)
    weights = scaling(sample.rows)
    rows = scaled(sample.rows, weights)
    machines, combiner = train(sample._replace(rows=rows))
    duals = np.zeros((WINDOWS, len(rows)))
    for dual, machine in zip(duals, machines, strict=True):
        dual[machine.support_] = machine.dual_coef_[0]
    support = duals.any(axis=0)
    learnt = {
        "vectors": rows[support],
        "duals": duals[:, support],
        "offsets": [machine.intercept_[0] for machine in machines],
        "gamma": machines[0].gamma,
        "mixture": combiner.coef_[0],
        "bias": combiner.intercept_[0],
    }
    return weights | {name: np.asarray(array, np.float32) for name, array in learnt.items()}


def score(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    check_layout(task, weights, _LAYOUT, columns=columns(task, three_windows), windows=WINDOWS)
    return map_rows(decide, weights, described(task, three_windows, inputs), devices)


def three_windows(task: Task, inputs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Means and spectral deviations, newest window first. A shot was steady before it began."""
    length = max(round(task.settings.window / task.dt), FEWEST_STEPS)
    ends, places = np.unique(steps[:, None] - length * np.arange(WINDOWS), return_inverse=True)
    first = max(ends.min(initial=len(inputs)) - length, 0)
    series, summaries = levels(task, inputs[first : steps.max(initial=0) + 1]), []
    for some in np.array_split(ends, 1 + len(ends) * length * series.shape[1] // _VALUES_AT_ONCE):
        windows = series[np.maximum(some[:, None] - first + np.arange(1 - length, 1), 0)]
        spectra = np.abs(rfft(windows, axis=1)[:, 1:])
        summaries.append(np.hstack([windows.mean(axis=1), spectra.std(axis=1)]))
    return np.concatenate(summaries)[places].reshape(len(steps), WINDOWS * 2 * series.shape[1])


def train(sample: Sample) -> tuple[list[SVC], LinearSVC]:
    """The second layer learns from decisions on shots that the first had not seen."""
    windows, positive = np.split(sample.rows, WINDOWS, axis=1), sample.positive
    fold, unseen = _folds(sample), np.empty((len(positive), WINDOWS))
    for held in (fold == k for k in np.unique(fold)):
        for k, rows in enumerate(windows):
            unseen[held, k] = _machine(rows[~held], positive[~held]).decision_function(rows[held])
    combiner = LinearSVC(class_weight="balanced", dual=False).fit(unseen, positive)
    return [_machine(rows, positive) for rows in windows], combiner


def _machine(rows: np.ndarray, positive: np.ndarray) -> SVC:
    return SVC(gamma=1 / rows.shape[1], class_weight="balanced").fit(rows, positive)


def _folds(sample: Sample) -> np.ndarray:
    """Runs of neighbouring shots, which repeat one experiment, with the disruptive ones shared."""
    disruptive = np.unique(sample.shot[sample.positive])
    starts = [part[0] for part in np.array_split(disruptive, _FOLDS)[1:] if len(part)]
    fold = np.searchsorted(starts, sample.shot, side="right")
    if len(np.unique(fold[~sample.positive])) < 2:
        raise InputError("the svm baseline needs more training shots, both disruptive and clean")
    return fold


def decide(weights: Arrays, rows: np.ndarray) -> jax.Array:
    decisions = []
    windows = jnp.split(scaled(rows, weights), WINDOWS, axis=1)
    for k, vectors in enumerate(jnp.split(weights["vectors"], WINDOWS, axis=1)):
        norms = jnp.sum(windows[k] ** 2, axis=1)[:, None] + jnp.sum(vectors**2, axis=1)[None]
        squares = jnp.maximum(norms - 2 * windows[k] @ vectors.T, 0)
        likeness = jnp.exp(-weights["gamma"] * squares)
        decisions.append(likeness @ weights["duals"][k] + weights["offsets"][k])
    return jnp.stack(decisions, axis=1) @ weights["mixture"] + weights["bias"]
