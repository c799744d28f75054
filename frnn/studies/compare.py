"""Runs or cross-validations side by side, on the same test shots."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from frnn.evaluate import AlarmSettings, paired_difference
from frnn.evaluate.intervals import FIGURES
from frnn.predictor.folder import RunFolder
from frnn.predictor.replay import own_store
from frnn.predictor.report import write_run_report
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds
from frnn.primitives.shot import ScoredShot
from frnn.studies.crossval_folder import CrossvalFolder, tested
from frnn.studies.outputs import FIGURE_SUFFIXES, Out, Outputs, flattened, mark_simulated, markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_SINGLE_RUNS = (*FIGURE_SUFFIXES, ".html")
_OUTPUTS = Outputs("frnn compare", ("name", "runs", "simulated"), (".csv", ".md", *_OF_SINGLE_RUNS))
_SHOWN = (*FIGURES, "tpr", "fpr")


@dataclass(frozen=True)
class Entrant:
    """One row of the comparison: a run, or all those of a cross-validation."""

    name: str
    runs: Sequence[RunFolder]

    @cached_property
    def alarm(self) -> AlarmSettings:
        return self.runs[0].read_record().design.alarm

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self.runs[0].read_metrics() or {}

    @cached_property
    def groups(self) -> list[list[ScoredShot]]:
        return [run.read_scores("test") for run in self.runs]


def compare(folders: Sequence[Path], out: Out) -> pd.DataFrame:
    """A row for each folder; differences are its figures less those of the first."""
    paths = _OUTPUTS.check(out)
    if not folders:
        raise InputError("name the runs to compare")
    entrants = [_open(*named) for named in zip(_names(folders), folders, strict=True)]
    drawn = [path for path in paths if path.suffix in _OF_SINGLE_RUNS]
    if drawn and (several := [each.name for each in entrants if len(each.runs) > 1]):
        raise InputError(
            f"{drawn[0]}: shows single runs, and each run of {several[0]} has its own curve; "
            "write .csv or .md, or compare the runs of one fold"
        )
    table = pd.DataFrame([_row(entrant, entrants[0]) for entrant in entrants])
    _OUTPUTS.write(paths, table, lambda: _figure(entrants))
    for path in paths:
        if path.suffix == ".md":
            _OUTPUTS.write_marked(path, "\n\n".join([*map(markdown, in_words(table)), note(table)]))
        elif path.suffix == ".html":
            _OUTPUTS.write_marked(path, _page(entrants))
    return table


def in_words(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The figures, then any differences, as text with their intervals."""

    def cells(rows: pd.DataFrame, name: str, sign: str) -> list[str]:
        values = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        return [f"{v:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})" for v, low, high in values]

    figures = {"name": table["name"], **{name: cells(table, name, "") for name in _SHOWN}}
    rest = table.iloc[1:]
    differences = {name: cells(rest, f"{name}_difference", "+") for name in FIGURES}
    both = pd.DataFrame(figures), pd.DataFrame({"less the first": rest["name"], **differences})
    return [part for part in both if len(part)]


def note(table: pd.DataFrame) -> str:
    kind, first = "simulated " * bool(table["simulated"].any()), table.iloc[0]
    return (
        f"On {first['disruptive']:,} disruptive and {first['clean']:,} clean {kind}test shots, "
        "with 95% intervals. `tpr` and `fpr` are at thresholds tuned on validation shots."
    )


def _names(folders: Sequence[Path]) -> list[str]:
    """Of the folders themselves, or their paths if those are needed to tell them apart."""
    whole = [folder.resolve() for folder in folders]
    if twice := [folder for folder in folders if whole.count(folder.resolve()) > 1]:
        raise InputError(f"{twice[0]}: is named twice")
    names = [folder.name for folder in whole]
    return names if len(set(names)) == len(names) else list(map(str, folders))


def _open(name: str, path: Path) -> Entrant:
    folds, runs = CrossvalFolder(path), [RunFolder(path)]
    if folds.record.exists():
        runs = [folds.run(row["fold"], row["seed"]) for row in folds.read_summary()["runs"]]
    for run in runs:
        run.read_record()
        if (metrics := run.read_metrics()) is None:
            raise InputError(f"{run.path}: has not finished; train into it again to resume")
        if "test" not in metrics:
            raise InputError(f"{run.path}: has no test shots to be compared on")
    return Entrant(name, runs)


def _row(entrant: Entrant, first: Entrant) -> dict[str, Any]:
    if _window(entrant.alarm) != _window(first.alarm):
        raise InputError(
            f"{entrant.name} counts warnings from {_window(entrant.alarm)} and {first.name} from "
            f"{_window(first.alarm)}, so their figures measure different things"
        )
    figures = tested(entrant.runs, entrant.alarm)
    row = {
        "name": entrant.name,
        "runs": len(entrant.runs),
        "simulated": entrant.metrics["simulated"],
    }
    row |= {kind: figures[kind] for kind in ("disruptive", "clean")} | flattened(figures, _SHOWN)
    try:
        difference = paired_difference(entrant.groups, first.groups, first.alarm)
    except InputError as error:
        raise InputError(f"{entrant.name} against {first.name}: {error}") from error
    return row | flattened(difference, FIGURES, "_difference")


def _window(alarm: AlarmSettings) -> str:
    return f"{milliseconds(alarm.min_warning)} to {milliseconds(alarm.max_warning)}"


def _figure(entrants: Sequence[Entrant]) -> "Figure":
    from frnn.evaluate.plots import comparison_figure  # matplotlib is slow to load

    figure = comparison_figure({each.name: each.groups[0] for each in entrants}, entrants[0].alarm)
    return mark_simulated(figure, any(each.metrics["simulated"] for each in entrants))


def _page(entrants: Sequence[Entrant]) -> str:
    first, *rest = entrants
    (folder,) = first.runs
    splits = {"validation": folder.read_scores("validation"), "test": first.groups[0]}
    others = {each.name: each.groups[0] for each in rest}
    with own_store(folder) as store, tempfile.TemporaryDirectory(prefix="frnn-") as scratch:
        page = Path(scratch, "report.html")
        write_run_report(page, folder, first.metrics, splits, store, cautions=[], others=others)
        return page.read_text(encoding="utf-8")
