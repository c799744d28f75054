"""Layers that are split over virtual CPU devices."""

import dataclasses
import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import frnn
from frnn.config import Config, ParallelSettings
from frnn.hardware import shards
from frnn.hardware.devices import first_replica, own_parts, replicate
from frnn.hardware.shards import as_workers
from frnn.hardware.world import World
from frnn.models.kernels.backend import RnnBackend, backend_for
from frnn.models.model import NetworkModel
from frnn.models.network import check_network
from frnn.models.objective import Objective
from frnn.models.scorer import NetworkScorer
from frnn.preprocess.batches import BatchLayout, ShotInputs
from frnn.primitives.interruption import Stopped
from frnn.primitives.stopwatch import Stopwatch
from frnn.train import memory
from frnn.train.loader import Loader
from frnn.train.parallel.average import Average
from frnn.train.parallel.sync import SyncSpec
from frnn.train.samplers.sequential import SequentialSampler
from frnn.train.state import latest_checkpoint
from frnn.train.step import Epoch, initial_state, make_step
from tests.ranks import TRAIN, launch
from tests.train.test_step import FEATURES, LENGTHS, PLAIN, Unchanged, random_shot

LONG = [pytest.mark.slow, pytest.mark.long]
OWN = f"{__name__}:Elman"
SGD = {"type": "sgd", "learning_rate": 0.2, "scaling": "none"}


class Elman(frnn.Network):
    """A user's network, which knows nothing of shards and learns its first state."""

    def __init__(self, spec, rngs):
        self.embed = nnx.Linear(spec.features, spec.width, rngs=rngs)
        self.recur = nnx.Linear(spec.width, spec.width, rngs=rngs)
        self.first = nnx.Param(jnp.zeros((1, spec.width)))
        self.forgets = spec.options.get("forgets", True)

    def init_state(self, batch):
        return jnp.repeat(self.first[...], batch, axis=0)

    def __call__(self, state, x, reset, key=None):
        def step(hidden, now):
            hidden = jnp.where(now[1][:, None] & self.forgets, self.first[...], hidden)
            hidden = jnp.tanh(now[0] + self.recur(hidden))
            return hidden, hidden

        return jax.lax.scan(step, state, (self.embed(x), reset))


def configured(backend=None, **keys):
    keys = {"model": {"layers": 1, "width": 32} | keys, "target": {"warning": 5}, "optimiser": SGD}
    config = Config.model_validate(keys)
    objective = Objective(config.target)
    return config, NetworkModel(config.model, (1,) * FEATURES, objective, backend or RnnBackend())


def two_devices(count):
    """As one worker of two shards, or else as two workers."""
    return as_workers(jax.devices("cpu")[:2], count)


def step_and_arguments(config, model, workers, weights):
    layout = BatchLayout.assign(LENGTHS, len(workers), 4, 8)
    sampler = SequentialSampler(layout, range(len(workers)), seed=0)
    inputs = ShotInputs(LENGTHS, random_shot, Unchanged())
    batch, _ = Loader(sampler, inputs, model.backend.dtype, workers, 1000).batch(0)
    state, progress = initial_state(config, model, sampler, weights)
    epoch = Epoch(PLAIN, np.float32([0.2]), np.float32(sampler.loss_weight(True)))
    progress, epoch = replicate((progress, epoch), workers)
    state = replicate(state, workers, split=True)
    return make_step(config, model, sampler, workers), (state, progress, batch, epoch)


@pytest.mark.parametrize(
    ("kind", "members", "tuned_for"),
    [
        ("lstm", 2, "gpu"),
        (OWN, 1, "cpu"),
        pytest.param("gru", 1, "gpu", marks=LONG),
        pytest.param("gru", 2, "cpu", marks=LONG),
        pytest.param("tcn", 1, "cpu", marks=LONG),
        pytest.param("lru", 2, "cpu", marks=LONG),
    ],
)
def test_two_shards_take_the_updates_of_one_device_and_each_hold_half(kind, members, tuned_for):
    config, model = configured(RnnBackend(platform=tuned_for), type=kind, ensemble=members)
    weights, results = model.initial_weights(0, *two_devices(2)), []
    for workers in two_devices(1)[:1], two_devices(2):
        step, (state, progress, *fixed) = step_and_arguments(config, model, workers, weights)
        for _ in range(3):
            state, progress = step(state, progress, *fixed)
        results.append(jax.tree.leaves((first_replica(state), own_parts(progress))))
    for alone, split in zip(*results, strict=True):
        np.testing.assert_allclose(split, alone, atol=1e-5, rtol=1e-4)
    assert np.abs(first_replica(state.weights)["readout"] - weights["readout"]).max() > 0.01
    for arrays in map(jax.tree.leaves, (state.weights, state.moments)):
        held = sum(array.addressable_data(1).nbytes for array in arrays)
        assert held == shards.bytes_on_a_device(weights, 2)
        assert held < 0.62 * sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("count", [1, 2])
