"""Labels that show in the sample times or in the clock."""

from collections.abc import Iterator, Sequence

import numpy as np

from frnn.evaluate import AlarmSettings, roc
from frnn.preprocess.audit.findings import Finding, Separation, separate, separate_either_way
from frnn.preprocess.audit.sample import Reading, Steps
from frnn.primitives.formatting import listed, milliseconds
from frnn.primitives.shot import ScoredShot

SAMPLING_CHANCE = 0.01
"""Laxer than for the other checks: a grid seldom varies at all, and a few shots should suffice."""

_RESOLUTION = 0.02
"""Steps within this share of each other are one step, whatever rounding did to the times."""
_UNUSUAL = np.log(1.25)
_SOURCE_CURE = "Export both classes on one time base, chosen without the label"


def check_sampling(
    cadence: np.ndarray, disruptive: np.ndarray, signals: Sequence[str], dt: float, warning: float
) -> Iterator[Finding]:
    """`cadence` is (shots, signals, 3), as in a store's entries; `warning` is `min_warning`."""
    bases = _time_bases(cadence, signals)
    trials = 3 * len(bases)
    for check in _whole_shot, _ending:
        proved = [
            (found.margin, names, words)
            for names, base in bases
            for found, words in check(base, disruptive, dt, warning)
            if found.proves(0, trials, SAMPLING_CHANCE)
        ]
        if proved:
            proved.sort(key=lambda each: -each[0])
            affected = list(dict.fromkeys(name for _, names, _ in proved for name in names))
            which = listed([repr(name) for name in affected])
            if len(affected) == len(signals) > 1:
                which = "every signal"
            message = f"The sampling of {which} depends on the label: {proved[0][2]}."
            yield Finding("sampling", "leak", message)


def _time_bases(cadence: np.ndarray, signals: Sequence[str]) -> list[tuple[list[str], np.ndarray]]:
    """Signals sampled together, as a table's are, make one trial rather than many."""
    bases: dict[bytes, tuple[list[str], np.ndarray]] = {}
    for name, base in zip(signals, cadence.swapaxes(0, 1).astype(np.float64), strict=True):
        if not np.isnan(base[:, 0]).all():
            bases.setdefault(base.tobytes(), ([], base))[0].append(name)
    return list(bases.values())


def _whole_shot(
    base: np.ndarray, disruptive: np.ndarray, dt: float, warning: float
) -> Iterator[tuple[Separation, str]]:
    step = base[:, 0]
    relative = np.log(step / np.nanquantile(step, 0.5, method="lower"))
    rounded = np.round(relative / _RESOLUTION)
    found = separate_either_way(rounded, disruptive)
    if not found.margin:
        return
    # With uneven sampling, the steps of short shots scatter more, but about the same mean.
    shift = abs(np.nanmean(relative[disruptive]) - np.nanmean(relative[~disruptive]))
    if shift < 0.1 and found.margin < 0.8:
        return
    fine = float(np.median(step[rounded < found.threshold]))
    coarse = float(np.median(step[rounded > found.threshold]))
    words = (
        f"the ordinary step is {_ms(coarse)} rather than {_ms(fine)} in "
        f"{found.shares(of_high=True)}. That pays at any warning time if dt is under {_ms(coarse)}"
    )
    yield found, f"{words}, {_verdict(dt, coarse)}"


def _ending(
    base: np.ndarray, disruptive: np.ndarray, dt: float, warning: float
) -> Iterator[tuple[Separation, str]]:
    step, last, span = base.T
    change = np.log(last / step)
    # Five spacings show a dense or sparse tail; the span also shows a single odd one.
    for odd, figure in (np.abs(change) > _UNUSUAL, change), (span > 0, span):
        found = separate_either_way(np.where(np.isnan(figure), np.nan, odd), disruptive)
        if not found.margin:
            continue
        usual, final, seconds = np.nanmedian(base[odd & (disruptive == found.above)], axis=0)
        seconds = seconds or 5 * final
        differs = abs(np.log(final / usual)) > _UNUSUAL
        words = (
            f"the step of {_ms(usual)} {f'becomes {_ms(final)}' if differs else 'is broken'} "
            f"over the last {_ms(seconds)} in {found.shares(of_high=True)}"
        )
        yield found, f"{words}. {_when_a_tail_pays(max(usual, final), seconds, dt, warning)}"


def _when_a_tail_pays(coarse: float, seconds: float, dt: float, warning: float) -> str:
    pays = f"That pays if dt is under {_ms(coarse)} and alarm.min_warning is under {_ms(seconds)}"
    if warning >= seconds:
        now = f"dt is {_ms(dt)} and alarm.min_warning is {_ms(warning)}"
        return f"{pays}; here {now}, so it cannot lift the score. Keep it so. {_SOURCE_CURE}"
    return f"{pays}, {_verdict(dt, coarse)}"


def _verdict(dt: float, coarse: float) -> str:
    if dt >= coarse * (1 - _RESOLUTION):
        return f"so resampling at {_ms(dt)} has neutralised it. Keep it so. {_SOURCE_CURE}"
    return f"as here, with a dt of {_ms(dt)}. Set data.dt={coarse:.3g}. {_SOURCE_CURE}"


def _ms(seconds: float) -> str:
    return milliseconds(float(f"{seconds:.3g}")) if seconds >= 1e-4 else f"{seconds * 1e3:.3g} ms"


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
