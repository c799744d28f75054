"""The random sampler on real ranks."""

import textwrap

import numpy as np
import pytest

import frnn
from frnn.train.state import latest_checkpoint
from tests import synthetic
from tests.ranks import TRAIN, assert_same_bits, launch

AT_RANDOM = ["training.sampler=random", "training.updates=20", "training.oversample=0.3"]

STOPPING = """
    import itertools, os, signal, sys
    import frnn
    from frnn.train.loader import Loader

    count, serve = itertools.count(1), Loader.batch
    def signalling(*arguments):
        if next(count) == 25:
            os.kill(os.getpid(), signal.SIGUSR1)
        return serve(*arguments)
    Loader.batch = signalling
    frnn.fit(sys.argv[1], sys.argv[2:], quiet=True)
"""


@pytest.mark.slow
def test_on_more_workers_than_shots_averaged_sgd_equals_shared_gradients(conf, tmp_path):
    names = ["train", "train", "train", "validation", "validation"]
    rows = "".join(f"{synthetic.FIRST_SHOT + k},{name}\n" for k, name in enumerate(names))
    (tmp_path / "splits.csv").write_text(f"shot,split\n{rows}")
    keys = [f"data.split.file={tmp_path}/splits.csv", "model.dropout=0", *AT_RANDOM]
    keys += ["optimiser={type: sgd, learning_rate: 0.1, clip: null, scaling: none}"]
    for sync in "average", "gradient":
        own = f"parallel.sync={sync}", f"out={tmp_path / sync}"
        done = launch(2, *TRAIN, conf, *keys, *own, devices=2)
        assert done.returncode == 0, done.stderr
    ours, theirs = (
        latest_checkpoint(tmp_path / n / "checkpoints") for n in ("average", "gradient")
    )
    for name, weight in theirs.weights.items():
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-4)
    assert theirs.history[-1]["train_loss"] < 0.7 * theirs.history[0]["train_loss"]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("sync", ["average", "gradient", "async"])
def test_ranks_that_read_from_disk_stop_within_an_epoch_and_lose_nothing(conf, tmp_path, sync):
    keys = [conf, *AT_RANDOM, f"parallel.sync={sync}", "training.memory_gb=2e-5"]
    assert launch(2, "-c", textwrap.dedent(STOPPING), *keys).returncode == 75
    assert latest_checkpoint(tmp_path / "run/checkpoints").step
    done = launch(2, *TRAIN, *keys)
    assert done.returncode == 0, done.stderr
    assert "resuming at update" in done.stderr
    assert frnn.load_run(tmp_path / "run").metrics["test"]["auc"] > 0.9
    if sync != "async":
        assert launch(2, *TRAIN, *keys, f"out={tmp_path}/whole").returncode == 0
        assert_same_bits(tmp_path / "run", tmp_path / "whole")
