"""Finds how long before a disruption its precursors show, which no rule can know."""

from collections.abc import Sequence

import numpy as np

from frnn.config import Config
from frnn.evaluate import roc
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.preprocess.normalise import Changes
from frnn.preprocess.splits import left_out_shots
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import ScoredShot, lead_of

_SHOTS_OF_A_CLASS = 300
_ROWS_SCORED, _ROWS_FITTED = 100_000, 20_000
_MOST_COLUMNS = 200
_FOLDS, _TREES = 3, 40


def best_window(
    windows: Sequence[float], config: Config, store: Store, entries: Sequence[Entry]
) -> float:
    """Give the one of `windows`, in seconds, that makes the best target for these labelled shots.

    A forest learns the chance of a disruption within every window at once. Each chance is then
    judged as an alarm score, on shots that the forest left out. As all share the same trees, they
    differ by little but the window. The work is bounded, and takes a few seconds.
    """
    from sklearn.ensemble import ExtraTreesRegressor  # slow to load

    shots, inputs = _thinned(config, store, entries)
    lead = np.concatenate([lead_of(shot.time, shot.label) for shot in shots])
    within = lead[:, None] < np.array([windows]) - TIME_TOLERANCE
    steps, rng = [len(shot.time) for shot in shots], np.random.default_rng(config.seed)
    left_out = left_out_shots([shot.id for shot in shots], _FOLDS, config.data.split.block)
    scores = np.zeros(within.shape, np.float32)
    for held_out in left_out.repeat(steps, axis=0).T:
        usable = ~held_out & (lead >= config.alarm.min_warning - TIME_TOLERANCE)
        classes = (np.flatnonzero(usable & (within.any(axis=1) == near)) for near in (True, False))
        rows = np.concatenate([rng.permutation(own)[: _ROWS_FITTED // 2] for own in classes])
        if len(rows) and held_out.any():
            forest = ExtraTreesRegressor(
                _TREES, min_samples_leaf=10, max_features=0.3, n_jobs=-1, random_state=config.seed
            ).fit(inputs[rows], within[rows])
            # On one thread, the trees' scores add up in the same order every time.
            scores[held_out] = forest.set_params(n_jobs=1).predict(inputs[held_out])

    def merit(column: np.ndarray) -> float:
        """Early alarms count against a window as much as they do in the ranking loss."""
        by_shot = zip(shots, np.split(column, np.cumsum(steps)[:-1]), strict=True)
        curve = roc([ScoredShot(s.id, s.label, s.time, own) for s, own in by_shot], config.alarm)
        return curve.auc - config.target.early_weight * (curve.auc - curve.strict_auc)

    return windows[int(np.argmax([merit(column) for column in scores.T]))]


def _thinned(
    config: Config, store: Store, entries: Sequence[Entry]
) -> tuple[list[ScoredShot], np.ndarray]:
    """Give some shots at some of their time steps, as yet unscored, and the inputs at those steps.

    The inputs are ranks, because these trees draw their splits evenly between the extremes.
    """
    from scipy.stats import rankdata  # slow to load

    chosen: list[Entry] = []
    for disruptive in (True, False):
        own = [entry for entry in entries if entry.label and entry.label.disruptive == disruptive]
        chosen += own[:: -(-len(own) // _SHOTS_OF_A_CLASS)]
    stride = -(-sum(entry.steps for entry in chosen) // _ROWS_SCORED)
    channels = tuple(signal.channels for signal in store.recipe.layout)
    changes = Changes(config.data.normaliser.changes, channels)
    columns = slice(None, None, -(-sum(changes.widths) // _MOST_COLUMNS))
    shots, rows = [], []
    for shot in map(store.read, chosen):
        time = shot.time[::stride]
        shots.append(ScoredShot(shot.id, shot.label, time, np.zeros(len(time), np.float32)))
        rows.append(changes.appended(shot.values, stride)[:, columns].copy())
    inputs = np.nan_to_num(np.concatenate(rows), posinf=0, neginf=0)
    return shots, rankdata(inputs, axis=0).astype(np.float32)
