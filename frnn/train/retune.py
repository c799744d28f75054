"""Giving a finished run another alarm: a new run with the same weights, made without training."""

import logging
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from frnn.evaluate.alarms import AlarmSettings, scoring_keys
from frnn.predictor.drift import measure_reference
from frnn.predictor.folder import VERSION, Retuning, RunFolder, RunRecord
from frnn.predictor.importance import importance_for_report
from frnn.predictor.looks import read_looks, record_look
from frnn.predictor.predictor import Predictor
from frnn.predictor.rescoring import Rescorer
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic
from frnn.primitives.job_folder import differences
from frnn.primitives.tables import write_table
from frnn.train.job import audit_findings, write_results
from frnn.train.reference import Scores, against_trees

log = logging.getLogger(__name__)


def retune(run: RunFolder, predictor: Predictor, alarm: AlarmSettings, out: Path) -> None:
    """Write into `out` the run that `predictor`, which is that of `run`, makes with this alarm.

    The alarm is tuned before `out` is touched, so a bad one leaves nothing behind.
    """
    folder, rescorer, metrics = RunFolder(out), Rescorer(run), run.finished_metrics()
    predictor = replace(predictor, spec=predictor.spec.but(alarm=alarm))
    record = _record(run, predictor, out)
    if _is_done(folder, record):
        log.info("%s has already been retuned in this way", out)
        return
    predictor = replace(predictor, threshold=rescorer.threshold(alarm))
    is_saved = record.config.saves_scores_of("train")
    training = rescorer.scores("train", alarm) if is_saved else []
    held_out = {"validation": rescorer.scores("validation", alarm)}
    if "test" in metrics:
        held_out["test"] = rescorer.test_scores(alarm, predictor.threshold, "retune")
    looks = read_looks(run)
    with folder.claim(), _open_store(run) as store:
        if _is_done(folder, record):  # Another job may have taken the folder meanwhile.
            return
        baseline, trees = _compare_with_trees(run, rescorer, held_out, alarm)
        facts = {key: metrics[key] for key in metrics if key not in ("threshold", *held_out)}
        facts |= baseline | _importance_and_findings(run, store, predictor)

        for path in folder.store, folder.trees, folder.reference:  # left by an interrupted job
            path.unlink(missing_ok=True)
        folder.write_record(record)
        _copy(run.splits, folder.splits)
        write_table(folder.history, run.read_history().head(metrics["epochs"]))
        if store:
            _keep_store(store, run, folder)
        elif run.reference.exists():
            _copy(run.reference, folder.reference)
        scores = {"train": training, **held_out}
        out_of_fold = scores.pop("validation") if record.config.data.split.cross_fit else []
        pairs = ((split, shot) for split, shots in scores.items() for shot in shots)
        folder.write_scores(pairs, out_of_fold)
        if "test" in metrics:  # `looks` lacks this one if the run's folder cannot be written.
            write_table(folder.looks, looks)
            record_look(folder, "retune", metrics["best_epoch"], alarm, predictor.threshold)
        if store:
            write_table(folder.reference, measure_reference(folder, store))
        write_results(folder, predictor, held_out, trees, facts, store)


def _record(run: RunFolder, predictor: Predictor, out: Path) -> RunRecord:
    """Give the new run's record. `target.warning` stays as trained, whatever `max_warning` is."""
    record, alarm = run.read_record(), predictor.spec.alarm
    before = record.retuned or Retuning(original=Path(), weights="", alarm=record.spec.alarm)
    original = os.path.relpath((run.path / before.original).resolve(), out.resolve())
    changed = {f"alarm.{key}" for key, value in alarm if value != getattr(record.spec.alarm, key)}
    return record.but(
        version=VERSION,
        config=record.config.but(out=out.resolve(), alarm=alarm),
        spec=predictor.spec,
        reasons={key: why for key, why in record.reasons.items() if key not in changed},
        retuned=before.but(original=Path(original), weights=predictor.digest),
    )


def _is_done(folder: RunFolder, record: RunRecord) -> bool:
    """Say whether the folder holds this very run. Raise InputError if it holds any other."""
    earlier = folder.earlier_record()
    if not earlier or (earlier.retuned and not folder.has_progress):
        return False
    if not earlier.retuned:
        raise InputError(f"{folder.path}: holds a run that was trained there; choose another out")
    assert record.retuned
    if (earlier.retuned.weights, earlier.data) != (record.retuned.weights, record.data):
        folder.refuse_if_different(["it has other weights or shots"])
    found = differences(earlier.spec.alarm, record.spec.alarm)
    folder.refuse_if_different([f"alarm.{difference}" for difference in found])
    return True


def _compare_with_trees(
    run: RunFolder, rescorer: Rescorer, held_out: Scores, alarm: AlarmSettings
) -> tuple[dict[str, Any], Scores]:
    """Give what `TreeScores.compare` gives under this alarm, from the trees' saved scores."""
    baseline = run.finished_metrics().get("baseline", {})
    if "split" not in baseline:
        return {}, {}
    kind, split = baseline["type"], baseline["split"]
    if run.trees.exists():
        trees = rescorer.under_rules(run.read_scores(split, run.trees), alarm)
        return {"baseline": baseline | against_trees(held_out[split], trees, alarm)}, {kind: trees}
    if scoring_keys(alarm) == scoring_keys(run.read_record().spec.alarm):
        return {}, {}
    reason = "the run has not kept their scores, to judge them under another alarm"
    return {"baseline": {"type": kind, "skipped": reason}}, {}


def _importance_and_findings(
    run: RunFolder, store: Store | None, predictor: Predictor
) -> dict[str, Any]:
    """Compute these keys of metrics.json again, if the new alarm could change them."""
    before, alarm = run.read_record().spec.alarm, predictor.spec.alarm
    if scoring_keys(alarm) == scoring_keys(before):
        return {}
    if not store:
        return {"importance": {"skipped": "the run's shots were not at hand"}}
    facts: dict[str, Any] = {}
    facts["importance"] = importance_for_report(predictor, store, run.read_left_out())
    if alarm.warning_times != before.warning_times:  # What counts as a leak depends on them.
        labels = run.read_splits()
        shots = [entry for entry in store.entries if entry.id in labels]
        facts["findings"] = audit_findings(store, shots, alarm)
    return facts


def _open_store(run: RunFolder) -> AbstractContextManager[Store | None]:
    try:
        return run.open_store()
    except InputError as error:
        log.warning("%s, so the report shows no shots, and the audit is not repeated", error)
        return nullcontext()


def _keep_store(store: Store, run: RunFolder, folder: RunFolder) -> None:
    """Give the new run its own store, unless the configuration names one outside the old run."""
    path = store.path.resolve()
    if path.parent == run.path.resolve() or path != run.read_record().config.data.source:
        try:
            folder.store.hardlink_to(path)  # Stores are large, and never change in place.
        except OSError:
            _copy(path, folder.store)


def _copy(source: Path, target: Path) -> None:
    with atomic(target) as scratch:
        shutil.copyfile(source, scratch)
