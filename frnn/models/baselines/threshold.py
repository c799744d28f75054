"""One signal against a threshold, as in the locked-mode trips that protect most tokamaks."""

import logging
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

from frnn.models.baselines.base import Arrays, Example, Layout, Task, check_indices, check_layout
from frnn.models.baselines.features import by_signal
from frnn.models.baselines.sample import in_time
from frnn.primitives.errors import InputError, suggest

log = logging.getLogger(__name__)

_LAYOUT: Layout = {"signal": (np.int32, ""), "sign": (np.float32, "")}
_SIGNS = {"above": 1, "below": -1}


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    """Of the signals and directions left open, the pair with the best `auc` on these shots."""
    candidates = _candidates(task)
    signal, direction = _best(task, examples, candidates) if candidates[1:] else candidates[0]
    log.info("watching for %s %s a threshold", task.signals[signal].name, direction)
    return {"signal": np.array(signal, np.int32), "sign": np.array(_SIGNS[direction], np.float32)}


def score(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    check_layout(task, weights, _LAYOUT)
    check_indices(task, weights, "signal", len(task.signals))
    watched = [by_signal(task, shot)[int(weights["signal"])].mean(axis=1) for shot in inputs]
    return weights["sign"] * np.concatenate(watched)


def _candidates(task: Task) -> list[tuple[int, str]]:
    names, given = [signal.name for signal in task.signals], task.settings
    if given.signal is not None and given.signal not in names:
        hint = suggest(given.signal, names) or f"; they are {', '.join(names)}"
        raise InputError(f"model.baseline.signal: '{given.signal}' is not among the signals{hint}")
    return [
        (index, direction)
        for index, name in enumerate(names)
        for direction in _SIGNS
        if given.signal in (None, name) and given.direction in (None, direction)
    ]


def _best(
    task: Task, examples: Iterable[Example], candidates: list[tuple[int, str]]
) -> tuple[int, str]:
    peaks, disruptive, lowest = [], [], np.finfo(np.float16).min
    for example in examples:
        useful = example.inputs[in_time(task, example.lead)]
        means = [values.mean(axis=1) for values in by_signal(task, useful)]
        peaks.append([(_SIGNS[side] * means[k]).max(initial=lowest) for k, side in candidates])
        disruptive.append(bool(np.isfinite(example.lead).any()))
    if len(set(disruptive)) < 2:
        raise InputError("choosing a threshold's signal needs disruptive and clean training shots")
    return candidates[np.argmax([roc_auc_score(disruptive, peak) for peak in np.transpose(peaks)])]
