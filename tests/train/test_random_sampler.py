"""The random sampler: which patches it draws, with what weights, and from which states."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import frnn
from frnn.config import Config
from frnn.hardware.devices import first_replica, own_parts, replicate, spread
from frnn.models.kernels.backend import backend_for
from frnn.models.model import NetworkModel
from frnn.models.objective import Objective
from frnn.models.settings import NETWORKS
from frnn.preprocess.batches import ShotInputs
from frnn.primitives.shot import Label
from frnn.train.augment import SampleWeights
from frnn.train.loader import Loader
from frnn.train.memory import training_bytes
from frnn.train.samplers.patches import PatchLayout
from frnn.train.samplers.random import STATE_BYTES, RandomSampler, state_bytes
from frnn.train.state import latest_checkpoint
from frnn.train.step import DTYPES, Epoch, initial_state, make_step

LENGTHS = [61, 3, 44, 8, 80, 17, 29]
APPROACHES = [10, 10, 0, 0, 12, 0, 0]
LENGTH, PATCHES = 4, 63
SMALL_STATE, LARGE_STATE = 8, STATE_BYTES // 24


class Places:
    """In the place of a normaliser. The one input names the shot and the time step."""

    features = 1

    def __call__(self, shot):
        return shot.values


class Waves(Places):
    def __call__(self, shot):
        return np.sin(shot.values)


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


def test_oversampled_patches_have_their_states_renewed_no_more_often_than_others():
    sampler = sampler_of(oversample=0.6, batch=2)
    details = sampler.choose(1, 0, 400_000)[0].details
    assert np.bincount(details.read.ravel()).max() > 10 * np.bincount(details.read.ravel()).min()
    renewals = np.bincount(details.write.ravel())[1:PATCHES]
    np.testing.assert_allclose(renewals, 2 * 400_000 * 0.4 / PATCHES, rtol=0.06)


@pytest.mark.parametrize("workers", [1, 2])
def test_shots_that_fit_in_a_patch_stay_whole_share_patches_and_store_no_state(workers):
    layout, totals = PatchLayout(LENGTHS, workers, 84), np.zeros(len(LENGTHS))
    sampler = RandomSampler(layout, range(workers), 0, 6, STATE_BYTES, 2000, 0.5, APPROACHES)
    assert (layout.patches, sampler.slots, sampler.chain) == (3, 1, 1)
    for worker, (indices, _, details) in enumerate(sampler.choose(1, 0, 2000)):
        packed = sampler.pack(worker, places(), np.float32)
        assert packed.first[indices[..., 0]].all()
        assert (details.write >= sampler.slots).all()
        shots = np.where(indices >= 0, packed.shot[indices], -1)
        steps = (shots[..., None] == np.arange(len(LENGTHS))).sum(axis=2)
        assert ((steps == 0) | (steps == LENGTHS)).all()
        assert (steps > 0).sum(axis=-1).max() <= sampler.shots_a_patch
        totals += (steps * details.weight[..., None]).sum(axis=(0, 1))
    mean = totals / 2000 * sampler.loss_weight(True) * sum(LENGTHS)
    np.testing.assert_allclose(mean, LENGTHS, rtol=0.05)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("lstm", "fp32"),
        *(pytest.param(k, "fp32", marks=pytest.mark.slow) for k in NETWORKS if k != "lstm"),
        *(pytest.param(k, "fp16", marks=pytest.mark.gpu) for k in ("lstm", "gru")),
    ],
)
def test_under_fixed_weights_the_stored_states_become_those_of_whole_shots(kind, precision):
    settings = {"type": kind, "layers": 2, "width": 8, "dropout": 0, "ensemble": 2}
    config = Config.model_validate({"model": settings, "training": {"sampler": "random"}})
    devices, dtype = jax.devices()[:1], DTYPES[precision]
    backend = backend_for(config.model, "auto", dtype, devices[0])
    model = NetworkModel(config.model, (1,), Objective(config.target), backend)
    weights, sampler = model.initial_weights(0), sampler_of(oversample=0.2, updates=150, batch=32)
    inputs = replace(places(), normaliser=Waves())
    loader = Loader(sampler, inputs, dtype, devices, 10**6)
    state, progress = replicate(initial_state(config, model, sampler, weights), devices)
    frozen = Epoch(SampleWeights.plain(len(LENGTHS), 1), np.float32([0]), np.float32(1e-3))
    step, frozen = make_step(config, model, sampler, devices), replicate(frozen, devices)
    for update in range(sampler.updates):
        state, progress = step(state, progress, loader.batch(update)[0], frozen)

    packed, steps = sampler.pack(0, inputs, dtype), 12 * LENGTH
    starts = PatchLayout(LENGTHS, 1, LENGTH).patch_starts(0).tolist()
    begin = np.flatnonzero(packed.shot == 4)[0]
    x, first = (column[begin : begin + steps, None] for column in (packed.inputs, packed.first))
    whole, _ = jax.jit(model.apply)(weights, model.init_state(weights, 1), x, first)
    table, slot = first_replica(progress.cursor.recurrent), starts.index(begin + steps)
    for stored, wanted in zip(jax.tree.leaves(table), jax.tree.leaves(whole), strict=True):
        assert np.any(wanted)
        atol = 1e-5 if precision == "fp32" else 5e-3
        np.testing.assert_allclose(stored[slot], wanted[:, 0], atol=atol)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("shots", [1, 3000])
def test_the_memory_estimate_covers_the_stored_states_however_many_shots(kind, shots):
    config = Config.model_validate(
        {"model": {"type": kind, "width": 64, "ensemble": 10}, "training": {"sampler": "random"}}
    )
    model = NetworkModel(config.model, (1,), Objective(config.target))
    layout = PatchLayout([20_000] * shots, 1, 128)
    sampler = RandomSampler(layout, range(1), 0, 128, state_bytes(model), None, 0, [0] * shots)
    table = jax.eval_shape(
        lambda weights: sampler.initial_cursor(lambda rows: model.init_state(weights, rows)),
        model.weight_shapes,
    ).recurrent
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(table))
    cap = max(STATE_BYTES, 128 * state_bytes(model))  # one batch of this TCN's states is more
    assert size <= training_bytes(config, model, 128)["stored states"] <= cap


@pytest.mark.slow
def test_probabilities_stay_calibrated_under_oversampling(conf):
    """With no telling signal, they should be the share of time steps that precede a disruption."""
    keys = {"sampler": "random", "oversample": 0.7, "length": 4, "batch": 32, "updates": 100}
    keys = {f"training.{key}": value for key, value in (keys | {"monitor": "last"}).items()}
    keys |= {"data.signals": ["ip"], "target.warning": 0.04, "optimiser.anneal": 3}
    scores = frnn.fit(conf, keys, quiet=True).scores.query("split == 'train'")
    share = 4 * (scores.shot.unique() % 2).sum() / len(scores)
    assert scores.score.mean() == pytest.approx(share, rel=0.25)


@pytest.mark.slow
def test_whole_shots_are_ranked_under_oversampling(conf, tmp_path):
    keys = ["training.sampler=random", "training.oversample=0.3", "training.updates=20"]
    keys += ["training.length=100", "training.batch=4", "target.ranking_weight=1"]
    assert frnn.fit(conf, [*keys, "model.ensemble=2"], quiet=True).metrics["test"]["auc"] > 0.9
    position = latest_checkpoint(tmp_path / "run/checkpoints").positions[0]
    assert {table.shape[1] for name, table in position.items() if "lanes" in name} == {1}


class RowsLast(frnn.Network):
    """It keeps the contract in all but the axes of its state."""

    def __init__(self, spec, rngs):
        self.linear = nnx.Linear(spec.features, spec.width, rngs=rngs)

    def init_state(self, batch):
        return jnp.zeros((2, batch))

    def __call__(self, state, x, reset, key=None):
        return state, self.linear(x)


def test_a_state_whose_first_axis_is_not_the_batch_is_refused(conf):
    with pytest.raises(frnn.InputError, match="first axis of every array"):
        frnn.fit(conf, {"model.type": f"{__name__}:RowsLast", "training.sampler": "random"})


def test_an_epoch_draws_as_many_patches_as_there_are_unless_it_is_set():
    assert sampler_of(2, updates=None).updates == 6
    first, second = (sampler_of().choose(epoch, 0, 7)[0].indices for epoch in (1, 2))
    assert not np.array_equal(first, second)


def test_a_worker_reads_only_the_shots_of_its_patches():
    sampler = sampler_of(20)
    held = [set(sampler.pack(worker, places(), np.float32).shot) - {-1} for worker in range(20)]
    assert sum(map(len, held)) < len(LENGTHS) + 20
    assert all(held)
