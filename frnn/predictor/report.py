"""Gathering what a run's report says."""

import base64
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frnn.config import Config
from frnn.evaluate import AlarmSettings, headline
from frnn.evaluate.rules import active_rules
from frnn.evaluate.verdicts import reliance, verdicts
from frnn.models.model import NetworkModel, make_model
from frnn.predictor.folder import RunFolder, RunRecord
from frnn.predictor.job_data import source_stamp
from frnn.predictor.looks import describe_looks
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.store import Store
from frnn.preprocess.summary import (
    describe_corrections,
    describe_left_out,
    describe_shots,
    summarise_store,
)
from frnn.primitives.formatting import tally
from frnn.primitives.job_folder import differences
from frnn.primitives.shot import ScoredShot, ShotId
from frnn.primitives.stamp import made_by


def write_run_report(
    path: Path,
    folder: RunFolder,
    metrics: Mapping[str, Any],
    splits: Mapping[str, Sequence[ScoredShot]],
    store: Store | None,
    cautions: Sequence[str],
    others: Mapping[str, Sequence[ScoredShot]] | None = None,
    alarm: AlarmSettings | None = None,
    drift: Mapping[str, Any] | None = None,
) -> None:
    """Write the report of the run in `folder` on `splits`, whose shots are in `store`.

    Without a store the page shows no single shots, and says less of the data. With an
    `alarm`, which may have other warning times than the run's, the splits are measured under it.
    Without one, `metrics` must hold their `shot_metrics`.
    """
    from frnn.evaluate.report import Report, write_report  # matplotlib is slow to load

    record = folder.read_record()
    config = record.config
    entries = {entry.id: entry for entry in store.entries} if store else {}
    evaluated = {shot.id for shots in splits.values() for shot in shots}
    looks = describe_looks(folder) if "test" in splits else []
    measured = {} if alarm else {name: metrics[name] for name in splits}
    alarm = alarm or config.alarm
    has_own_times = alarm.warning_times == config.alarm.warning_times
    is_own_result = "evaluated" not in splits and has_own_times
    sources = [source_stamp(store)] if store and "evaluated" in splits else []
    report = Report(
        title=folder.path.absolute().name,
        alarm=alarm,
        threshold=metrics["threshold"],
        splits=splits,
        signals=(store or record.spec).recipe.layout,
        read_shot=(lambda shot: store.read(entries[shot])) if store else None,
        history=folder.read_history().to_dict("records"),
        best_epoch=metrics["best_epoch"],
        simulated=metrics["simulated"] or bool(store and store.provenance.simulated),
        cautions=[*cautions, *looks, *map(caution, metrics["findings"])],
        facts=_facts(folder, metrics, store, evaluated),
        configuration=config.as_yaml(),
        horizon=horizon_of(record.spec),
        others=others or {},
        choices=config.choices(record.reasons),
        cross_fitted=config.data.split.cross_fit,
        baseline=metrics.get("baseline") if is_own_result else None,
        importance=metrics.get("importance") if has_own_times else None,
        drift=drift,
        provenance=made_by([folder.stamp(), *sources]),
        measured=measured,
    )
    write_report(path, report)


def write_drift_report(
    path: Path, folder: RunFolder, store: Store, cautions: Sequence[str], drift: Mapping[str, Any]
) -> None:
    """Write the page of new shots whose labels give no metrics."""
    from frnn.evaluate.report import write_page  # matplotlib is slow to load

    write_page(
        path,
        "drift.html",
        title=folder.path.absolute().name,
        simulated=folder.read_record().spec.simulated or store.provenance.simulated,
        remarks=cautions,
        drift=drift,
        provenance=made_by([folder.stamp(), source_stamp(store)]),
    )


