"""The random sampler: which patches it draws, with what weights, and from which states."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frnn.hardware.devices import own_parts, replicate, spread
from frnn.preprocess.batches import ShotInputs
from frnn.primitives.shot import Label
from frnn.train.loader import Loader
from frnn.train.samplers.patches import PatchLayout
from frnn.train.samplers.random import STATE_BYTES, RandomSampler

LENGTHS = [61, 3, 44, 8, 80, 17, 29]
APPROACHES = [10, 10, 0, 0, 12, 0, 0]
LENGTH, PATCHES = 4, 63
SMALL_STATE, LARGE_STATE = 8, STATE_BYTES // 24


class Places:
    """In the place of a normaliser. The one input names the shot and the time step."""

    features = 1

    def __call__(self, shot):
        return shot.values


def places(scratch=None):
    def read(index):
        time = np.arange(LENGTHS[index])
        return SimpleNamespace(time=time, label=Label(), values=1000 * (index + 1) + time[:, None])

    return ShotInputs(LENGTHS, read, Places(), scratch)


def sampler_of(workers=1, state=SMALL_STATE, oversample=0.0, updates=7, batch=6):
    layout = PatchLayout(LENGTHS, workers, LENGTH)
    return RandomSampler(layout, range(workers), 0, batch, state, updates, oversample, APPROACHES)


def play(sampler, updates, scratch=None, steps_at_once=10**6):
    """Run a network whose state is its last input and the row that read it, twice over.

    Give each sequence's first input, the state that it started from, and its weights.
    """
    devices = jax.devices()[: sampler.all_workers]
    loader = Loader(sampler, places(scratch), np.float32, devices, steps_at_once)

    def step(batch, cursor):
        patch = sampler.draw(batch, cursor)
        row = jnp.arange(sampler.batch, dtype=jnp.float32)
        after = {"place": patch.inputs[-1, :, 0], "row": row, "same row": row}
        before = jax.tree.map(lambda x: jnp.where(patch.reset[0], 0, x[0]), patch.recurrent)
        cursor = sampler.advance(batch, cursor, jax.tree.map(lambda x: x[None], after))
        return cursor, before | {"first": patch.inputs[0, :, 0], "weight": patch.weight.T}

    def fresh(rows):
        return dict.fromkeys(["place", "row", "same row"], np.zeros((1, rows), np.float32))

    cursor, step = replicate(sampler.initial_cursor(fresh), devices), spread(step, devices)
    seen = []
    for update in range(updates):
        batch, time_steps = loader.batch(update)
        cursor, found = step(batch, cursor)
        seen.append(own_parts(found))
        assert time_steps == pytest.approx(seen[-1]["weight"].sum(), abs=0.51)
    return jax.tree.map(lambda *each: np.stack(each), *seen)


@pytest.mark.parametrize(("state", "least_carried"), [(SMALL_STATE, 0.75), (LARGE_STATE, 0.35)])
def test_a_patch_starts_where_the_one_before_it_ended_or_afresh(state, least_carried, tmp_path):
    sampler = sampler_of(2, state, oversample=0.5)
    assert sampler.all_workers * sampler.slots * state <= STATE_BYTES
    seen = play(sampler, 100)
    carried = seen["place"] > 0
    np.testing.assert_array_equal(seen["place"][carried] + 1, seen["first"][carried])
    np.testing.assert_array_equal(seen["row"], seen["same row"])
    assert carried[50:].mean() > least_carried
    np.testing.assert_equal(play(sampler, 100, tmp_path, steps_at_once=3 * 6 * LENGTH), seen)


@pytest.mark.parametrize("state", [SMALL_STATE, LARGE_STATE])
@pytest.mark.parametrize("workers", [1, 3, 20, 70])
def test_every_time_step_has_the_same_mean_weight_however_it_is_oversampled(workers, state):
    """Of 20 workers most have no approach, and of 70 some have no patch."""
    updates = 1 + 20_000 // workers
    sampler, totals = sampler_of(workers, state, 0.4, updates), np.zeros(9000)
    for worker, (indices, _, details) in enumerate(sampler.choose(1, 0, updates)):
        inputs = sampler.pack(worker, places(), np.float32).inputs[indices, 0].astype(int)
        totals += np.bincount(
            inputs.ravel(), (details.weight[..., None] * (indices >= 0)).ravel(), len(totals)
        )
    assert np.count_nonzero(totals) == sum(LENGTHS)
    mean = totals[totals > 0] * sampler.loss_weight(True) * sum(LENGTHS) / updates
    np.testing.assert_allclose(mean, 1, atol=0.12)


def test_the_chosen_share_is_drawn_from_approaches_beside_what_falls_there_anyway():
    sampler = sampler_of(oversample=0.4)
    first = sampler.pack(0, places(), np.float32).inputs[sampler.choose(1, 0, 3000)[0].indices, 0]
    near = np.isin(first[..., 0], [1048, 1052, 1056, 1060, 2000, 5068, 5072, 5076])
    assert near.mean() == pytest.approx(0.4 + 0.6 * 8 / PATCHES, abs=0.015)


def test_whether_a_state_is_carried_says_nothing_of_the_label_in_chains():
    sampler = sampler_of(state=LARGE_STATE, oversample=0.5)
    indices, _, details = sampler.choose(1, 0, 20_000)[0]
    starts, weight = indices[..., 0].ravel(), details.weight.ravel()
    carried, drawn = (
        np.bincount(starts, weight * ~details.fresh.ravel()),
        np.bincount(starts, weight),
    )
    shares = np.sort(carried[drawn > 0] / drawn[drawn > 0])[1:]  # the very first has no state
    np.testing.assert_allclose(shares, 1 - 1 / sampler.chain, atol=0.06)


def test_an_epoch_draws_as_many_patches_as_there_are_unless_it_is_set():
    assert sampler_of(2, updates=None).updates == 6
    first, second = (sampler_of().choose(epoch, 0, 7)[0].indices for epoch in (1, 2))
    assert not np.array_equal(first, second)


def test_a_worker_reads_only_the_shots_of_its_patches():
    sampler = sampler_of(20)
    held = [set(sampler.pack(worker, places(), np.float32).shot) - {-1} for worker in range(20)]
    assert sum(map(len, held)) < len(LENGTHS) + 20
    assert all(held)
