import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from frnn.kernels import Loop
from frnn.models.blueprint import Blueprint
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.models.targets import step_losses, to_score

STEPS, BATCH, FEATURES, WIDTH = 12, 3, 4, 5
BLUEPRINT = Blueprint(ModelSettings(layers=2, width=WIDTH, dropout=0.5), FEATURES, Loop())
SEEDS = st.integers(0, 999)


@pytest.fixture(scope="module")
def weights():
    return BLUEPRINT.initial_weights(0)


@jax.jit
def forward(weights, x, reset, state=None, key=None):
    network = BLUEPRINT.network(weights)
    return network(network.init_state(BATCH) if state is None else state, x, reset, key)


def inputs(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(STEPS, BATCH, FEATURES)).astype("f4"), rng.random((STEPS, BATCH)) < 0.15


def test_it_is_the_lstm_of_flax(weights):
    x, reset = inputs(0)
    expected = jnp.asarray(x)
    for depth in range(2):
        cell = nnx.OptimizedLSTMCell(expected.shape[-1], WIDTH, rngs=nnx.Rngs(0))
        cell.dense_i.kernel[...] = weights[f"layers.{depth}.input"]
        cell.dense_h.kernel[...] = weights[f"layers.{depth}.hidden"]
        cell.dense_h.bias[...] = weights[f"layers.{depth}.bias"]
        _, expected = jax.lax.scan(cell, (jnp.zeros((BATCH, WIDTH)),) * 2, expected)
    expected = expected @ weights["readout"] + weights["offset"]
    np.testing.assert_allclose(forward(weights, x, reset & False)[1], expected, atol=1e-5)


@given(SEEDS, st.lists(st.sampled_from([1, 4]), min_size=STEPS, max_size=STEPS))
def test_any_chunking_gives_the_same_outputs(weights, seed, sizes):
    x, reset = inputs(seed)
    state, outputs, at = BLUEPRINT.network(weights).init_state(BATCH), [], 0
    while at < STEPS:
        size = sizes[at] if at + sizes[at] <= STEPS else 1
        state, output = forward(weights, x[at : at + size], reset[at : at + size], state)
        outputs.append(output)
        at += size
    np.testing.assert_allclose(np.concatenate(outputs), forward(weights, x, reset)[1], atol=1e-6)


@given(SEEDS, st.integers(1, STEPS - 1))
def test_the_future_changes_nothing_earlier(weights, seed, now):
    (x, reset), (other, _) = inputs(seed), inputs(seed + 1)
    before, after = (
        forward(weights, np.concatenate([x[:now], y[now:]]), reset)[1] for y in (x, other)
    )
    np.testing.assert_array_equal(before[:now], after[:now])
    assert not np.allclose(before[now], after[now])


@given(SEEDS, st.integers(1, STEPS - 1), st.sampled_from([3.0, np.nan]))
def test_a_reset_lets_nothing_through_from_the_shot_before(weights, seed, now, earlier):
    x, reset = inputs(seed)
    reset[now, 0] = True
    changed = x.copy()
    changed[:now, 0] = earlier
    before, after = forward(weights, x, reset)[1], forward(weights, changed, reset)[1]
    np.testing.assert_array_equal(before[now:, 0], after[now:, 0])
    np.testing.assert_array_equal(before[:, 1:], after[:, 1:])


def test_no_gradient_crosses_a_reset(weights):
    x, reset = inputs(0)
    reset[:] = False
    reset[5] = True
    gradient = jax.grad(lambda x: forward(weights, x, reset)[1][-1].sum())(x)
    assert not gradient[:5].any()
    assert gradient[5].all()


def test_dropout_follows_its_key_and_is_off_without_one(weights):
    x, reset = inputs(0)
    one, again, two = (forward(weights, x, reset, key=jax.random.key(k))[1] for k in (1, 1, 2))
    np.testing.assert_array_equal(one, again)
    assert not np.allclose(one, two)
    assert not np.allclose(one, forward(weights, x, reset)[1])


def test_targets_match_cases_worked_by_hand():
    output, lead = jnp.array([0.5, 0.5, 2.0, -2.0]), jnp.array([0.099, 0.1, 0.0, jnp.inf])
    hinge = TargetSettings(type="hinge", warning=0.1, positive_weight=3)
    assert step_losses(output, lead, hinge).tolist() == [1.5, 1.5, 0, 0]
    assert to_score(output, hinge).tolist() == output.tolist()
    binary = TargetSettings(type="binary", warning=0.1)
    chance = np.asarray(to_score(output, binary))
    expected = -np.log([chance[0], 1 - chance[1], chance[2], 1 - chance[3]])
    np.testing.assert_allclose(step_losses(output, lead, binary), expected, rtol=1e-5)
