import jax
import numpy as np
import pytest

from frnn.models.network import drop

SHAPE = (64, 64, 200)
NOISE = 4 / np.sqrt(np.prod(SHAPE))  # four standard errors of a correlation


def dropped(rate, seed):
    return np.asarray(jax.jit(drop, static_argnums=1)(np.ones(SHAPE), rate, jax.random.key(seed)))


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.7])
def test_the_given_share_is_dropped_and_the_rest_scaled(rate):
    values = dropped(rate, seed=0)
    assert np.mean(values == 0) == pytest.approx(rate, abs=NOISE / 2)
    np.testing.assert_allclose(values[values != 0], 1 / (1 - rate), rtol=1e-6)


def test_masks_repeat_with_the_key_and_are_independent_of_neighbours_and_other_keys():
    values = dropped(0.1, seed=0)
    np.testing.assert_array_equal(values, dropped(0.1, seed=0))
    for other in [dropped(0.1, seed=1), *(np.roll(values, 1, axis) for axis in range(3))]:
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < NOISE
