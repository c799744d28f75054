import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from frnn.preprocess.audit.findings import separate, separate_either_way


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2, max_size=8))
def test_the_chance_is_never_under_that_of_shuffled_labels(shots):
    figure, disruptive = (np.array(column) for column in zip(*shots, strict=True))
    found = separate(figure.astype(float), disruptive)
    shufflings = [
        separate(figure.astype(float), np.isin(range(len(shots)), chosen)).margin
        for chosen in itertools.combinations(range(len(shots)), disruptive.sum())
    ]
    assert found.chance >= np.mean(np.array(shufflings) >= found.margin - 1e-12) - 1e-12


def test_the_margin_is_the_kolmogorov_smirnov_distance():
    random = np.random.default_rng(0)
    disruptive = random.random(300) < 0.3
    figure = random.normal(size=300) - disruptive
    found = separate_either_way(figure, disruptive)
    assert found.margin == pytest.approx(stats.ks_2samp(figure[disruptive], figure[~disruptive])[0])
    assert not found.above
    assert found.disruptive == pytest.approx((figure[disruptive] < found.threshold).mean())


def test_a_yes_or_no_figure_gets_nearly_fishers_exact_chance():
    figure = np.repeat([1.0, 0, 1, 0], [12, 8, 5, 175])
    exact = stats.fisher_exact([[12, 8], [5, 175]], alternative="greater").pvalue
    assert exact <= separate(figure, np.arange(200) < 20).chance <= 1.05 * exact


def test_more_trials_need_more_shots():
    found = separate(np.arange(16.0), np.arange(16) >= 8)
    assert found.proves(1, trials=1)
    assert not found.proves(1, trials=100)


def test_shots_without_a_figure_take_no_part():
    assert separate(np.array([np.nan, np.nan, 1, 2]), np.arange(4) < 2).margin == 0
