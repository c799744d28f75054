"""The step and the epoch, on random tapes."""

import jax
import numpy as np
import pytest

from frnn.config import Config, OptimiserSettings, TrainingSettings
from frnn.hardware.world import World
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel
from frnn.models.targets import Objective
from frnn.preprocess.batches import BatchLayout, PackedShots
from frnn.primitives.stopwatch import Stopwatch
from frnn.train.augment import Augmentation, SampleWeights
from frnn.train.loader import Loader, MemoryBudget
from frnn.train.loop import Trainer
from frnn.train.parallel.sync import Sync, Terms
from frnn.train.step import DTYPES, LossScale, descent_direction, learning_rates, resolve_precision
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


def trainer(precision="fp32", devices=1, optimiser=None):
    batch = 4 // devices
    lanes = BatchLayout.pack(LENGTHS, devices, batch, 8)

    def tape(worker):
        rows = max(map(lanes.steps, range(devices)))
        tape = PackedShots(
            np.zeros((rows, FEATURES), "f4"),
            np.zeros(rows, "f4"),
            np.zeros(rows, bool),
            np.zeros(rows, "i4"),
        )
        for shot, start in lanes.starts(worker).items():
            steps = slice(start, start + LENGTHS[shot])
            tape.inputs[steps] = np.random.default_rng(shot).normal(size=(LENGTHS[shot], FEATURES))
            tape.lead[steps], tape.first[start] = np.arange(LENGTHS[shot])[::-1], True
        return tape._replace(inputs=tape.inputs.astype(DTYPES[precision]))

    config = CONFIG.model_copy(update={"training": TrainingSettings(batch=batch)})
    blueprint = NetworkModel(config.model, (1,) * FEATURES, 1, RnnBackend(dtype=DTYPES[precision]))
    weights, own = blueprint.initial_weights(0), jax.devices()[:devices]
    sync = Sync(Terms(config.parallel, World(), own, lanes.patches, 1, Stopwatch()), weights)
    feed = Loader(lanes, range(devices), tape, own, config.seed, MemoryBudget())
    made = Trainer(config, blueprint, Objective(config.target), Augmentation(), feed, sync, weights)
    if optimiser:
        made.restore(0, optimiser, {})
    return made


def change_in_an_epoch(trainer):
    before = trainer.weights
    result = trainer.train(1, PLAIN)
    after = trainer.weights
    assert {weight.dtype for weight in after.values()} == {np.dtype("f4")}
    return result, np.concatenate([(after[name] - before[name]).ravel() for name in before])


@pytest.fixture(scope="module")
def reference():
    return change_in_an_epoch(trainer())


@pytest.mark.parametrize(
    ("precision", "devices", "tolerance"), [("fp32", 2, 1e-5), ("fp16", 1, 3e-3), ("bf16", 1, 3e-2)]
)
def test_half_precision_and_two_devices_follow_float32_on_one(
    reference, precision, devices, tolerance
):
    result, change = change_in_an_epoch(trainer(precision, devices))
    assert np.linalg.norm(change - reference[1]) < tolerance * np.linalg.norm(reference[1])
    assert result.train_loss == pytest.approx(reference[0].train_loss, rel=tolerance)
    assert result.skipped_steps == 0
    assert precision == "fp32" or not np.array_equal(change, reference[1])


def test_a_lane_that_begins_within_a_shot_remembers_nothing_of_the_last_epoch(
    reference, monkeypatch
):
    monkeypatch.setattr("frnn.preprocess.batches.LONG_SHOT", 1)
    fresh, used = trainer(), trainer()
    left_over = {name: part + ("lanes" in name) for name, part in used.position.items()}
    assert any(part.any() for part in left_over.values())
    used.restore(0, used.optimiser, left_over)
    _, change = change_in_an_epoch(fresh)
    assert not np.array_equal(change, reference[1])
    np.testing.assert_array_equal(change_in_an_epoch(used)[1], change)


def test_an_overflow_skips_the_step_on_all_devices_and_training_recovers():
    fresh = trainer("fp16", devices=2)
    huge = fresh.optimiser | {"scale.value": np.float32(2**40)}
    forced = trainer("fp16", 2, huge)
    seen = []

    def look(_):
        seen.append((forced.weights, forced.optimiser))

    results = [forced.train(epoch, PLAIN, after_step=look) for epoch in range(1, 5)]
    weights, optimiser = seen[0]
    np.testing.assert_equal(weights, fresh.weights)
    assert not any(value.any() for name, value in optimiser.items() if "moments" in name)
    assert results[0].skipped_steps > 1
    assert results[-1].skipped_steps == 0
    assert results[-1].train_loss < 0.9 * results[0].train_loss


def test_the_scale_halves_on_overflow_and_doubles_after_a_calm_spell():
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
    assert learning_rates(settings, 3, workers=4, patches=2) == pytest.approx([0.025 * factor] * 2)


def test_many_workers_warm_up_to_a_capped_rate():
    settings = OptimiserSettings(learning_rate=1, decay=1, scaling="linear", scaling_cap=6)
    rates = np.concatenate([learning_rates(settings, epoch, 1000, 3) for epoch in (1, 2, 3)])
    assert rates == pytest.approx([1, 2, 3, 4, 5, 6, 6, 6, 6])
    assert learning_rates(settings.but(warmup=0), 1, 1000, 2) == pytest.approx([6, 6])
    assert learning_rates(settings.but(warmup=0.5), 1, 1, 4) == pytest.approx([0.5, 1, 1, 1])


def test_annealing_follows_a_cosine_and_then_holds():
    settings = OptimiserSettings(learning_rate=1, decay=1, anneal=3)
    rates = [learning_rates(settings, epoch, workers=1, patches=1).item() for epoch in (1, 2, 3, 9)]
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
