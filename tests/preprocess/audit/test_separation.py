import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from frnn.preprocess.audit.findings import separate, separate_either_way


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2, max_size=8))
def test_the_p_value_is_never_under_that_of_permuted_labels(shots):
    statistic, disruptive = (np.array(column) for column in zip(*shots, strict=True))
    found = separate(statistic.astype(float), disruptive)
    margins = [
        separate(statistic.astype(float), np.isin(range(len(shots)), chosen)).margin
        for chosen in itertools.combinations(range(len(shots)), disruptive.sum())
    ]
    assert found.p_value >= np.mean(np.array(margins) >= found.margin - 1e-12) - 1e-12


def test_the_margin_is_the_kolmogorov_smirnov_distance():
    random = np.random.default_rng(0)
    disruptive = random.random(300) < 0.3
    statistic = random.normal(size=300) - disruptive
    found = separate_either_way(statistic, disruptive)
    assert found.margin == pytest.approx(
        stats.ks_2samp(statistic[disruptive], statistic[~disruptive])[0]
    )
    assert not found.above
    assert found.disruptive == pytest.approx((statistic[disruptive] < found.threshold).mean())


def test_a_binary_statistic_gets_nearly_fishers_exact_p_value():
    statistic = np.repeat([1.0, 0, 1, 0], [12, 8, 5, 175])
    exact = stats.fisher_exact([[12, 8], [5, 175]], alternative="greater").pvalue
    assert exact <= separate(statistic, np.arange(200) < 20).p_value <= 1.05 * exact


def test_more_trials_need_more_shots():
    found = separate(np.arange(16.0), np.arange(16) >= 8)
    assert found.is_significant(1, trials=1)
    assert not found.is_significant(1, trials=100)


def test_shots_without_a_statistic_are_left_out():
    assert separate(np.array([np.nan, np.nan, 1, 2]), np.arange(4) < 2).margin == 0
