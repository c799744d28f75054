"""The figures stored in metrics.json, and the sentence that states them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, median
from typing import Any

from frnn.evaluate.alarms import AlarmSettings, Outcome, outcomes
from frnn.evaluate.areas import auc_by_warning, frnn_auc
from frnn.evaluate.bootstrap import FIGURES, Ranking, replicate, with_intervals
from frnn.evaluate.curves import roc
from frnn.primitives.shot import ScoredShot
from frnn.primitives.wording import counted, milliseconds, percent


def judge(shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings) -> dict[str, Any]:
    """One split's figures as plain JSON values. The keys are a stored format."""
    results = outcomes(shots, threshold, alarm)
    counts = Counter(result.outcome for result in results)
    disruptive = sum(result.label.disruptive for result in results)
    clean = len(results) - disruptive
    warnings = [r.warning_time for r in results if r.outcome.warned and r.warning_time is not None]
    return {
        **_curve_figures(shots, alarm),
        "frnn_auc": frnn_auc(shots, alarm),
        "auc_by_warning": auc_by_warning(shots),
        "tpr": len(warnings) / disruptive,
        "tpr_interval": list(wilson_interval(len(warnings), disruptive)),
        "strict_tpr": counts[Outcome.CAUGHT] / disruptive,
        "fpr": counts[Outcome.FALSE_ALARM] / clean,
        "fpr_interval": list(wilson_interval(counts[Outcome.FALSE_ALARM], clean)),
        "median_warning": median(warnings) if warnings else None,
        "disruptive": disruptive,
        "clean": clean,
        "outcomes": {outcome.value: counts[outcome] for outcome in Outcome},
    }


def headline(metrics: Mapping[str, Any], alarm: AlarmSettings) -> str:
    """What `judge` found, in one sentence."""
    counts = metrics["outcomes"]
    early = counts[Outcome.EARLY]
    too_early = f" {early} of them too early ({milliseconds(alarm.max_warning)} or more),"
    return (
        f"Warned of {counts[Outcome.CAUGHT] + early} of "
        f"{counted(metrics['disruptive'], 'disruption')} ({percent(metrics['tpr'])}) "
        f"at least {milliseconds(alarm.min_warning)} ahead,{too_early if early else ''} "
        f"with false alarms in {counts[Outcome.FALSE_ALARM]} of "
        f"{counted(metrics['clean'], 'clean shot')} ({percent(metrics['fpr'])}); "
        f"auc {metrics['auc']:.3f}, strict_auc {metrics['strict_auc']:.3f}."
    )


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval on a share, which keeps a sensible width at 0 and at 100%."""
    z = NormalDist().inv_cdf(0.975)
    centre = (count + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return (centre - half if count else 0.0, centre + half if count < total else 1.0)


def _curve_figures(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> dict[str, Any]:
    curve = roc(shots, alarm)
    in_order = sorted(shots, key=lambda shot: shot.id)
    (replicates,) = replicate([Ranking.of(in_order, range(len(shots)), alarm)], len(shots))
    return with_intervals((getattr(curve, name) for name in FIGURES), replicates)