def test_the_step_lowers_for_a_tpu(count):
    config, model = configured(RnnBackend(dtype=jnp.bfloat16, platform="tpu"))
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model.weight_shapes)
    step, arguments = step_and_arguments(config, model, two_devices(count), weights)
    exported = jax.export.export(jax.jit(step.__wrapped__), platforms=["tpu"])(*arguments)
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 2)
    assert re.search(r"dot_general.*bf16", exported.mlir_module())
    assert ('{"shards"}' in exported.mlir_module()) == (count == 2)


def test_a_late_average_is_stored_alike_with_shards_and_without():
    rng = np.random.default_rng(0)
    start, *later = (
        {"a": rng.random((1, 4, 3), "f4"), "b": rng.random((1, 3), "f4")} for _ in "123"
    )
    results = []
    for workers in two_devices(1)[:1], two_devices(2):
        spec = SyncSpec(ParallelSettings(overlap=True), World(), workers, 9, 0.5, Stopwatch())
        sync = Average(spec, start)
        for done, own in enumerate(later):
            weights, *_ = sync.after_update(replicate(own, workers, split=True), done, False)
        common, local = sync.common_weights(weights), sync.local_state(weights)
        restored = Average(spec, common).restore(None, local)
        np.testing.assert_equal(first_replica(restored), first_replica(weights))
        results.append((common, local))
    np.testing.assert_equal(*results)
    assert local.keys() == {"weights", "unsent"}
    assert {tree["a"].addressable_data(0).shape for tree in (weights, restored)} == {(1, 1, 2, 3)}


def assert_same_run(ours, theirs):
    last = [latest_checkpoint(path / "checkpoints") for path in (ours, theirs)]
    for name, weight in last[1].weights.items():
        np.testing.assert_allclose(last[0].weights[name], weight, atol=1e-4)
    for key in "train_loss", "validation_loss":
        assert last[0].history[-1][key] == pytest.approx(last[1].history[-1][key], rel=1e-3)
    scores = (frnn.load_run(path).scores.score for path in (ours, theirs))
    np.testing.assert_allclose(*scores, atol=1e-3)


def fit_on_one_device(monkeypatch, conf, keys):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda backend=None: two_devices(1)[:1])
        return frnn.fit(conf, keys, quiet=True).path


