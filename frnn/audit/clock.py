"""What the clock alone scores. A recurrent network can count steps, so this is its floor."""

from collections.abc import Iterator, Sequence

import numpy as np

from frnn.audit.findings import Finding
from frnn.audit.sample import Reading
from frnn.audit.separation import separate, separate_either_way
from frnn.audit.steps import Steps
from frnn.evaluate import AlarmSettings, roc
from frnn.primitives.shot import ScoredShot

CLOCK_MARGIN = 0.2
START_MARGIN = 0.5


def score_clock(shots: Sequence[Reading], alarm: AlarmSettings) -> dict[str, float]:
    """For labelled shots of both classes, with the time since each began as its score."""
    curve = roc(
        [ScoredShot(s.entry.id, s.entry.label, s.time, _elapsed(s.time)) for s in shots], alarm
    )
    return {"auc": curve.auc, "strict_auc": curve.strict_auc}


def check_clock(steps: Steps, auc: float) -> Iterator[Finding]:
    """Clean shots that last longer are usual, and an alarm cannot profit from them."""
    longest = np.nan_to_num(steps.peak(steps.place, steps.timely), nan=-1)
    found = separate(longest, steps.disruptive)
    if found.proves(CLOCK_MARGIN, trials=2):
        yield Finding(
            "elapsed_time",
            "warning",
            f"Elapsed time alone scores an auc of {auc:.2f}: an alarm "
            f"{max(found.threshold, 0) * steps.dt:.3g} s into every shot sounds in time in "
            f"{found.shares()}. Cut both classes by one rule, and judge a predictor by how far it "
            "beats the clock.",
        )
    found = separate_either_way(steps.time[steps.first], steps.disruptive)
    if found.proves(START_MARGIN, trials=2):
        yield Finding(
            "elapsed_time",
            "warning",
            f"The record begins after {found.threshold:.3g} s in {found.shares(of_high=True)}, so "
            "its first values may tell the class. Start both classes by one rule that does not "
            "use the time of the disruption.",
        )


def _elapsed(time: np.ndarray) -> np.ndarray:
    """In steps, so that equal durations tie exactly."""
    return np.arange(len(time), dtype=np.float32)