def notebook_summary(folder: RunFolder, metrics: Mapping[str, Any]) -> str:
    """Give the HTML by which a finished run shows itself in a notebook."""
    from frnn.evaluate import plots, style  # matplotlib is slow to load
    from frnn.evaluate.report import render_page

    alarm, threshold = folder.read_record().spec.alarm, metrics["threshold"]
    by_split = {name: metrics[name] for name in ("validation", "test") if name in metrics}
    split, signals = list(by_split)[-1], metrics.get("importance", {}).get("signals")
    picture = b""
    if metrics[split]["disruptive"]:
        figure = plots.roc_figure(folder.read_scores(split), threshold, alarm)
        style.mark_simulated(figure, metrics["simulated"])
        picture = figure._repr_png_()
    looks, findings = describe_looks(folder), map(caution, metrics["findings"])
    return render_page(
        "frnn.evaluate",
        "notebook.html",
        title=folder.path.absolute().name,
        simulated=metrics["simulated"],
        split=split,
        headline=headline(metrics[split], alarm),
        cautions=[*map(str, verdicts(metrics, alarm)), *looks, *findings],
        picture=base64.b64encode(picture).decode(),
        by_split=by_split,
        threshold=threshold,
        signals=reliance(signals) if signals else "",
        report=folder.report,
        provenance=made_by([folder.stamp()]),
    )


def horizon_of(spec: PredictorSpec) -> float | None:
    """Return the warning time, if the saved scores are probabilities of a disruption within it."""
    is_probability = make_model(spec).outputs.is_probability and not active_rules(spec.alarm, ())
    return spec.objective.warning if is_probability else None


def caution(finding: Mapping[str, str]) -> str:
    """Word one of the audit's findings for the log and the report."""
    message = finding["message"]
    return f"Leak in the data. {message}" if finding["severity"] == "leak" else message


def _facts(
    folder: RunFolder, metrics: Mapping[str, Any], store: Store | None, evaluated: set[ShotId]
) -> dict[str, str]:
    record = folder.read_record()
    config, splits = record.config, folder.read_splits()
    sizes = Counter(split for split, _ in splits.values())
    epochs = metrics["epochs"]
    kept = f"epoch {metrics['best_epoch']} of {epochs} kept; " if epochs else ""
    facts = {
        **(data_facts(store, evaluated.union(splits)) if store else {}),
        "Split": f"{tally(sizes)}; {_split_rule(config)}",
        "Started from": config.training.start_from.name if config.training.start_from else "",
        "Model": _model(record.spec),
        "Training": kept + metrics["hardware"],
        "Retuned from": _retuning(record),
    }
    return {name: fact for name, fact in facts.items() if fact}


def data_facts(store: Store, used: set[ShotId]) -> dict[str, str]:
    summary = summarise_store(store)
    return {
        "Source": f"{Path(summary['source']).name} ({summary['format']})",
        "Shots": describe_shots(summary),
        "Signals": ", ".join(summary["signals"]),
        "Reading": " ".join(summary["notes"]),
        "Corrected": describe_corrections(summary, most=200),
        "Left out": describe_left_out(store, used) or "none",
        "Where shots end": _ending(store.recipe),
    }


def _retuning(record: RunRecord) -> str:
    if not record.retuned:
        return ""
    changes = (f"alarm.{one}" for one in differences(record.retuned.alarm, record.spec.alarm))
    name = Path(os.path.normpath(record.config.out / record.retuned.original)).name
    return "; ".join([f"{name}, whose weights and learning curves these are", *changes])


def _model(spec: PredictorSpec) -> str:
    model, target = spec.model, spec.target
    inputs = f"on the last {target.warning:g} s, {spec.normaliser.settings.type} normaliser"
    if not model.is_supervised:
        return "anomaly: the distance to the nearest time step of a clean training shot"
    if not isinstance(make_model(spec), NetworkModel):
        return f"{model.imported} baseline, trained {inputs}"
    members = f"{model.ensemble} seeds of " if model.ensemble > 1 else ""
    return f"{members}{model.layers} x {model.width} {model.type}, {target.type} target {inputs}"


def _ending(recipe: Recipe) -> str:
    """Say where shots end, which is the only thing about them that hindsight may affect."""
    last = "their last sample"
    if recipe.window:
        last = f"the last time that {recipe.window.signal} reaches the window's threshold"
    if recipe.quench:
        last = "the end of the flat top"
    if recipe.window or recipe.quench:
        last += ", which is known only afterwards"
    return f"at {last}, or at the recorded disruption if that is earlier"


def _split_rule(config: Config) -> str:
    split = config.data.split
    if split.test_machine:
        used = f"few-shot: its first {split.few_shots} shots" if split.few_shots else "none of them"
        return f"tested on the shots of {split.test_machine}; {used} went into training"
    if split.file:
        fold = "" if split.fold is None else f", fold {split.fold}"
        return f"as in {split.file.name}{fold}"
    return "the newest shots held out" if split.by == "date" else "neighbouring shots kept together"
