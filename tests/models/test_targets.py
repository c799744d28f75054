import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frnn.evaluate import AlarmSettings
from frnn.models.objective import Objective, Ranking
from frnn.models.settings import TargetSettings
from frnn.models.targets import UNKNOWN_CAUSE, Truth

INF = np.inf


def objective(kind, causes=(), **keys):
    return Objective(TargetSettings(type=kind, warning=0.1, **keys), causes)


def loss(objective, outputs, lead, first=False, weight=1.0, cause=UNKNOWN_CAUSE):
    """Of one batch row."""
    columns = (
        jnp.broadcast_to(jnp.array(part), len(lead))[:, None]
        for part in (lead, first, weight, cause)
    )
    return objective.loss(jnp.array(outputs, float).reshape(len(lead), 1, -1), Truth(*columns))


def test_hinge_and_binary_match_cases_worked_by_hand():
    outputs, lead = [0.5, 0.5, 2, -2], [0.099, 0.1, 0, INF]
    assert loss(objective("hinge", positive_weight=3), outputs, lead) == 1.5 + 1.5
    binary = objective("binary")
    chance = np.asarray(binary.readings(jnp.array(outputs)[:, None]))[:, 0]
    np.testing.assert_allclose(chance, jax.nn.sigmoid(jnp.array(outputs)), rtol=1e-6)
    expected = -np.log([chance[0], 1 - chance[1], chance[2], 1 - chance[3]]).sum()
    assert loss(binary, outputs, lead) == pytest.approx(expected)


def test_a_masked_step_counts_for_nothing_even_if_it_is_nan():
    assert loss(objective("hinge"), [0, np.nan], [INF, INF], weight=[2.0, 0]) == 2


def test_maxhinge_scores_each_shot_in_the_patch_by_its_highest_step():
    first = [True, False, False, True, False, False]
    outputs, lead = [-3, 0.5, 0, 0, 0.25, 9], [INF, INF, INF, 0.2, 0.05, 0]
    weight = [1.0] * 5 + [0]
    assert loss(objective("maxhinge"), outputs, lead, first, weight) == 3 * 1.5 + 2 * 0.75


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("ttd", -np.log10([1.01, 1.01, 0.51, 0.01])),
        ("ttdinv", 0.25 / np.array([1.1, 1.1, 0.6, 0.1])),
        ("ttdlinear", [0, 0, 0.5, 1]),
    ],
)
def test_regressions_rise_towards_the_disruption(kind, labels):
    lead = [INF, 0.3, 0.05, 0]
    assert loss(objective(kind), np.add(labels, 0.5), lead) == pytest.approx(4 * 0.25, rel=1e-5)


def test_the_hazard_is_a_likelihood_and_its_probabilities_rise_with_the_horizon():
    hazard = objective("hazard", horizons=[0.3, 0.03])
    assert hazard.horizons == (0.03, 0.1, 0.3)
    logits = [-2.0, 0.5, -1.0]
    within = np.asarray(hazard.readings(jnp.array(logits)))
    chances = [np.exp(-loss(hazard, logits, [lead])) for lead in (0.01, 0.03, 0.2, INF)]
    np.testing.assert_allclose(chances, np.diff([0, *within, 1]), rtol=1e-5)


def test_the_cause_counts_only_where_it_is_known_and_near():
    named = objective("hinge", causes=("a", "b"), cause_weight=2)
    outputs = [[1, 0, np.log(3)], [-1, 0, 9], [1, 0, 9]]
    total = loss(named, outputs, [0, 0.5, 0], cause=[0, 0, UNKNOWN_CAUSE])
    assert total == pytest.approx(2 * np.log(4))
    np.testing.assert_allclose(named.readings(jnp.array(outputs[0])), [1, 0.25, 0.75], rtol=1e-6)


def test_the_last_moments_can_be_ignored():
    assert loss(objective("hinge", ignore_last=0.03), [0, 0, 0], [0.04, 0.03, 0.02]) == 2


def test_ranking_matches_a_case_worked_by_hand():
    # One batch row holds a disruptive shot and a clean one; the other, a clean one and padding.
    lead = [[0.3, 0.1, 0.01, INF], [INF, INF, 0.1, 0.1]]
    output = [[1.0, 2.0, 9.0, 0.5], [-1.0, -1.0, 9.0, 9.0]]
    first = [[True, False, False, True], [True, False, True, True]]
    weight = [[1.0] * 4, [1.0, 1.0, 0.0, 0.0]]
    truth = Truth(*(jnp.array(part).T for part in (lead, first, weight)), cause=None)
    target = TargetSettings(ranking_weight=2, early_weight=0.5)
    ranking = Ranking(target, AlarmSettings(max_warning=0.2), slots=2)
    clean = np.array([0.5, -1.0])
    pairs = np.logaddexp(0, clean - 2) + 0.5 * np.logaddexp(0, 1 - clean)
    value, gradient = jax.value_and_grad(ranking.loss)(jnp.array(output).T, truth)
    assert value == pytest.approx(2 * pairs.mean() * 6)
    assert np.sign(gradient.T).tolist() == [[1, -1, 0, -1], [-1, -1, 0, 0]]
