"""Every network, behind the profile encoder, keeps the one contract."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

from frnn.models.encoder import Convolutions
from frnn.models.kernels.backend import RnnBackend, backend_for
from frnn.models.model import NetworkModel
from frnn.models.network import check_network
from frnn.models.objective import Objective
from frnn.models.settings import NETWORKS, EncoderSettings, ModelSettings, TargetSettings

STEPS, BATCH, WIDTH = 12, 3, 5
CHANNELS = (1, 9, 2, 9)
SEEDS = st.integers(0, 999)

each_network = pytest.mark.parametrize("kind", NETWORKS)


class Initialised:
    def __init__(self, kind, channels=CHANNELS, dtype=jnp.float32, ensemble=1):
        encoder = {"filters": 4, "width": 6}
        model = ModelSettings(
            type=kind, layers=2, width=WIDTH, dropout=0.5, ensemble=ensemble, encoder=encoder
        )
        objective = Objective(TargetSettings(warning=0.1))
        self.model = NetworkModel(model, channels, objective, RnnBackend(dtype=dtype))
        self.weights = self.model.initial_weights(0)
        self.fresh = self.model.init_state(self.weights, BATCH)
        self.apply = functools.partial(jax.jit(self.model.apply), self.weights)

    def __call__(self, x, reset, key=None):
        return np.asarray(self.apply(self.fresh, x, reset, key)[1][0, ..., 0])


model_of = functools.cache(Initialised)


def inputs(seed, features=21):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(STEPS, BATCH, features)).astype("f4"), rng.random((STEPS, BATCH)) < 0.15


@each_network
def test_it_passes_the_checks_that_a_users_network_must(kind):
    check_network(ModelSettings(type=kind, layers=2, width=WIDTH), CHANNELS)


@each_network
@given(seed=SEEDS, now=st.integers(1, STEPS - 1))
def test_the_future_changes_nothing_earlier(kind, seed, now):
    model, (x, reset), (other, _) = model_of(kind), inputs(seed), inputs(seed + 1)
    before, after = model(x, reset), model(np.concatenate([x[:now], other[now:]]), reset)
    np.testing.assert_array_equal(before[:now], after[:now])
    assert not np.allclose(before[now], after[now])


@each_network
@given(seed=SEEDS, now=st.integers(1, STEPS - 1), earlier=st.sampled_from([3.0, np.nan]))
def test_a_reset_lets_nothing_through_from_the_shot_before(kind, seed, now, earlier):
    model, (x, reset) = model_of(kind), inputs(seed)
    reset[now, 0] = True
    changed = x.copy()
    changed[:now, 0] = earlier
    before, after = model(x, reset), model(changed, reset)
    np.testing.assert_array_equal(before[now:, 0], after[now:, 0])
    np.testing.assert_array_equal(before[:, 1:], after[:, 1:])
    alone = model(np.roll(x, -now, axis=0), np.roll(reset, -now, axis=0))
    np.testing.assert_allclose(before[now:, 0], alone[: STEPS - now, 0], atol=1e-5)


@each_network
def test_half_precision_follows_float32_and_no_gradient_crosses_a_reset(kind):
    half, (x, reset) = Initialised(kind, dtype=jnp.float16), inputs(0)
    reset[:] = np.arange(STEPS)[:, None] == 6

    def last(x):
        outputs = half.model.apply(half.weights, half.fresh, x, reset)[1][0, ..., 0]
        return outputs[-1].sum(), outputs

    gradient, outputs = jax.jit(jax.grad(last, has_aux=True))(x)
    np.testing.assert_allclose(outputs, model_of(kind)(x, reset), atol=2e-2)
    assert not gradient[:6].any()
    assert gradient[6].any()


def test_the_lstm_and_gru_are_those_of_flax():
    (x, reset), zeros = inputs(0, features=4), jnp.zeros((BATCH, WIDTH))
    for kind in ("lstm", "gru"):
        model, hidden = Initialised(kind, channels=(1,) * 4), jnp.asarray(x)
        weights = {name: weight[0] for name, weight in model.weights.items()}
        for depth in range(2):
            layer = f"network.layers.{depth}"
            if kind == "lstm":
                cell, state = (
                    nnx.OptimizedLSTMCell(hidden.shape[-1], WIDTH, rngs=nnx.Rngs(0)),
                    (zeros,) * 2,
                )
                cell.dense_i.kernel[...] = weights[f"{layer}.input"]
                cell.dense_h.kernel[...] = weights[f"{layer}.hidden"]
                cell.dense_h.bias[...] = weights[f"{layer}.bias"]
            else:
                cell, state = nnx.GRUCell(hidden.shape[-1], WIDTH, rngs=nnx.Rngs(0)), zeros
                cell.dense_i.kernel[...] = weights[f"{layer}.input.kernel"]
                cell.dense_i.bias[...] = weights[f"{layer}.input.bias"]
                cell.dense_h.kernel[...] = weights[f"{layer}.hidden.kernel"]
            _, hidden = jax.lax.scan(cell, state, hidden)
        np.testing.assert_allclose(
            model(x, reset & False), hidden @ weights["readout"][0], atol=1e-5
        )


def test_the_encoder_in_half_precision_has_the_outputs_and_gradients_of_float32():
    # 13 points leave an odd one to drop, and the blocks first widen and then narrow.
    x, shape = np.random.default_rng(0).normal(size=(4, 13, 2)), EncoderSettings(filters=8, width=4)

    def both_ways(dtype):
        structure, weights = nnx.split(Convolutions(13, 2, shape, dtype, nnx.Rngs(0)))
        weights = jax.tree.map(lambda weight: weight + 0.1, weights)  # biases start at zero
        outputs, pull_back = jax.vjp(lambda own: nnx.merge(structure, own)(x), weights)
        return jax.tree.leaves((outputs, pull_back(jnp.ones_like(outputs))))

    half, exact = jax.jit(lambda: (both_ways(jnp.float16), both_ways(jnp.float32)))()
    for found, expected in zip(*jax.device_get((half, exact)), strict=True):
        assert np.linalg.norm(found - expected) < 1e-2 * np.linalg.norm(expected)


def test_the_tcn_sees_exactly_its_receptive_field():
    model, (x, reset) = model_of("tcn"), inputs(0)
    changed = x.copy()
    changed[0] += 5
    differs = (model(x, reset & False) != model(changed, reset & False)).any(axis=1)
    assert differs.tolist() == [True] * 7 + [False] * 5


def test_the_members_of_an_ensemble_differ_and_each_is_a_network_of_its_own():
    three, one, (x, reset) = Initialised("lstm", ensemble=3), model_of("lstm"), inputs(0)
    outputs = three.apply(three.fresh, x, reset, None)[1]
    last = {name: weight[2:] for name, weight in three.weights.items()}
    alone = one.apply.func(last, one.fresh, x, reset, None)[1]
    np.testing.assert_allclose(outputs[2], alone[0], atol=1e-6)
    assert not np.allclose(outputs[0], outputs[2], atol=1e-2)


def test_dropout_follows_its_key_and_is_off_without_one():
    model, (x, reset) = model_of("lstm"), inputs(0)
    one, again, two = (model(x, reset, jax.random.key(k)) for k in (1, 1, 2))
    np.testing.assert_array_equal(one, again)
    assert not np.allclose(one, two)
    assert not np.allclose(one, model(x, reset))


@pytest.mark.gpu
@each_network
def test_an_ensemble_in_half_precision_on_a_gpu_has_the_gradients_of_float32(kind):
    exact, (x, reset) = Initialised(kind, ensemble=2), inputs(0)
    backend = backend_for(exact.model.settings, "auto", jnp.float16, jax.devices()[0])
    assert (backend.kind == "fused") == (kind in ("lstm", "gru"))

    def gradients(model):
        def total(weights):
            return model.apply(weights, model.init_state(weights, BATCH), x, reset)[1].sum()

        return ravel_pytree(jax.jit(jax.grad(total))(exact.weights))[0]

    with jax.default_matmul_precision("highest"):
        expected = gradients(exact.model)
    found = gradients(dataclasses.replace(exact.model, backend=backend))
    assert jnp.linalg.norm(found - expected) < 1e-2 * jnp.linalg.norm(expected)
