"""The metrics of a set of shots at one threshold, and the calibration of probabilities."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from frnn.evaluate.alarms import AlarmSettings, Outcome, checked_label, outcomes
from frnn.evaluate.curves import armed_steps, auc_by_warning, chance_auc, frnn_auc
from frnn.evaluate.intervals import Groups, curve_metrics, estimate, wilson_interval
from frnn.evaluate.rules import TIME_TOLERANCE, UNARMED
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted, milliseconds, percent
from frnn.primitives.shot import ScoredShot

BINS = 10


def shot_metrics(
    shots: Sequence[ScoredShot], threshold: float | None, alarm: AlarmSettings
) -> dict[str, Any]:
    """One split's metrics as plain JSON values. The keys are a stored format.

    Without a threshold, those that depend on one are left out. So are all but the counts and the
    false-alarm rate if every shot is clean.
    """
    disruptive = sum(checked_label(shot).disruptive for shot in shots)
    clean = len(shots) - disruptive
    metrics: dict[str, Any] = {"disruptive": disruptive, "clean": clean}
    if disruptive or not clean or threshold is None:
        metrics = {
            **curve_metrics(shots, alarm),
            "frnn_auc": frnn_auc(shots, alarm),
            "chance_auc": chance_auc(shots, alarm),
            "auc_by_warning": auc_by_warning(shots),
            **metrics,
            "can_be_early": int(np.count_nonzero(armed_steps(shots, alarm.max_warning)[0])),
        }
    return metrics if threshold is None else metrics | operating_point(shots, threshold, alarm)


def operating_point(
    shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings
) -> dict[str, Any]:
    """Give those of the `shot_metrics` that depend on the threshold. Some shots must be clean."""
    results = outcomes(shots, threshold, alarm)
    disruptive = sum(result.label.disruptive for result in results)
    clean, metrics = len(results) - disruptive, {}
    counts = Counter(result.outcome for result in results)
    warnings = [r.warning_time for r in results if r.outcome.warned and r.warning_time is not None]
    if disruptive:
        metrics = {
            "tpr": len(warnings) / disruptive,
            "tpr_interval": list(wilson_interval(len(warnings), disruptive)),
            "strict_tpr": counts[Outcome.CAUGHT] / disruptive,
        }
    return metrics | {
        "fpr": counts[Outcome.FALSE_ALARM] / clean,
        "fpr_interval": list(wilson_interval(counts[Outcome.FALSE_ALARM], clean)),
        "median_warning": median(warnings) if warnings else None,
        "outcomes": {outcome.value: counts[outcome] for outcome in Outcome},
    }


def pooled_metrics(
    groups: Groups, thresholds: Sequence[float] | None, alarm: AlarmSettings
) -> dict[str, Any]:
    """Give the `estimate` over groups, and the rates at each group's own threshold, if any.

    The rates' intervals count each shot once, however many groups hold it.
    """
    metrics = estimate(groups, alarm)
    if thresholds is None:
        return metrics
    pairs = zip(groups, thresholds, strict=True)
    found = [one.outcome for shots, level in pairs for one in outcomes(shots, level, alarm)]
    rates = {
        "tpr": ("disruptive", [one.warned for one in found if one.disruptive]),
        "strict_tpr": ("disruptive", [one is Outcome.CAUGHT for one in found if one.disruptive]),
        "fpr": ("clean", [one is Outcome.FALSE_ALARM for one in found if not one.disruptive]),
    }
    for rate, (kind, counts) in rates.items():
        share = sum(counts) / len(counts)
        interval = wilson_interval(round(share * metrics[kind]), metrics[kind])
        metrics |= {rate: share, f"{rate}_interval": list(interval)}
    return metrics


def headline(metrics: Mapping[str, Any], alarm: AlarmSettings) -> str:
    """State the result of `shot_metrics` in one sentence."""
    if not metrics["disruptive"]:
        return f"No shot disrupts, so warnings are untested; there were {_false_alarms(metrics)}."
    areas = f"auc {metrics['auc']:.3f}, strict_auc {metrics['strict_auc']:.3f}"
    if "outcomes" not in metrics:
        disruptions = counted(metrics["disruptive"], "disruption")
        return f"Of {disruptions} and {counted(metrics['clean'], 'clean shot')}, {areas}."
    counts = metrics["outcomes"]
    early = counts[Outcome.EARLY]
    too_early = f" {early} of them too early ({milliseconds(alarm.max_warning)} or more),"
    return (
        f"Warned of {counts[Outcome.CAUGHT] + early} of "
        f"{counted(metrics['disruptive'], 'disruption')} ({percent(metrics['tpr'])}) "
        f"at least {milliseconds(alarm.min_warning)} ahead,{too_early if early else ''} "
        f"with {_false_alarms(metrics)}; {areas}."
    )


def _false_alarms(metrics: Mapping[str, Any]) -> str:
    count, clean = metrics["outcomes"][Outcome.FALSE_ALARM], counted(metrics["clean"], "clean shot")
    return f"false alarms in {count} of {clean} ({percent(metrics['fpr'])})"


def calibration(shots: Sequence[ScoredShot], horizon: float) -> dict[str, Any]:
    """Take each armed step's score as the probability of a disruption within `horizon` seconds.

    Returns plain JSON values: `brier`, the mean squared error; `base_rate`, the share of steps that
    a disruption follows so soon; `expected_calibration_error`, the mean over steps of the gap
    between `predicted` and `observed` in their bin; and `reliability`, a row for each tenth of
    the scale that holds a step. Steps of one shot are far from independent, so a row counts the
    `shots` behind it too.
    """
    if not horizon > 0:
        raise InputError(f"the horizon of a probability must be positive, not {horizon:g} s")
    sums = [_bin_sums(shot, horizon) for shot in shots]
    steps, seen_in, predicted, observed, squared_error = sum(sums, np.zeros((5, BINS)))
    if not steps.any():
        raise InputError("there is no armed step whose probability could be checked")
    return {
        "brier": float(squared_error.sum() / steps.sum()),
        "base_rate": float(observed.sum() / steps.sum()),
        "expected_calibration_error": float(np.abs(predicted - observed).sum() / steps.sum()),
        "reliability": [
            {
                "low": index / BINS,
                "high": (index + 1) / BINS,
                "predicted": float(predicted[index] / steps[index]),
                "observed": float(observed[index] / steps[index]),
                "steps": int(steps[index]),
                "shots": int(seen_in[index]),
            }
            for index in np.flatnonzero(steps).tolist()
        ],
    }


def _bin_sums(shot: ScoredShot, horizon: float) -> np.ndarray:
    """(5, BINS): steps, whether there are any, and sums of probability, truth and squared error."""
    checked_label(shot)
    armed = shot.score > UNARMED
    probability = shot.score[armed].astype(np.float64)
    if (outside := (probability < 0) | (probability > 1)).any():
        raise InputError(
            f"{shot.id}: the score at {shot.time[armed][outside][0]:g} s is "
            f"{probability[outside][0]:g}, which is not a probability"
        )
    soon = (shot.lead <= horizon + TIME_TOLERANCE)[armed]
    bins = np.minimum(probability * BINS, BINS - 1).astype(np.int8)
    # A score stays in one bin for long stretches, which are summed faster than steps are binned.
    starts = np.flatnonzero(np.diff(bins, prepend=np.int8(-1)) != 0)
    terms = (probability, soon, (probability - soon) ** 2)
    stretches = [np.add.reduceat(term, starts, dtype=np.float64) for term in terms]
    steps = np.bincount(bins[starts], np.diff(starts, append=len(bins)), BINS)
    return np.array([steps, steps > 0, *(np.bincount(bins[starts], s, BINS) for s in stretches)])
