"""Finds how long before a disruption its precursors show, which no rule can know."""

import math
from collections.abc import Sequence
from operator import methodcaller

import numpy as np

from frnn.config import Config
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.preprocess.features import banded, in_bands, with_changes_at
from frnn.preprocess.splits import left_out_shots
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import Shot, lead_of
from frnn.primitives.threads import in_threads

_SHOTS_OF_A_CLASS = 300
_MOST_ROWS, _MOST_VALUES, _ROWS_OF_A_CLASS = 100_000, 20_000_000, 5_000
_FOLDS, _TREES, _MOST_FEATURES, _BANDS = 3, 30, 60, 8
_FALSE_SHARE = 0.1


def precursor_window(
    windows: Sequence[float],
    spans: Sequence[int],
    config: Config,
    store: Store,
    entries: Sequence[Entry],
) -> float:
    """Give the one of the rising `windows`, in seconds, that just covers the precursors.

    A forest scores time steps of shots that it left out, from the signals and their changes over
    `spans`. A step stands out if it scores above nine in ten of the clean shots' steps. The share
    that do falls with the time to the disruption, and the window chosen is the first to reach past
    where it has fallen half way to chance. A longer target would ask the network to foresee what
    does not show yet, and a shorter one leaves it too few examples. If nothing stands out, the
    longest is chosen.
    """
    fold, lead, inputs = _thinned(spans, config.data.split.block, store, entries)
    timely = lead >= config.alarm.min_warning - TIME_TOLERANCE
    band = np.searchsorted(np.array(windows) - TIME_TOLERANCE, lead, side="right")
    nearness = 1 - band / len(windows)
    scores = _out_of_fold_scores(inputs[timely], nearness[timely], fold[timely], config.seed)
    stands_out = scores > np.quantile(scores[np.isinf(lead[timely])], 1 - _FALSE_SHARE)
    steps, found = np.bincount(band[timely]), np.bincount(band[timely], weights=stands_out)
    excess = (found / np.maximum(steps, 1))[: len(windows)] - _FALSE_SHARE
    last = max(np.flatnonzero(excess >= excess.max(initial=0) / 2), default=len(windows))
    return windows[min(int(last) + 1, len(windows) - 1)]


def _out_of_fold_scores(
    inputs: np.ndarray, nearness: np.ndarray, fold: np.ndarray, seed: int
) -> np.ndarray:
    """Estimate each row's `nearness` to a disruption by a forest that never saw its `fold`."""
    from sklearn.ensemble import ExtraTreesRegressor  # slow to load

    scores, rng = np.zeros(len(inputs)), np.random.default_rng(seed)
    features = max(1, min(int(0.3 * inputs.shape[1]), _MOST_FEATURES))
    for held_out in (fold == number for number in np.unique(fold)):
        classes = (np.flatnonzero(~held_out & own) for own in (nearness > 0, nearness == 0))
        rows = np.concatenate([rng.permutation(own)[:_ROWS_OF_A_CLASS] for own in classes])
        if len(rows):
            forest = ExtraTreesRegressor(
                _TREES, min_samples_leaf=10, max_features=features, random_state=seed, n_jobs=-1
            )
            forest.fit(np.asfortranarray(inputs[rows]), nearness[rows])
            # The forest's own threads would add up the trees' scores in any order.
            predict = methodcaller("predict", inputs[held_out], check_input=False)
            scores[held_out] = sum(in_threads(predict, forest.estimators_)) / _TREES
    return scores


def _thinned(
    spans: Sequence[int], block: int, store: Store, entries: Sequence[Entry]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the fold, the lead and the inputs of a bounded number of time steps, a row each.

    The inputs are ranks, because these trees draw their splits evenly between the extremes.
    """
    chosen: list[Entry] = []
    for disruptive in (True, False):
        own = [entry for entry in entries if entry.label and entry.label.disruptive == disruptive]
        chosen += own[:: math.ceil(len(own) / _SHOTS_OF_A_CLASS)]
    channels = [signal.channels for signal in store.recipe.layout]
    columns = sum(banded(channels, _BANDS)) * (1 + len(spans))
    most_rows = min(_MOST_ROWS, _MOST_VALUES / columns)
    stride = math.ceil(sum(entry.steps for entry in chosen) / most_rows)

    def thin(shot: Shot) -> tuple[np.ndarray, np.ndarray]:
        steps = np.arange(0, len(shot.time), stride)
        values = in_bands(np, shot.values, channels, _BANDS)
        return lead_of(shot.time[steps], shot.label), with_changes_at(values, spans, steps)

    leads, rows = zip(*store.map(thin, chosen), strict=True)
    left_out = left_out_shots([entry.id for entry in chosen], _FOLDS, block)
    inputs = np.stack(list(in_threads(_ranks, np.nan_to_num(np.concatenate(rows)).T)), axis=1)
    return left_out.argmax(axis=1).repeat(list(map(len, leads))), np.concatenate(leads), inputs


def _ranks(values: np.ndarray) -> np.ndarray:
    """Count from 1. Values that tie share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2).astype(np.float32)[which]
