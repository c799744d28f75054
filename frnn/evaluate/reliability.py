"""Whether a predicted probability of disruption comes true as often as it says."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE, UNARMED, checked_label
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot

BINS = 10


def calibration(shots: Sequence[ScoredShot], horizon: float) -> dict[str, Any]:
    """Take each armed step's score as the probability of a disruption within `horizon` seconds.

    Gives plain JSON values: `brier`, the mean squared error; `base_rate`, the share of steps that
    a disruption follows so soon; `expected_calibration_error`, the mean over steps of the gap
    between `predicted` and `observed` in their bin; and `reliability`, a row for each tenth of
    the scale that holds a step. Steps of one shot are far from independent, so a row counts the
    `shots` behind it too.
    """
    if not horizon > 0:
        raise InputError(f"the horizon of a probability must be positive, not {horizon:g} s")
    tallies = [_tally(shot, horizon) for shot in shots]
    steps, seen_in, predicted, observed, squared_error = sum(tallies, np.zeros((5, BINS)))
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


def _tally(shot: ScoredShot, horizon: float) -> np.ndarray:
    """(5, BINS): steps, whether there are any, and sums of probability, truth and squared error."""
    disruption = checked_label(shot).disruption
    armed = shot.score > UNARMED
    time, probability = shot.time[armed], shot.score[armed].astype(np.float64)
    if (outside := (probability < 0) | (probability > 1)).any():
        raise InputError(
            f"{shot.id}: the score at {time[outside][0]:g} s is {probability[outside][0]:g}, "
            "which is not a probability"
        )
    soon = (np.inf if disruption is None else disruption) - time <= horizon + TIME_TOLERANCE
    bins = np.minimum(probability * BINS, BINS - 1).astype(int)
    steps = np.bincount(bins, minlength=BINS)
    terms = (probability, soon, (probability - soon) ** 2)
    return np.array([steps, steps > 0, *(np.bincount(bins, term, BINS) for term in terms)])
