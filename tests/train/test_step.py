"""The step and its optimiser, on random shots."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from frnn.config import Config, OptimiserSettings, TrainingSettings
from frnn.hardware.devices import first_replica, own_parts, replicate
from frnn.models.kernels.backend import RnnBackend
from frnn.models.model import NetworkModel
from frnn.models.objective import Objective
from frnn.preprocess.batches import BatchLayout, ShotInputs
from frnn.primitives.shot import Label
from frnn.train.augment import SampleWeights
from frnn.train.loader import Loader
from frnn.train.samplers.sampler import Cursor
from frnn.train.samplers.sequential import SequentialSampler
from frnn.train.step import (
    DTYPES,
    Epoch,
    LossScale,
    descent_direction,
    initial_state,
    learning_rates,
    make_step,
    resolve_precision,
)
from frnn.train.stopping import best_epoch, is_over

LENGTHS = [31, 7, 22, 15, 40, 9, 12, 18, 26]
FEATURES = 3
PLAIN = SampleWeights.plain(len(LENGTHS), FEATURES)
CONFIG = Config.model_validate(
    {
        "model": {"layers": 2, "width": 6, "dropout": 0},
        "target": {"warning": 5},
        "optimiser": {"type": "sgd", "learning_rate": 0.1, "clip": None, "scaling": "none"},
    }
)


class Unchanged:
    """In the place of a normaliser."""

    features = FEATURES

    def __call__(self, shot):
        return shot.values


def random_shot(index):
    steps = LENGTHS[index]
    values = np.random.default_rng(index).normal(size=(steps, FEATURES))
    return SimpleNamespace(time=np.arange(steps), label=Label(steps - 1.0), values=values)


class Training:
    """Four batch rows, shared among the devices."""

    def __init__(self, precision="fp32", devices=1):
        dtype, self.devices = DTYPES[precision], jax.devices()[:devices]
        layout = BatchLayout.assign(LENGTHS, devices, 4 // devices, 8)
        self.sampler = sampler = SequentialSampler(layout, range(devices), seed=0)
        inputs = ShotInputs(LENGTHS, random_shot, Unchanged())
        self.loader = Loader(sampler, inputs, dtype, self.devices, steps_at_once=1000)
        model = NetworkModel(
            CONFIG.model, (1,) * FEATURES, Objective(CONFIG.target), RnnBackend(dtype=dtype)
        )
        self.step = make_step(CONFIG, model, sampler, self.devices)
        self.state, self.progress = initial_state(CONFIG, model, sampler, model.initial_weights(0))

    def run(self, epochs=1):
        """Yield the state after each update, with the epoch's loss and skipped updates so far."""
        state, progress = replicate((self.state, self.progress), self.devices)
        constants = Epoch(PLAIN, np.float32([0.1]), np.float32(self.sampler.loss_weight(True)))
        for update in range(epochs * self.sampler.updates):
            if update % self.sampler.updates == 0:
                progress = progress.for_next_epoch(self.devices)
            batch, _ = self.loader.batch(update)
            state, progress = self.step(state, progress, batch, replicate(constants, self.devices))
            totals = own_parts(progress)
            assert len(set(totals.skipped)) == 1
            yield SimpleNamespace(
                state=first_replica(state), loss=totals.loss.sum(), skipped=totals.skipped[0]
            )


def change_in_an_epoch(training):
    *_, result = training.run()
    before, after = training.state.weights, result.state.weights
    assert {weight.dtype for weight in after.values()} == {np.dtype("f4")}
    return result, np.concatenate([(after[name] - before[name]).ravel() for name in before])


@pytest.fixture(scope="module")
def reference():
    return change_in_an_epoch(Training())


@pytest.mark.parametrize(
    ("precision", "devices", "tolerance"), [("fp32", 2, 1e-5), ("fp16", 1, 3e-3), ("bf16", 1, 3e-2)]
)
def test_half_precision_and_two_devices_follow_float32_on_one(
    reference, precision, devices, tolerance
):
    result, change = change_in_an_epoch(Training(precision, devices))
    assert np.linalg.norm(change - reference[1]) < tolerance * np.linalg.norm(reference[1])
    assert result.loss == pytest.approx(reference[0].loss, rel=tolerance)
    assert result.skipped == 0
    assert precision == "fp32" or not np.array_equal(change, reference[1])


