"""What a run keeps to measure drift against, and its comparison with new shots.

The inputs of the run's own shots are summed up in reference.parquet, so its store is not needed
later. The scores are its saved validation scores, which are out-of-fold under cross-fitting.
"""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from frnn.evaluate import AlarmSettings
from frnn.evaluate.drift.measures import measure_inputs, measure_scores
from frnn.evaluate.drift.moves import Comparison, find_moves, input_comparison, score_comparisons
from frnn.evaluate.drift.wording import drift_json
from frnn.predictor.folder import RunFolder
from frnn.predictor.opened_run import OpenedRun
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted, listed
from frnn.primitives.job_folder import read_file
from frnn.primitives.shot import UNNAMED_MACHINE, ScoredShot, among
from frnn.primitives.threads import in_threads

_MOST_SHOTS = 1000


def measure_reference(folder: RunFolder, store: Store) -> pd.DataFrame:
    """Measure the inputs of an even sample of each machine's training and validation shots."""
    used = {shot for shot, (split, _) in folder.read_splits().items() if split != "test"}
    entries = sorted((one for one in store.entries if one.id in used), key=lambda one: one.id)
    sample = []
    for _, group in groupby(entries, lambda entry: entry.id.machine):
        own = list(group)
        places = np.linspace(0, len(own) - 1, min(_MOST_SHOTS, len(own)), dtype=int)
        sample += [own[place] for place in places]
    return measure_inputs(in_threads(store.read, sample), store.recipe.layout)


def measure_drift(
    run: OpenedRun, store: Store, scored: Sequence[ScoredShot], alarm: AlarmSettings
) -> dict[str, Any]:
    """Compare each machine's shots in `store`, which have been `scored`, with the run's own."""
    folder, layout, threshold = run.folder(), store.recipe.layout, run.predictor.threshold
    seen = set(among((shot.id for shot in scored), folder.read_seen()))
    inputs = measure_inputs(map(store.read, store.entries), layout)
    inputs.insert(3, "seen", [entry.id in seen for entry in store.entries])
    scores = measure_scores(scored, threshold, alarm)
    shots = inputs.iloc[:, :4].merge(scores).merge(inputs).sort_values(["machine", "shot"])
    shots = tested = shots.reset_index(drop=True)
    if run.record.config.data.split.cross_fit:
        tested = measure_scores(_as_if_out_of_fold(run, store), threshold, alarm)

    old_inputs, notes = _read_reference(folder), []
    validation = folder.read_scores("validation") if run.is_current else []
    old_scores = measure_scores(validation, threshold, alarm)
    trained = {shot.machine for shot, (split, _) in folder.read_splits().items() if split != "test"}
    comparisons: list[Comparison] = []
    for machine, new in shots.groupby("machine"):
        if (known := _known_as(machine, trained)) is None:
            notes.append(f"The run has no training shots of '{machine}' to compare these with.")
            continue
        if old_inputs is not None:
            old = old_inputs[old_inputs["machine"] == known]
            comparisons.append(input_comparison(old, new, layout))
        old = old_scores[old_scores["machine"] == known]
        comparisons += score_comparisons(old, new[~new["seen"]], tested)
    moves = find_moves(comparisons)

    compared = {move.column for move in moves}
    if old_inputs is None:
        lacks = f"the run has no {folder.reference.name}, and the shots that trained it are gone"
        notes.append(f"The inputs cannot be compared: {lacks}.")
    elif lacking := [one.name for one in layout if f"level_{one.name}" not in compared]:
        notes.append(f"There are too few shots with a value to compare {listed(lacking, 8)}.")
    if seen:
        those = f"the {counted(len(seen), 'shot')} that the run was trained or tuned on"
        notes.append(f"Scores and alarms are not compared in {those}.")
    if not run.is_current:
        notes.append("The run has been trained further; load it again to compare its scores.")
    elif "score" not in compared and len(seen) < len(shots):
        notes.append("There are too few validation shots like these to compare the scores with.")
    return drift_json(moves, shots, notes)


def _read_reference(folder: RunFolder) -> pd.DataFrame | None:
    """An earlier release's run has no such file, so it is measured from the store, if any."""
    if folder.reference.exists():
        return read_file(folder.reference, pd.read_parquet)
    try:
        store = folder.open_store()
    except InputError:
        return None
    with store:
        return measure_reference(folder, store)


def _as_if_out_of_fold(run: OpenedRun, store: Store) -> list[ScoredShot]:
    """Score the shots, in their order, by as few members as gave the run's out-of-fold scores.

    The whole ensemble's scores scatter less and raise fewer alarms, and would seem to have moved.
    """
    entries = sorted(store.entries, key=lambda entry: entry.id)
    folds = np.unique(list(run.folder().read_left_out().values()), axis=0)
    left_out = folds[np.arange(len(entries)) % len(folds)]
    return sorted(run.predictor.scores_out_of_fold(store, entries, left_out), key=lambda s: s.id)


def _known_as(machine: str, trained: Collection[str]) -> str | None:
    """Return the run's name of a machine. If it has only one, either side may be unnamed."""
    if machine in trained:
        return machine
    return min(trained) if len(trained) == 1 and UNNAMED_MACHINE in (machine, *trained) else None
