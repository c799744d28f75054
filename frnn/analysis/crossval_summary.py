"""What the runs of a cross-validation say together. The keys are a stored format."""

from collections.abc import Mapping, Sequence
from typing import Any

from frnn.analysis.crossval_folder import VERSION
from frnn.evaluate import AlarmSettings, estimate
from frnn.evaluate.bootstrap import FIGURES
from frnn.evaluate.metrics import wilson_interval
from frnn.primitives.wording import counted, percent
from frnn.run.folder import RunFolder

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
