"""Small made-up shots that a tiny network learns in a few epochs."""

import numpy as np
import pandas as pd

from frnn.preprocess.infer import resolve
from frnn.preprocess.prepare import prepare
from frnn.preprocess.recipe import Recipe
from frnn.primitives.shot import Label, RawShot, Series, ShotId
from frnn.sources.source import MemorySource

DT = 0.01
FIRST_SHOT = 1150805000

TINY = {
    "model": {"layers": 1, "width": 8},
    "optimiser": {"learning_rate": 0.03},
    "training": {"epochs": 3, "batch": 2, "length": 16},
    "alarm": {"max_warning": 0.2, "false_alarms": 0.2},
}

BRIEF = {"model.ensemble": 3, "model.width": 8, "training.epochs": 2, "training.updates": 10}
"""Overrides under which the preset trains in moments."""


def table(shots=60, seed=0):
    """Unequal shots; every other one disrupts, after `mode` has grown for 150 ms."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(shots):
        time = np.arange(rng.integers(30, 70)) * DT
        lead = time[-1] - time if index % 2 else np.full(len(time), np.nan)
        growth = np.nan_to_num(np.clip(1 - lead / 0.15, 0, 1))
        frames.append(
            pd.DataFrame(
                {
                    "shot": FIRST_SHOT + index,
                    "time": time,
                    "time_until_disrupt": lead,
                    "ip": rng.normal(8e5, 1e4, len(time)),
                    "n_e": rng.normal(1e20, 1e19, len(time)),
                    "mode": rng.normal(0, 1, len(time)) + 6 * growth,
                }
            )
        )
    return pd.concat(frames, ignore_index=True)


def relabelled(shots, numbers):
    """The table, with the clean ones of these shots made disruptive and the disruptive clean."""
    left = shots.groupby("shot").time.transform("max") - shots.time
    flipped = left.where(shots.time_until_disrupt.isna())
    lead = flipped.where(shots.shot.isin(numbers), shots.time_until_disrupt)
    return shots.assign(time_until_disrupt=lead)


def hurried(shots):
    """The table on a clock that runs 100 times as fast."""
    return shots.assign(time=shots.time / 100, time_until_disrupt=shots.time_until_disrupt / 100)


def raw_shot(disruption=None, number=1, machine="test", **signals):
    """Each signal as (time, values), or as a Series."""
    series = {
        name: given if isinstance(given, Series) else Series(*map(np.array, given))
        for name, given in signals.items()
    }
    return RawShot(ShotId(machine, number), Label(disruption), series)


def prepared(raw, others=(), **recipe):
    """The shot on the grid, by a recipe that is completed from it and the others."""
    source = MemorySource([raw, *others])
    return prepare(raw, resolve(Recipe(**recipe), source, "the test"))
