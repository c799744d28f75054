import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Signal


@pytest.mark.parametrize(("dt", "lags"), [(0.001, [10, 30]), (0.005, [2, 6]), (0.1, [1])])
def test_differences_span_seconds_whatever_the_step(dt, lags, baseline_of):
    baseline = baseline_of("forest", dt=dt, signals=(Signal("ramp"),))
    rows = baseline.features(np.arange(5, 55, dtype="f4")[:, None], np.array([0, 40]))
    assert rows.tolist() == [[5] + [0] * len(lags), [45, *lags]]


def test_a_profile_becomes_bands_and_a_spread(baseline_of):
    baseline = baseline_of("forest", differences=(), signals=(Signal("te", channels=12),))
    profile = np.arange(12, dtype="f4")
    (row,) = baseline.features(profile[None], np.arange(1))
    np.testing.assert_allclose(row, [0.5, 2.5, 4.5, 6.5, 8.5, 10.5, profile.std()])


def test_the_svm_sees_three_consecutive_windows(baseline_of):
    baseline = baseline_of("svm", dt=0.001, signals=(Signal("mode"),))
    mode = np.random.default_rng(0).normal(size=200).astype("f4")
    windows = mode[55:151].reshape(3, 32)[::-1]
    expected = [[window.mean(), np.abs(np.fft.rfft(window)[1:]).std()] for window in windows]
    (row,) = baseline.features(mode[:, None], np.array([150]))
    np.testing.assert_allclose(row, np.ravel(expected), atol=1e-5)


@settings(max_examples=15)
@given(size=st.integers(2, 1500), seed=st.integers(0, 100))
def test_streaming_draws_what_seeing_every_step_at_once_would(size, seed, baseline_of, training):
    baseline = baseline_of("forest")
    everything, _ = baseline.sample(training, seed)
    task = replace(baseline.task, settings=baseline.task.settings.but(samples=size))
    sample, _ = replace(baseline, task=task).sample(training, seed)
    assert len(sample.rows) == min(size, len(everything.rows))
    assert sample.positive.sum() == min(size // 2, everything.positive.sum())
    for kind in (False, True):
        drawn, keys = (np.sort(s.key[s.positive == kind]) for s in (sample, everything))
        np.testing.assert_array_equal(drawn, keys[: len(drawn)])


def test_positive_steps_lie_between_the_two_warnings(baseline_of, training):
    sample, _ = baseline_of("forest").sample(training, seed=0)
    assert set(sample.lead[sample.positive].round(6) * 1000) == set(range(30, 120, 10))
    assert sample.lead[~sample.positive].min() == pytest.approx(0.12)
    with pytest.raises(InputError, match="nothing to learn"):
        baseline_of("forest", warning=0.03).sample(training, seed=0)
    with pytest.raises(InputError, match="nothing to tell them from"):
        baseline_of("forest", warning=9).sample(training[1::2], seed=0)


def test_memory_does_not_grow_with_the_steps(baseline_of, training):
    long = training[1]._replace(
        time=np.arange(5000.0), inputs=np.ones((5000, 21), "f4"), lead=np.linspace(1, 0, 5000)
    )
    baseline = baseline_of("forest", samples=1000)
    tracemalloc.start()
    baseline.sample(itertools.repeat(long, 200), seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * long.inputs.nbytes / 10
