"""The files of a cross-validation: its runs, what they share, and their summary."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from frnn.config import Config
from frnn.evaluate import AlarmSettings, estimate
from frnn.evaluate.intervals import FIGURES
from frnn.evaluate.metrics import wilson_interval
from frnn.predictor.folder import RunFolder
from frnn.primitives.errors import InputError
from frnn.primitives.files import claimed, read_versioned, write_text
from frnn.primitives.formatting import counted, percent
from frnn.primitives.settings import Settings
from frnn.primitives.tables import write_table

VERSION = 2


class CrossvalRecord(Settings):
    """crossval.json: what a later job must agree with to resume."""

    version: int = VERSION
    config: Config
    folds: int
    data: str
    """A digest of the shots, their labels and their folds."""


class CrossvalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "crossval.json"
        self.store = path / "store.h5"
        self.folds = path / "folds.csv"
        self.table = path / "summary.csv"
        self.summary = path / "summary.json"
        """Written last, and removed before any run changes."""

    def run(self, fold: int, seed: int) -> RunFolder:
        return RunFolder(self.path / f"fold{fold}-seed{seed}")

    @property
    def has_begun(self) -> bool:
        return self.record.exists() and any(self.path.glob("fold*-seed*/run.json"))

    @property
    def made_its_folds(self) -> bool:
        return self.record.exists() and self.read_record().config.data.split.file is None

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other jobs."""
        files = (RunFolder(self.path).record, self.store, self.table, self.summary)
        if not self.record.exists() and (foreign := next(filter(Path.exists, files), None)):
            raise InputError(
                f"{self.path}: is not a cross-validation but holds a {foreign.name}; "
                "choose another out"
            )
        with claimed(self.path):
            yield

    def read_record(self) -> CrossvalRecord:
        return read_versioned(self.record, VERSION, CrossvalRecord.model_validate)

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.exists():
            raise InputError(f"{self.path}: has not finished; run crossval again to resume")
        return read_versioned(self.summary, VERSION, dict)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_table(self.table, pd.DataFrame(summary["runs"]))
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")


_RATES = {"tpr": "disruptive", "strict_tpr": "disruptive", "fpr": "clean"}
"""Each with the shots that it is a share of."""


def summarise(runs: Mapping[tuple[int, int], RunFolder], alarm: AlarmSettings) -> dict[str, Any]:
    """Of finished runs, by fold and seed."""
    metrics = {case: run.read_metrics() or {} for case, run in runs.items()}
    first = next(iter(metrics.values()))
    return {
        "version": VERSION,
        "folds": len({fold for fold, _ in runs}),
        "seeds": len({seed for _, seed in runs}),
        "simulated": first["simulated"],
        "validation": estimate([run.read_scores("validation") for run in runs.values()], alarm),
        "test": tested(list(runs.values()), alarm),
        "findings": first["findings"],
        "runs": [_row(*case, own) for case, own in metrics.items()],
    }


def tested(runs: Sequence[RunFolder], alarm: AlarmSettings) -> dict[str, Any]:
    """`estimate` on the test shots, and the rates that each run's own threshold gave there.

    The rates' intervals count each shot once, however many seeds tested it.
    """
    figures = estimate([run.read_scores("test") for run in runs], alarm)
    judged = [(run.read_metrics() or {})["test"] for run in runs]
    for rate, kind in _RATES.items():
        share = sum(own[rate] * own[kind] for own in judged) / sum(own[kind] for own in judged)
        interval = wilson_interval(round(share * figures[kind]), figures[kind])
        figures |= {rate: share, f"{rate}_interval": list(interval)}
    return figures


def describe(summary: Mapping[str, Any]) -> str:
    """A few lines for the terminal."""
    kind, test = "simulated " * summary["simulated"], summary["test"]
    runs = f"{counted(summary['folds'], 'fold')} x {counted(summary['seeds'], 'seed')}"
    lines = [f"mean of {runs}, with 95% intervals over shots"]
    for split in ("validation", "test"):
        figures = (_with_interval(summary[split], name) for name in FIGURES)
        lines.append(f"{kind}{split} shots: {', '.join(figures)}")
    lines.append(
        f"the thresholds tuned on validation shots warned of {percent(test['tpr'])} of "
        f"{counted(test['disruptive'], 'disruption')}, with false alarms in "
        f"{percent(test['fpr'])} of {counted(test['clean'], 'clean shot')}"
    )
    return "\n".join(lines)


def _with_interval(figures: Mapping[str, Any], name: str) -> str:
    low, high = figures[f"{name}_interval"]
    return f"{name} {figures[name]:.3f} ({low:.3f} to {high:.3f})"


def _row(fold: int, seed: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "fold": fold,
        "seed": seed,
        **{name: metrics["test"][name] for name in (*FIGURES, *_RATES, "disruptive", "clean")},
        **{f"validation_{name}": metrics["validation"][name] for name in FIGURES},
        **{name: metrics[name] for name in ("threshold", "best_epoch", "epochs")},
    }
