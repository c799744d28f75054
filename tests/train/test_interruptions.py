"""Signals, damage and full disks, on one rank. tests/parallel/test_cluster.py has them on many."""

import errno
import resource
import shutil
import signal
import time
from dataclasses import asdict, replace

import numpy as np
import pytest

import frnn
from frnn.primitives.interruption import Stopped, stop_at_once
from frnn.train.state import latest_checkpoint
from tests.ranks import assert_same_bits

AT_RANDOM = {"training.sampler": "random", "training.updates": 20, "training.oversample": 0.3}


@pytest.mark.parametrize(
    ("number", "keys"),
    [
        (signal.SIGUSR1, {"training.hard_shots": 3, "training.noise": 0.1, "optimiser.warmup": 2}),
        pytest.param(
            signal.SIGTERM,
            {"model.type": "tcn", "model.layers": 3, "training.precision": "bf16"},
            marks=pytest.mark.slow,
        ),
        pytest.param(signal.SIGUSR1, {"training.loop": "fused"}, marks=pytest.mark.gpu),
        pytest.param(signal.SIGUSR1, AT_RANDOM | {"model.ensemble": 2}, marks=pytest.mark.slow),
        pytest.param(signal.SIGUSR1, AT_RANDOM | {"training.loop": "fused"}, marks=pytest.mark.gpu),
    ],
)
def test_a_run_stopped_within_epochs_ends_with_the_same_bits(
    conf, tmp_path, signal_at, number, keys
):
    whole = frnn.fit(conf, keys | {"out": tmp_path / "whole"}, quiet=True).path
    patches = latest_checkpoint(whole / "checkpoints").layout[-1]
    signal_at({3, patches + 5}, number)
    before = signal.getsignal(number)
    for place in ("at update 3 of epoch 1", "at update 5 of epoch 2"):
        with pytest.raises(SystemExit, match="75"):
            frnn.fit(conf, keys, quiet=True)
        assert latest_checkpoint(tmp_path / "run/checkpoints").place == place
    assert_same_bits(frnn.fit(conf, keys, quiet=True).path, whole)
    assert signal.getsignal(number) == before


def test_chains_of_random_patches_resume_from_disk_with_the_bits_of_a_run_in_memory(
    conf, tmp_path, signal_at, monkeypatch
):
    monkeypatch.setattr("frnn.train.samplers.random.STATE_BYTES", 1024)
    whole = frnn.fit(conf, AT_RANDOM | {"out": tmp_path / "whole"}, quiet=True).path
    position = latest_checkpoint(whole / "checkpoints").positions[0]
    assert 0 < sum(table.nbytes for name, table in position.items() if "lanes" in name) <= 1024
    keys = AT_RANDOM | {"training.memory_gb": 4e-5}
    signal_at({27}, signal.SIGUSR1)
    with pytest.raises(SystemExit, match="75"):
        frnn.fit(conf, keys, quiet=True)
    assert latest_checkpoint(tmp_path / "run/checkpoints").place == "at update 7 of epoch 2"
    assert_same_bits(frnn.fit(conf, keys, quiet=True).path, whole)


def test_checkpoints_come_by_the_clock_and_change_nothing(run, conf, tmp_path):
    often = frnn.fit(conf, {"training.checkpoint_seconds": 0}, quiet=True).path
    assert_same_bits(often, run.path)
    older, newest = sorted(path.stem for path in (often / "checkpoints").iterdir())
    assert (older.startswith("epoch-000002-step-"), newest) == (True, "epoch-000003")


def test_a_signal_outside_training_stops_at_once_even_if_it_lands_in_a_finaliser():
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    def work():
        Doomed()
        time.sleep(60)

    with pytest.raises(Stopped), stop_at_once():
        work()


def test_a_program_s_own_handler_is_left_to_it():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        with stop_at_once():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard


@pytest.mark.slow
def test_fine_tuning_whose_only_checkpoint_is_damaged_starts_from_its_parent_again(
    run, conf, tmp_path, signal_at
):
    parent = shutil.copytree(run.path, tmp_path / "parent")
    keys = {"training.start_from": parent, "training.epochs": 1}
    whole = frnn.fit(conf, keys | {"out": tmp_path / "whole"}, quiet=True).path
    signal_at({2}, signal.SIGUSR1)
    with pytest.raises(SystemExit):
        frnn.fit(conf, keys, quiet=True)
    next(tmp_path.glob("run/checkpoints/*")).write_bytes(b"")
    parent.rename(tmp_path / "away")
    with pytest.raises(frnn.InputError, match="no checkpoint"):
        frnn.fit(conf, keys, quiet=True)
    (tmp_path / "away").rename(parent)
    assert_same_bits(frnn.fit(conf, keys, quiet=True).path, whole)


def test_a_flipped_bit_anywhere_is_either_harmless_or_noticed(run, tmp_path):
    good = latest_checkpoint(run.path / "checkpoints")
    whole = (run.path / "checkpoints/epoch-000003.h5").read_bytes()
    rng, noticed = np.random.default_rng(0), 0
    for place in rng.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), 60):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        (tmp_path / "epoch-000003.h5").write_bytes(damaged)
        if found := latest_checkpoint(tmp_path):
            np.testing.assert_equal(asdict(found), asdict(good))
        noticed += found is None
    assert noticed > 40


def test_a_checkpoint_that_finds_no_room_leaves_the_earlier_ones(run, tmp_path):
    folder = shutil.copytree(run.path / "checkpoints", tmp_path / "checkpoints")
    good, limits = latest_checkpoint(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"step-0*7\.h5") as raised:
            replace(good, step=7).save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(path.name for path in folder.iterdir()) == ["epoch-000002.h5", "epoch-000003.h5"]
    np.testing.assert_equal(asdict(latest_checkpoint(folder)), asdict(good))
