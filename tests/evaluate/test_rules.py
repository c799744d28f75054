import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.evaluate import UNARMED, AlarmSettings, alarmed, apply_rule, check_rule, describe_rule
from frnn.evaluate.rules import Alarm
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Shot, ShotId, Signal

DT = 0.005
LAYOUT = [Signal("te", "eV", 3), Signal("ip", "A")]

samples = st.lists(
    st.tuples(st.integers(-3, 3), st.sampled_from([np.nan, 1, 2, -3, 3, 3, 3])),
    min_size=1,
    max_size=30,
)


@st.composite
def rules(draw):
    persistence = draw(st.sampled_from([0, 0.001, 0.005, 0.012, 0.015, 0.035, 1e6]))
    return AlarmSettings(
        persistence=persistence,
        hysteresis=draw(st.sampled_from([0, 1, 2.5, 1e30])) if persistence else 0,
        arm_time=draw(st.sampled_from([None, 0, 0.035])),
        **draw(st.sampled_from([{}, {"arm_signal": "ip", "arm_level": 2}])),
    )


def shot_with(current):
    values = np.zeros((len(current), 4), np.float32)
    values[:, 3] = current
    time = DT * (np.arange(len(current)) - 2)
    return Shot(ShotId("test", 1), None, time, values, np.isnan(values[:, 2:]))


def state_machine(score, shot, threshold, alarm):
    """Whether the alarm is on at each step, as a control system would work it out."""
    since, sounding = None, False
    for value, time, current in zip(score, shot.time, shot.values[:, 3], strict=True):
        armed = alarm.arm_time is None or time > alarm.arm_time - 1e-9
        armed = armed and (alarm.arm_signal is None or abs(current) >= alarm.arm_level)
        if not armed or value <= threshold - alarm.hysteresis:
            since = None
        elif since is None and value > threshold:
            since = time
        sounding = sounding or (since is not None and time - since > alarm.persistence - 1e-9)
        yield sounding


@given(samples, rules())
def test_sounds_when_a_state_machine_does_at_every_threshold(samples, alarm):
    score, current = zip(*samples, strict=True)
    shot = shot_with(current)
    effective = apply_rule(np.float32(score), shot, LAYOUT, DT, alarm)
    assert effective.dtype == np.float32
    assert np.isfinite(effective).all()
    for threshold in [UNARMED, *np.arange(-4, 4, 0.5)]:
        expected = list(state_machine(score, shot, threshold, alarm))
        assert alarmed(effective, threshold).tolist() == expected


@given(samples, rules(), st.integers(0, 30))
def test_cutting_a_shot_short_changes_no_earlier_score(samples, alarm, steps):
    score, current = np.float32(samples).T
    whole = apply_rule(score, shot_with(current), LAYOUT, DT, alarm)
    cut = apply_rule(score[:steps], shot_with(current[:steps]), LAYOUT, DT, alarm)
    assert cut.tolist() == whole[:steps].tolist()


def test_by_default_the_score_is_unchanged():
    score = np.float32([0.1, -7, 3e38])
    assert (apply_rule(score, shot_with([np.nan] * 3), LAYOUT, DT, AlarmSettings()) == score).all()


def test_a_failed_score_is_not_hidden():
    alarm = AlarmSettings(persistence=DT)
    effective = apply_rule(np.float32([1, np.nan, 1]), shot_with([1] * 3), LAYOUT, DT, alarm)
    assert np.isnan(effective[1:]).all()


@pytest.mark.parametrize(
    ("name", "cause"), [("Ip", "did you mean 'ip'"), ("q95", "they are te, ip"), ("te", "profile")]
)
def test_a_signal_that_cannot_arm_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        check_rule(AlarmSettings(arm_signal=name, arm_level=1), LAYOUT)


def test_the_rule_in_words():
    alarm = AlarmSettings(
        persistence=0.01, hysteresis=0.2, arm_time=0.1, arm_signal="ip", arm_level=2e5
    )
    assert describe_rule(alarm, LAYOUT) == (
        "The alarm sounds when the score passes the threshold. It is armed only from 0.1 s "
        "onwards. It is armed only while the magnitude of ip is at least 200000 A. It first waits "
        "10 ms, during which the score must stay above a second threshold, 0.2 lower."
    )


def test_a_float32_clock_arms_on_the_same_step():
    stage = Alarm(AlarmSettings(arm_time=40.1), 0.5, LAYOUT, DT).stage(np)
    for time, expected in [(40.095, False), (40.1, True)]:
        clock = np.float64(np.float32(time))
        assert stage.advance(stage.state, np.float32(1), clock, {}, True)[1][1] == expected
