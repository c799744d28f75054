import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.preprocess.resample import cadence, grid, hold, ordinary_step
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Series

NAN = np.nan


def held(times, values, steps, dt, max_age=None):
    series = Series(np.array(times, float), np.array(values, np.float32))
    values, missing = hold(series, np.array(steps), dt, max_age or dt)
    return values.squeeze(-1) if values.shape[1] == 1 else values, missing.tolist()


def test_a_step_takes_the_sample_before_it_and_nothing_is_filled_backwards():
    values, missing = held([0.09, 0.14], [1, 2], [0.05, 0.10, 0.15], 0.05)
    np.testing.assert_array_equal(values, [NAN, 1, 2])
    assert missing == [True, False, False]


@pytest.mark.parametrize("gap", [NAN, np.inf, -np.inf])
def test_a_gap_is_held_and_marked(gap):
    values, missing = held([0, 1, 2, 4], [5, gap, 7, 9], [0.0, 1, 2, 3, 4], 1)
    assert values.tolist() == [5, 5, 7, 7, 9]
    assert missing == [False, True, False, True, False]


def test_a_slow_signal_is_not_missing_between_its_samples():
    _, missing = held([0, 3], [1, 2], np.arange(8.0), 1, max_age=3)
    assert missing == [False] * 6 + [True] * 2


def test_each_channel_of_a_profile_holds_its_own_last_value():
    values, missing = held([0, 1, 2], [[1, NAN], [NAN, 2], [NAN, NAN]], [0.0, 1, 2], 1)
    np.testing.assert_array_equal(values, [[1, NAN], [1, 2], [1, 2]])
    assert missing == [False, False, True]


@pytest.mark.parametrize(("first", "dt"), [(3, 0.02), (-100, 0.001), (40_000, 0.001)])
def test_float32_times_land_on_their_own_steps(first, dt):
    times = ((first + np.arange(30_000)) * dt).astype(np.float32).astype(float)
    values, missing = held(times, np.arange(30_000), grid(times[0], times[-1], dt), dt)
    assert values.tolist() == list(range(30_000))
    assert not any(missing)


def test_a_signal_faster_than_float32_resolves_shows_no_future():
    times = 40 + np.arange(-50, 50) / 1e6
    values, _ = held(times, np.arange(-50, 50), [40.0], 0.001)
    assert values.tolist() == [0]


def test_the_grid_is_exact_and_anchored_at_zero():
    assert grid(39.9995, 40.0021, 0.001).tolist() == [40.0, 40.001, 40.002]


def test_a_stray_time_is_refused_before_a_grid_is_made():
    with pytest.raises(InputError, match="stray time"):
        grid(0, 1e9, 0.001)


@given(
    samples=st.dictionaries(st.integers(0, 999), st.floats(width=32), min_size=2, max_size=40),
    kept=st.integers(1, 39),
)
def test_later_samples_change_no_earlier_step(samples, kept):
    times, values = np.array(sorted(samples.items())).T
    times /= 1000
    steps = grid(0, times[:kept][-1], 0.013)
    whole, cut = held(times, values, steps, 0.013), held(times[:kept], values[:kept], steps, 0.013)
    np.testing.assert_array_equal(whole[0], cut[0])
    assert whole[1] == cut[1]


def test_the_ordinary_step_ignores_dense_tails_and_stray_times():
    coarse = np.arange(20) * 0.025
    dense = np.concatenate([coarse, coarse[-1] + np.arange(1, 51) * 0.002])
    assert ordinary_step(dense) == pytest.approx(0.025)
    assert ordinary_step(np.append(coarse, 1e9)) == pytest.approx(0.025)
    assert cadence(Series(dense, dense), dense[-1]) == pytest.approx((0.025, 0.002, 0.1))
    assert cadence(Series(dense, dense), coarse[-1]) == pytest.approx((0.025, 0.025, 0))