def test_a_row_that_begins_within_a_shot_remembers_nothing_of_the_last_epoch(
    reference, monkeypatch
):
    monkeypatch.setattr("frnn.preprocess.batches.LONG_SHOT", 1)
    training = Training()
    _, change = change_in_an_epoch(training)
    assert not np.array_equal(change, reference[1])
    left_over = jax.tree.map(np.ones_like, training.progress.cursor.recurrent)
    at_the_end = Cursor(left_over, np.int32(training.sampler.updates))
    training.progress = training.progress._replace(cursor=at_the_end)
    np.testing.assert_array_equal(change_in_an_epoch(training)[1], change)


def test_an_overflow_skips_the_update_on_all_devices_and_training_recovers():
    training = Training("fp16", devices=2)
    training.state = training.state._replace(scale=LossScale(np.float32(2**40)))
    results = list(training.run(epochs=4))
    np.testing.assert_equal(results[0].state.weights, training.state.weights)
    assert not any(moment.any() for moment in jax.tree.leaves(results[0].state.moments))
    first, last = results[training.sampler.updates - 1], results[-1]
    assert first.skipped > 1
    assert last.skipped == 0
    assert last.loss < 0.9 * first.loss


def test_the_scale_halves_on_overflow_and_doubles_after_many_good_updates():
    assert LossScale(np.float32(8), np.int32(499)).adjusted(False) == (4, 0)
    assert LossScale(np.float32(8), np.int32(499)).adjusted(True) == (16, 0)
    assert LossScale(np.float32(8), np.int32(3)).adjusted(True) == (8, 4)
    assert LossScale(np.float32(1), np.int32(0)).adjusted(False) == (1, 0)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"platform": "cpu"}, "fp32"),
        ({"platform": "gpu", "compute_capability": "6.0"}, "fp32"),
        ({"platform": "gpu", "compute_capability": "10.0"}, "fp16"),
        ({"platform": "gpu", "compute_capability": "gfx90a"}, "fp32"),
        ({"platform": "tpu"}, "bf16"),
    ],
)
def test_auto_precision_suits_the_device(device, expected):
    assert resolve_precision("auto", type("Device", (), device)) == expected


@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_the_rate_decays_each_epoch_and_scales_with_the_workers(scaling, factor):
    settings = OptimiserSettings(learning_rate=0.1, decay=0.5, scaling=scaling)
    assert learning_rates(settings, 3, workers=4, updates=2) == pytest.approx([0.025 * factor] * 2)


def test_many_workers_warm_up_to_a_capped_rate():
    settings = OptimiserSettings(learning_rate=1, decay=1, scaling="linear", scaling_cap=6)
    rates = np.concatenate([learning_rates(settings, epoch, 1000, 3) for epoch in (1, 2, 3)])
    assert rates == pytest.approx([1, 2, 3, 4, 5, 6, 6, 6, 6])
    assert learning_rates(settings.but(warmup=0), 1, 1000, 2) == pytest.approx([6, 6])
    assert learning_rates(settings.but(warmup=0.5), 1, 1, 4) == pytest.approx([0.5, 1, 1, 1])


def test_annealing_follows_a_cosine_and_then_holds():
    settings = OptimiserSettings(learning_rate=1, decay=1, anneal=3)
    rates = [learning_rates(settings, epoch, workers=1, updates=1).item() for epoch in (1, 2, 3, 9)]
    assert rates == pytest.approx([0.933, 0.5, 0.067, 0.067], abs=1e-3)


def test_clipping_momentum_and_decay_match_a_case_worked_by_hand():
    direction = descent_direction(
        OptimiserSettings(type="sgd", momentum=0.5, clip=5, weight_decay=0.1)
    )
    weights = {"matrix": np.ones((1, 1, 1)), "bias": np.ones((1, 1))}
    gradients = {"matrix": np.full((1, 1, 1), 30, "f4"), "bias": np.full((1, 1), 40, "f4")}
    _, moments = direction.update(gradients, direction.init(weights), weights)
    change, _ = direction.update(gradients, moments, weights)
    assert (change["matrix"].item(), change["bias"].item()) == pytest.approx((4.5 + 0.1, 6))


@pytest.mark.parametrize(
    ("monitor", "best"), [("auc", 1), ("strict_auc", 2), ("both", 3), ("loss", 4)]
)
def test_the_best_epoch_is_the_monitored_one_and_patience_counts_from_it(monitor, best):
    keys = ("epoch", "validation_auc", "validation_strict_auc", "validation_loss")
    rows = [(1, 0.9, 0.1, 4), (2, 0.6, 0.6, 3), (3, 0.8, 0.5, 2), (4, 0.5, 0.1, 1)]
    settings = TrainingSettings(monitor=monitor, patience=2)
    assert best_epoch([dict(zip(keys, row, strict=True)) for row in rows], settings) == best
    assert is_over(4, best, settings) == (best <= 2)
