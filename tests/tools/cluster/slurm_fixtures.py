"""What the tests of Slurm jobs share."""

import time

import yaml

import frnn
from tests import synthetic


def write_configurations(folder, shots_csv):
    """A store, and the training and the sweep that read it."""
    frnn.make_store(shots_csv, folder / "shots.h5")
    training = synthetic.TINY | {"data": {"source": "shots.h5"}, "out": "run"}
    sweep = {"base": "train.yaml", "out": "sweep", "trials": 3, "space": {"seed": [1, 2, 3]}}
    (folder / "train.yaml").write_text(yaml.safe_dump(training))
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"sampler": "grid"}))
    return folder


def until(happened, timeout=240, pause=0.02):
    deadline = time.monotonic() + timeout
    while not happened():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
