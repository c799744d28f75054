"""Comparing runs or cross-validations on the same test shots."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from frnn.evaluate import AlarmSettings, paired_difference
from frnn.evaluate.intervals import CURVE_METRICS, as_columns
from frnn.predictor.folder import RunFolder
from frnn.predictor.report import write_run_report
from frnn.primitives.errors import InputError, errors_named
from frnn.primitives.formatting import milliseconds
from frnn.primitives.outputs import FIGURE_SUFFIXES, Out, Outputs
from frnn.primitives.shot import ScoredShot
from frnn.studies.crossval_folder import CrossvalFolder, tested

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".csv", ".md", *FIGURE_SUFFIXES, ".html")
_FILES = Outputs("frnn compare", ("name", "runs", "simulated"), _SUFFIXES)
_METRICS = (*CURVE_METRICS, "tpr", "fpr")
_MARKUP = re.compile(r"([\\`*_\[\]<>|&~$!])")


@dataclass(frozen=True)
class _Compared:
    """What one row of the table describes: a run, or all the runs of a cross-validation."""

    name: str
    runs: Sequence[RunFolder]
    alarm: AlarmSettings
    metrics: dict[str, Any]
    """The first run's metrics.json."""
    test_scores: list[list[ScoredShot]]
    """The scored test shots of each run."""


def compare(folders: Sequence[Path], out: Out) -> pd.DataFrame:
    """Return a row of metrics for each folder, with their differences from the first."""
    paths = _FILES.check(out)
    if not folders:
        raise InputError("name the runs to compare")
    compared = list(map(_read, _names(folders), folders))
    drawn = [path for path in paths if path.suffix not in (".csv", ".md")]
    if drawn and (several := [each.name for each in compared if len(each.runs) > 1]):
        raise InputError(
            f"{drawn[0]}: shows single runs, and each run of {several[0]} has its own curve; "
            "write .csv or .md, or compare the runs of one fold"
        )
    table = pd.DataFrame([_row(each, compared[0]) for each in compared])
    _FILES.write_table(paths, table)
    _FILES.write_figure(paths, lambda: _figure(compared))
    for path in paths:
        if path.suffix == ".md":
            _FILES.write_page(path, describe_comparison(table, markdown=True))
        elif path.suffix == ".html":
            _FILES.write_page(path, _page(compared))
    return table


def describe_comparison(table: pd.DataFrame, *, markdown: bool = False) -> str:
    """Format the metrics and any differences as two tables, with a note on the shots."""

    def cells(rows: pd.DataFrame, name: str, sign: str) -> list[str]:
        values = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        return [f"{v:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})" for v, low, high in values]

    first, rest = table.iloc[0], table.iloc[1:]
    metrics = {name: cells(table, name, "") for name in _METRICS}
    parts = [pd.DataFrame({"name": table["name"], **metrics})]
    if len(rest):
        differences = {name: cells(rest, f"{name}_difference", "+") for name in CURVE_METRICS}
        parts.append(pd.DataFrame({"difference from the first": rest["name"], **differences}))
    texts = [_markdown(part) if markdown else part.to_string(index=False) for part in parts]
    shots = "simulated test shots" if table["simulated"].any() else "test shots"
    note = (
        f"On {first['disruptive']:,} disruptive and {first['clean']:,} clean {shots}, "
        "with 95% intervals. `tpr` and `fpr` are at thresholds tuned on validation shots."
    )
    return "\n\n".join([*texts, note])


def _markdown(table: pd.DataFrame) -> str:
    """Format a table of text. Its first column holds users' names, which are escaped."""
    lines = [list(table.columns), ["---"] * len(table.columns)]
    for name, *cells in table.itertuples(index=False):
        lines.append([_MARKUP.sub(r"\\\1", " ".join(name.split())), *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, or their paths if the names do not tell them apart."""
    resolved = [folder.resolve() for folder in folders]
    if twice := [folder for folder in folders if resolved.count(folder.resolve()) > 1]:
        raise InputError(f"{twice[0]}: is named twice")
    names = [folder.name for folder in resolved]
    return names if len(set(names)) == len(names) else list(map(str, folders))


def _read(name: str, path: Path) -> _Compared:
    folds, runs = CrossvalFolder(path), [RunFolder(path)]
    if folds.record.exists():
        runs = [folds.run(row["fold"], row["seed"]) for row in folds.read_summary()["runs"]]
    alarm = runs[0].read_record().spec.alarm
    for run in runs:
        if "test" not in run.finished_metrics():
            raise InputError(f"{run.path}: has no test shots to be compared on")
    scores = [run.read_scores("test") for run in runs]
    return _Compared(name, runs, alarm, runs[0].finished_metrics(), scores)


def _row(this: _Compared, first: _Compared) -> dict[str, Any]:
    if _window(this.alarm) != _window(first.alarm):
        raise InputError(
            f"{this.name} counts warnings from {_window(this.alarm)} and {first.name} from "
            f"{_window(first.alarm)}, so their metrics measure different things; "
            "train both with the same alarm.min_warning and alarm.max_warning"
        )
    metrics = tested(this.runs, this.alarm)
    with errors_named(f"{this.name} against {first.name}"):
        difference = paired_difference(this.test_scores, first.test_scores, first.alarm)
    return {
        "name": this.name,
        "runs": len(this.runs),
        "simulated": this.metrics["simulated"],
        "disruptive": metrics["disruptive"],
        "clean": metrics["clean"],
        **as_columns(metrics, _METRICS),
        **as_columns(difference, CURVE_METRICS, "_difference"),
    }


def _window(alarm: AlarmSettings) -> str:
    return f"{milliseconds(alarm.min_warning)} to {milliseconds(alarm.max_warning)}"


def _figure(compared: Sequence[_Compared]) -> "Figure":
    from frnn.evaluate import plots, style  # matplotlib is slow to load

    scores = {each.name: each.test_scores[0] for each in compared}
    figure = plots.comparison_figure(scores, compared[0].alarm)
    return style.mark_simulated(figure, any(each.metrics["simulated"] for each in compared))


def _page(compared: Sequence[_Compared]) -> str:
    """The first run's report, with the others beside it."""
    first, *rest = compared
    (folder,) = first.runs
    splits = {"validation": folder.read_scores("validation"), "test": first.test_scores[0]}
    others = {each.name: each.test_scores[0] for each in rest}
    with folder.open_store() as store, tempfile.TemporaryDirectory(prefix="frnn-") as scratch:
        page = Path(scratch, "report.html")
        write_run_report(page, folder, first.metrics, splits, store, cautions=[], others=others)
        return page.read_text(encoding="utf-8")
