"""Gathering what a run's report says."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from frnn.config import Config
from frnn.models.model import make_model
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.store import Store
from frnn.preprocess.summary import describe_left_out, describe_shots, summarise_store
from frnn.primitives.shot import ScoredShot, ShotId


def write_run_report(
    path: Path,
    folder: RunFolder,
    metrics: Mapping[str, Any],
    splits: Mapping[str, Sequence[ScoredShot]],
    store: Store,
    cautions: Sequence[str],
    others: Mapping[str, Sequence[ScoredShot]] | None = None,
) -> None:
    """The report of the run in `folder` on `splits`, whose shots are in `store`."""
    from frnn.evaluate.report import Report, write_report  # matplotlib is slow to load

    config = folder.read_record().config
    entries = {entry.id: entry for entry in store.entries}
    report = Report(
        title=folder.path.absolute().name,
        alarm=config.alarm,
        threshold=metrics["threshold"],
        splits=splits,
        signals=store.recipe.layout,
        read_shot=lambda shot: store.read(entries[shot]),
        history=pd.read_csv(folder.history).to_dict("records"),
        best_epoch=metrics["best_epoch"],
        simulated=metrics["simulated"] or store.provenance.simulated,
        cautions=[*cautions, *map(caution, metrics["findings"])],
        facts=_facts(
            config, folder, metrics, store, {s.id for some in splits.values() for s in some}
        ),
        configuration=config.as_yaml(),
        horizon=horizon_of(folder.read_record().design),
        others=others or {},
    )
    write_report(path, report)


def horizon_of(spec: PredictorSpec) -> float | None:
    """The warning time, if the saved scores are probabilities of a disruption within it."""
    alarm = spec.alarm
    has_rule = alarm.persistence or alarm.arm_time is not None or alarm.arm_signal is not None
    is_probability = make_model(spec).outputs.is_probability and not has_rule
    return spec.objective.warning if is_probability else None


def caution(finding: Mapping[str, str]) -> str:
    """One of the audit's findings, for the log and the report."""
    return "Leak in the data. " * (finding["severity"] == "leak") + finding["message"]


def _facts(
    config: Config, folder: RunFolder, metrics: Mapping[str, Any], store: Store, judged: set[ShotId]
) -> dict[str, str]:
    summary, splits = summarise_store(store), folder.read_splits()
    sizes = Counter(split for split, _ in splits.values())
    kept = (
        f"epoch {metrics['best_epoch']} of {metrics['epochs']} kept; " if metrics["epochs"] else ""
    )
    counts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
    facts = {
        "Source": f"{Path(summary['source']).name} ({summary['format']})",
        "Shots": describe_shots(summary),
        "Signals": ", ".join(summary["signals"]),
        "Reading": " ".join(summary["notes"]),
        "Left out": describe_left_out(store, judged.union(splits)) or "none",
        "Where shots end": _ending(store.recipe),
        "Split": f"{counts}; {_split_rule(config)}",
        "Started from": config.training.start_from.name if config.training.start_from else "",
        "Model": _model(config),
        "Training": kept + metrics["hardware"],
    }
    return {name: fact for name, fact in facts.items() if fact}


def _model(config: Config) -> str:
    model, target = config.model, config.target
    inputs = f"on the last {target.warning:g} s, {config.data.normaliser.type} normaliser"
    if model.is_baseline:
        return f"{model.type} baseline, trained {inputs}"
    members = f"{model.ensemble} seeds of " * (model.ensemble > 1)
    return f"{members}{model.layers} x {model.width} {model.type}, {target.type} target {inputs}"


def _ending(recipe: Recipe) -> str:
    """The one thing that the future may decide."""
    last = "their last sample"
    if recipe.window:
        last = f"the last time that {recipe.window.signal} reaches the window's threshold"
    if recipe.quench:
        last = "the end of the flat top"
    hindsight = ", which is known only afterwards" * bool(recipe.window or recipe.quench)
    return f"at {last}{hindsight}, or at the recorded disruption if that is earlier"


def _split_rule(config: Config) -> str:
    split = config.data.split
    if split.test_machine:
        used = f"few-shot: its first {split.few_shots} shots" if split.few_shots else "none of them"
        return f"tested on the shots of {split.test_machine}; {used} went into training"
    if split.file:
        return f"as in {split.file.name}" + f", fold {split.fold}" * (split.fold is not None)
    return "the newest shots held out" if split.by == "date" else "neighbouring shots kept together"