@pytest.mark.slow
def test_no_program_of_a_run_holds_a_whole_matrix_and_it_resumes_on_fewer_shards(
    conf, tmp_path, monkeypatch
):
    keys, programs = ["model.width=48", "optimiser.learning_rate=0.003"], tmp_path / "programs"
    dumping = {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={programs}",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    first = [*keys, "parallel.shards=4", "training.epochs=2"]
    done = launch(1, *TRAIN, conf, *first, devices=4, **dumping)
    assert done.returncode == 0, done.stderr
    assert re.search(r"1 rank x 4 cpu, 4 shards with 3\d% of the weights each", done.stderr)
    texts = [path.read_text() for path in programs.glob("*after_optimizations.txt")]
    assert sum("12,192]" in text for text in texts) >= 3  # drawing, updating and scoring
    assert not any(re.search(r"\b(48,192|192,48|9216)\]", text) for text in texts)

    resumed = frnn.fit(conf, [*keys, "parallel.shards=2"], quiet=True).path
    alone = fit_on_one_device(monkeypatch, conf, [*keys, f"out={tmp_path}/one"])
    assert_same_run(resumed, alone)


@pytest.mark.slow
@pytest.mark.long
def test_a_cross_fitted_run_from_disk_resumes_within_an_epoch_without_its_shards(
    conf, tmp_path, monkeypatch
):
    keys = {"training.sampler": "random", "model.ensemble": 2, "data.split.cross_fit": True}
    keys |= {"training.hard_shots": 2, "training.memory_gb": 4e-5, "optimiser": SGD}
    serve = Loader.batch

    def signalling(loader, update):
        if update == loader._sampler.updates + 2:
            signal.raise_signal(signal.SIGUSR1)
        return serve(loader, update)

    with monkeypatch.context() as patch:
        patch.setattr(Loader, "batch", signalling)
        with pytest.raises(Stopped):
            frnn.fit(conf, keys | {"parallel.shards": 2}, quiet=True)
    assert latest_checkpoint(tmp_path / "run/checkpoints").step == 3
    resumed = fit_on_one_device(monkeypatch, conf, keys)
    whole = frnn.fit(conf, keys | {"parallel.shards": 2, "out": tmp_path / "whole"}, quiet=True)
    assert_same_run(resumed, whole.path)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("sync", ["average", "gradient", "async"])
def test_ranks_of_two_sharded_workers_equal_one_rank_on_the_joint_batch(conf, tmp_path, sync):
    plain = ["model.dropout=0", f"optimiser={SGD}", "optimiser.clip=null"]
    many = launch(2, *TRAIN, conf, *plain, f"parallel={{sync: {sync}, shards: 2}}", devices=4)
    assert many.returncode == 0, many.stderr
    if sync == "async":  # which does not repeat exactly
        assert frnn.load_run(tmp_path / "run").metrics["test"]["auc"] > 0.9
        return
    one = frnn.fit(conf, [*plain, "training.batch=4", f"out={tmp_path}/one"], quiet=True)
    assert_same_run(tmp_path / "run", one.path)


@pytest.mark.slow
@pytest.mark.long
def test_a_users_network_is_checked_with_its_weights_split():
    check_network(configured(type=OWN)[0].model, (1,), *two_devices(2))
    leaky = configured(type=OWN, options={"forgets": False})[0].model
    with pytest.raises(frnn.InputError, match="lets one shot affect the next"):
        check_network(leaky, (1,), *two_devices(2))


def test_weights_too_large_for_one_device_are_split_for_prediction(run, shots_csv, monkeypatch):
    used, score = [], NetworkScorer.run

    def spy(scorer, weights):
        used.append(weights["network.layers.0.hidden"].addressable_data(0).shape[-2:])
        return score(scorer, weights)

    monkeypatch.setattr(NetworkScorer, "run", spy)
    whole = run.predict(shots_csv)
    monkeypatch.setattr(shards, "device_bytes", lambda worker: 1000)
    np.testing.assert_allclose(run.predict(shots_csv).score, whole.score, atol=1e-5)
    assert used == [(8, 32), (4, 32)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["parallel.shards=3"], "a rank has 2 CPU devices; set it to 1 or 2"),
        (["parallel.shards=0"], "parallel.shards"),
        (["parallel.shards=2", "training.loop=fused"], "set training.loop=auto"),
        (["parallel.shards=2", "model.width=7"], "the next width that it divides is 8"),
    ],
)
def test_what_cannot_be_split_is_refused_before_the_run_begins(command, conf, keys, cause):
    status, _, errors = command("train", conf, *keys)
    assert status == 2
    assert cause in errors
    assert not (conf.parent / "run/run.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["slurm", "site.gpus_per_node=4", "parallel.shards=2"], "site.ranks_per_node=1"),
        (["sweep", "space.seed=[1,2]", "set.parallel.shards=2"], "each trial one device"),
    ],
)
def test_jobs_that_would_get_too_few_devices_are_refused(command, conf, arguments, cause):
    name, *keys = arguments
    if name == "sweep":
        (conf.parent / "sweep.yaml").write_text(f"base: {conf}\nout: {conf.parent}/sweep")
        conf = conf.parent / "sweep.yaml"
    status, _, errors = command(name, conf, *keys)
    assert status == 2
    assert cause in errors


@dataclasses.dataclass(frozen=True)
class Card:
    """In the place of a GPU with 16 GB."""

    platform, device_kind, compute_capability = "gpu", "card", "9.0"

    def memory_stats(self):
        return {"bytes_limit": 16e9}


def test_shards_take_the_scan_on_a_card_that_has_the_fused_kernel():
    [worker] = as_workers([Card()] * 2, 2)
    backend = backend_for(configured()[0].model, "auto", jnp.float16, worker)
    assert (backend.kind, backend.reason) == ("scan", "the layers are split over devices")


def test_a_network_too_large_for_a_card_is_told_how_many_shards_would_hold_it(monkeypatch):
    monkeypatch.setattr(memory, "physical_memory", lambda: 1e12)
    monkeypatch.setattr(memory, "memory_limits", list)
    config, model = configured(layers=2, width=16384)  # 12.9 GB of weights, and 39 GB in all

    def require(cards, count):
        memory.require_memory(config, model, 8, as_workers([Card()] * cards, count), neighbours=1)

    with pytest.raises(frnn.InputError, match=r"weights 12\.9.*give each rank 4 or more devices"):
        require(cards=2, count=1)
    with pytest.raises(frnn.InputError, match=r"weights 6\.4.*each card.*shards=4 or more"):
        require(cards=8, count=2)
    require(cards=8, count=4)
    with pytest.raises(frnn.InputError, match=r"activations 17\.2.* GB; lower model"):
        memory.require_memory(config, model, 256, [Card()] * 8, neighbours=1)
