"""The checks for labels that show in the sample times or in the elapsed time."""

from collections.abc import Iterator, Sequence

import numpy as np

from frnn.evaluate import AlarmSettings, roc
from frnn.preprocess.audit.findings import Finding, Separation, separate, separate_either_way
from frnn.preprocess.audit.sample import SampledShot, Steps
from frnn.primitives.formatting import listed, milliseconds
from frnn.primitives.shot import ScoredShot

SAMPLING_SIGNIFICANCE = 0.01
"""This is laxer than for other checks: a grid seldom varies, and a few shots should suffice."""
CLOCK_MARGIN = 0.2
START_MARGIN = 0.5

_RESOLUTION = 0.02
"""Steps within this share of each other are one step, whatever rounding did to the times."""
_UNUSUAL = np.log(1.25)
_ADVICE = "Export both classes on one time base, chosen without the label"


def check_sampling(
    cadence: np.ndarray, disruptive: np.ndarray, signals: Sequence[str], dt: float, warning: float
) -> Iterator[Finding]:
    """Check whether the source samples the classes differently, throughout or near the end.

    `cadence` is (shots, signals, 3), as in a store's entries. `warning` is `alarm.min_warning`.
    """
    # Signals that are sampled together count as one trial.
    bases: dict[bytes, tuple[list[str], np.ndarray]] = {}
    for name, base in zip(signals, cadence.swapaxes(0, 1).astype(np.float64), strict=True):
        if not np.isnan(base[:, 0]).all():
            bases.setdefault(base.tobytes(), ([], base))[0].append(name)
    trials = 3 * len(bases)
    for check in _whole_shot, _ending:
        significant = [
            (found.margin, names, description)
            for names, base in bases.values()
            for found, description in check(base, disruptive, dt, warning)
            if found.is_significant(0, trials, SAMPLING_SIGNIFICANCE)
        ]
        if significant:
            significant.sort(key=lambda each: -each[0])
            affected = list(dict.fromkeys(name for _, names, _ in significant for name in names))
            which = listed([repr(name) for name in affected])
            if len(affected) == len(signals) > 1:
                which = "every signal"
            message = f"The sampling of {which} depends on the label: {significant[0][2]}."
            yield Finding("sampling", "leak", f"{message} {_ADVICE}.")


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
    description = (
        f"the ordinary step is {_ms(coarse)} rather than {_ms(fine)} in "
        f"{found.shares(of_high=True)}. A model can exploit that at any warning time if dt is "
        f"under {_ms(coarse)}"
    )
    yield found, f"{description}, {_verdict(dt, coarse)}"


def _ending(
    base: np.ndarray, disruptive: np.ndarray, dt: float, warning: float
) -> Iterator[tuple[Separation, str]]:
    step, last, span = base.T
    change = np.log(last / step)
    # Five spacings show a dense or sparse tail; the span also shows a single odd one.
    for odd, statistic in (np.abs(change) > _UNUSUAL, change), (span > 0, span):
        found = separate_either_way(np.where(np.isnan(statistic), np.nan, odd), disruptive)
        if not found.margin:
            continue
        usual, final, seconds = np.nanmedian(base[odd & (disruptive == found.above)], axis=0)
        seconds = seconds or 5 * final
        differs = abs(np.log(final / usual)) > _UNUSUAL
        coarse = max(usual, final)
        description = (
            f"the step of {_ms(usual)} {f'becomes {_ms(final)}' if differs else 'is broken'} "
            f"over the last {_ms(seconds)} in {found.shares(of_high=True)}. A model can exploit "
            f"that if dt is under {_ms(coarse)} and alarm.min_warning is under {_ms(seconds)}"
        )
        if warning >= seconds:
            now = f"here dt is {_ms(dt)} and alarm.min_warning is {_ms(warning)}"
            yield found, f"{description}; {now}, so it cannot lift the score. Keep it so"
        else:
            yield found, f"{description}, {_verdict(dt, coarse)}"


def _verdict(dt: float, coarse: float) -> str:
    if dt >= coarse * (1 - _RESOLUTION):
        return f"so resampling at {_ms(dt)} has neutralised it. Keep it so"
    return f"as here, with a dt of {_ms(dt)}. Set data.dt={coarse:.3g}"


def _ms(seconds: float) -> str:
    return milliseconds(float(f"{seconds:.3g}"))


def score_clock(shots: Sequence[SampledShot], alarm: AlarmSettings) -> dict[str, float]:
    """Both areas, with the time since each shot began as its score. It needs both classes."""
    # The score is counted in time steps, so that equal durations tie exactly.
    scored = [
        ScoredShot(s.entry.id, s.entry.label, s.time, np.arange(len(s.time), dtype=float))
        for s in shots
    ]
    curve = roc(scored, alarm)
    return {"auc": curve.auc, "strict_auc": curve.strict_auc}


def check_clock(steps: Steps, auc: float) -> Iterator[Finding]:
    """Check whether disruptive shots last longer, or begin at other times.

    It is usual for clean shots to last longer, and no alarm can profit from that.
    """
    longest = np.nan_to_num(steps.peak(steps.index, steps.timely), nan=-1)
    found = separate(longest, steps.disruptive)
    if found.is_significant(CLOCK_MARGIN, trials=2):
        message = (
            f"Elapsed time alone scores an auc of {auc:.2f}: an alarm "
            f"{max(found.threshold, 0) * steps.dt:.3g} s into every shot sounds in time in "
            f"{found.shares()}. Cut both classes by one rule, and compare any predictor's auc "
            "with this one."
        )
        yield Finding("elapsed_time", "warning", message)
    found = separate_either_way(steps.time[steps.first], steps.disruptive)
    if found.is_significant(START_MARGIN, trials=2):
        message = (
            f"The record begins after {found.threshold:.3g} s in {found.shares(of_high=True)}, so "
            "its first values may tell the class. Start both classes by one rule that does not "
            "use the time of the disruption."
        )
        yield Finding("elapsed_time", "warning", message)
