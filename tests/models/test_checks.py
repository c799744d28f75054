"""Faulty networks are refused for the right reason, sound ones pass, and unused keys are found."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import frnn
from frnn.config import load_config, unused_keys
from frnn.models.network import check_network
from frnn.models.settings import ModelSettings


class Leaky(frnn.Network):
    """Sound. Each subclass changes one thing."""

    def __init__(self, spec, rngs):
        self.linear = nnx.Param(jnp.cos(jnp.arange(spec.features * 4.0)).reshape(-1, 4))
        self.gate = nnx.Param(jnp.zeros(()))
        self.mask = nnx.Param(jnp.array([1.0, 0.0]))

    def init_state(self, batch):
        return jnp.zeros((batch, 4))

    def update(self, h, drive):
        return 0.9 * h + drive

    def __call__(self, state, x, reset, key=None):
        def step(h, now):
            h = self.update(jnp.where(now[1][:, None], 0, h), now[0])
            return h, h

        state, outputs = jax.lax.scan(step, state, (x @ self.linear[...], reset))
        return state, self.finish(outputs)

    def finish(self, outputs):
        return outputs


class Chaotic(Leaky):
    """Its rounding depends on the chunk's length, and its errors grow."""

    def update(self, h, drive):
        return jnp.sin(5 * h + drive)

    def __call__(self, state, x, reset, key=None):
        return super().__call__(state, x * (1 + 2e-7 * (len(x) > 1)), reset)


class MaskedLookAhead(Leaky):
    def finish(self, outputs):
        mask = jax.lax.stop_gradient(self.mask[...])
        return mask[0] * outputs + mask[1] * jnp.roll(outputs, -1, axis=0)


class GatedLookAhead(Leaky):
    def finish(self, outputs):
        return outputs + self.gate[...] * jnp.roll(outputs, -1, axis=0)


class MeanOverTime(Leaky):
    def finish(self, outputs):
        return outputs - 0.01 * outputs.mean(axis=0, keepdims=True)


class MeanOverBatch(Leaky):
    def finish(self, outputs):
        return outputs - outputs.mean(axis=1, keepdims=True)


class Narrow(Leaky):
    def finish(self, outputs):
        return outputs[..., :1]


class DropsItsState(Leaky):
    def __call__(self, state, x, reset, key=None):
        return state, super().__call__(state, x, reset)[1]


class ResetsOnlyAtAChunksStart(Leaky):
    def __call__(self, state, x, reset, key=None):
        return super().__call__(state, x, reset.at[1:].set(False))


class GrowingState(Leaky):
    def __call__(self, state, x, reset, key=None):
        return jnp.tile(state, 2), super().__call__(state, x, reset)[1]


class ReturnsNoState(Leaky):
    def __call__(self, state, x, reset, key=None):
        return super().__call__(state, x, reset)[1]


class KeepsStatistics(Leaky):
    def __init__(self, spec, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)


class KeepsAConstant(Leaky):
    def __init__(self, spec, rngs):
        super().__init__(spec, rngs)
        self.gain = jnp.ones(())

    def finish(self, outputs):
        return self.gain * outputs


def check(network):
    check_network(ModelSettings(type=f"{__name__}:{network.__name__}", width=4), (1, 2))


@pytest.mark.parametrize("network", [Chaotic, MaskedLookAhead])
def test_a_sound_network_passes(network):
    check(network)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (GatedLookAhead, "is not causal"),
        (MeanOverTime, "is not causal"),
        (MeanOverBatch, "mixes the rows"),
        (DropsItsState, "other chunks"),
        (ResetsOnlyAtAChunksStart, "`reset`"),
        (Narrow, r"shape \(128, 3, 1\)"),
        (GrowingState, "a state of shapes"),
        (ReturnsNoState, "the pair"),
        (KeepsStatistics, "norm.mean, which is not an nnx.Param"),
        (KeepsAConstant, "gain, which is not an nnx.Param"),
    ],
)
def test_a_faulty_network_is_refused_for_its_fault(network, cause):
    with pytest.raises(frnn.InputError, match=cause):
        check(network)


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        ("model.type=tcn model.dropout=0 model.width=200", "model.forget_bias=0"),
        ("model.forget_bias=0 model.encoder.filters=8", "model.baseline.trees=5"),
        ("model.encoder.blocks=0 target.type=hinge", "model.encoder.width=8 target.horizons=[1]"),
        ("target.type=hazard target.horizons=[1]", "target.early_weight=1"),
        ("target.ranking_weight=1 target.early_weight=1", ""),
        ("model.type=absent:Net model.options.gain=1 model.forget_bias=0", ""),
        ("model.type=svm model.baseline.window=1", "model.width=8 model.baseline.trees=5"),
        ("model.type=forest model.baseline.trees=5 target.warning=1", "target.type=ttd"),
    ],
)
def test_the_keys_that_the_chosen_variants_do_not_read_are_named(read, unread):
    config = load_config(None, [*read.split(), *unread.split()])
    expected = [override.partition("=")[0] for override in unread.split()]
    assert unused_keys(config) == expected
