import functools

import h5py
import numpy as np
import pytest

from frnn.models.baseline import Example, Task
from frnn.models.lookup import built_in_class
from frnn.models.settings import BaselineSettings
from frnn.primitives.hdf5 import read_arrays, write_arrays
from frnn.primitives.shot import ShotId, Signal

DT = 0.01
SIGNALS = (Signal("ip"), Signal("te", channels=14), Signal("margin"), Signal("dead"))


def _examples(count, seed):
    """Every other shot disrupts, after `margin` has fallen for 150 ms. Flags follow the signals."""
    rng, examples = np.random.default_rng(seed), []
    for index in range(count):
        time = np.arange(rng.integers(30, 70)) * DT
        lead = time[-1] - time if index % 2 else np.full(len(time), np.inf)
        inputs = np.zeros((len(time), 21), np.float32)
        inputs[:, :16] = rng.normal(size=(len(time), 16))
        inputs[:, 15] -= 8 * np.clip(1 - lead / 0.15, 0, 1)
        examples.append(Example(ShotId("mäst", 2**40 + index), time, inputs, lead))
    return examples


@pytest.fixture(scope="session")
def training():
    return _examples(24, seed=0)


@pytest.fixture(scope="session")
def unseen():
    return _examples(20, seed=1)


@pytest.fixture(scope="session")
def baseline_of():
    def make(kind, warning=0.12, signals=SIGNALS, dt=DT, **keys):
        settings = BaselineSettings(**{"trees": 20, "neighbours": 7} | keys)
        task = Task(kind, settings, signals, dt, warning, min_warning=0.03)
        return built_in_class("baselines", kind)(task)

    return make


@pytest.fixture(scope="session")
def fitted(baseline_of, training, tmp_path_factory):
    """Each kind of baseline with its weights, as read back from a file."""

    @functools.cache
    def fit(kind):
        with h5py.File(tmp_path_factory.mktemp(kind) / "weights.h5", "w") as file:
            write_arrays(file, baseline_of(kind).fit(iter(training), seed=0))
            return baseline_of(kind), read_arrays(file)

    return fit
