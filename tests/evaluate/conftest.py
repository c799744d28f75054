import numpy as np
import pytest

from frnn.primitives.shot import Label, ScoredShot, ShotId


@pytest.fixture(scope="session")
def spiking():
    """Make a 2 s shot at 1 ms that scores zero but for {milliseconds before its end: score}."""

    def make(spikes, disruptive=True, number=1, machine="test", cause=""):
        time = 40 + np.arange(2001) / 1000
        score = np.zeros(len(time), np.float32)
        for ahead, value in spikes.items():
            score[-1 - ahead] = value
        label = Label(time[-1], cause) if disruptive else Label()
        return ScoredShot(ShotId(machine, number), label, time, score)

    return make


@pytest.fixture(scope="session")
def peaking():
    """Make shots of one step each, 100 ms before any disruption, from the scores of each class."""

    def make(disruptive, clean):
        labelled = [(Label(0.1), peak) for peak in disruptive] + [(Label(), peak) for peak in clean]
        return [
            ScoredShot(ShotId("test", number), label, np.zeros(1), np.array([peak], np.float32))
            for number, (label, peak) in enumerate(labelled)
        ]

    return make
