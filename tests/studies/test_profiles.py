"""A precursor that only the profiles show: the encoder must find it, and `explain` must say so."""

from dataclasses import replace

import numpy as np
import pytest

import frnn
from frnn import plant
from frnn.plant.sensors import NOISE
from frnn.preprocess.pipeline import save_simulation
from frnn.primitives.shot import Label

DT, GROWTH, STEPS = 0.02, 0.2, 40
CONFIG = {
    "model": {
        "layers": 1,
        "width": 8,
        "dropout": 0,
        "encoder": {"blocks": 2, "filters": 16, "width": 8},
    },
    "optimiser": {"learning_rate": 0.005},
    "training": {"epochs": 30, "patience": None, "monitor": "loss", "batch": 4, "length": 20},
    "alarm": {"max_warning": GROWTH},
}


def planted(shot, rng, disrupts):
    """A stretch of a clean shot, drawn alike for both classes, so that its scalars tell nothing."""
    time = shot.series["ip"].time
    end = int(rng.uniform(0.55, 0.75) * len(time))
    rows = slice(max(end - STEPS, 0), end)
    series = {
        name: replace(one, time=one.time[rows], values=one.values[rows].copy())
        for name, one in shot.series.items()
    }
    if disrupts:  # an island: the temperature flattens over a quarter of the radius
        profile = series["etemp_profile"]
        grown = np.clip(1 - (time[end - 1] - profile.time) / GROWTH, 0, 1)[:, None]
        island = profile.values[:, 6:10]
        island += grown * (island.mean(axis=1, keepdims=True) - island)
        lost_noise = NOISE["etemp_profile"] * np.sqrt(1 - (1 - grown) ** 2)
        island *= 1 + lost_noise * rng.normal(size=island.shape)
    return replace(shot, series=series, label=Label(float(time[end - 1]) if disrupts else None))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("profiles"), np.random.default_rng(0)
    simulated = plant.simulate(384, dt=DT, profile_points=16)
    clean = (shot for shot in simulated if not shot.label.disruptive)
    shots = (planted(shot, rng, disrupts=index % 2) for index, shot in enumerate(clean))
    save_simulation(shots, DT, "planted islands", folder / "shots.h5")
    common = {"data.source": folder / "shots.h5"}
    return [
        frnn.fit(CONFIG, common | {"data.profiles": used, "out": folder / name}, quiet=True)
        for name, used in (("scalars", False), ("profiles", True))
    ]


@pytest.mark.slow
@pytest.mark.long
def test_the_encoder_catches_what_scalars_cannot_and_explain_names_the_signal(runs):
    scalars, profiles = frnn.compare(*runs).itertuples()
    assert scalars.simulated
    assert scalars.auc_low < 0.5 < scalars.auc_high
    assert profiles.auc > 0.9
    assert runs[1].metrics["test"]["strict_tpr"] > 0.7 > 0.2 > runs[0].metrics["test"]["strict_tpr"]
    assert profiles.auc_difference_low > 0.2

    overall = runs[1].explain()
    assert overall.signal[0] == "etemp_profile"
    assert overall.auc_loss_low[0] > max(0.2, overall.auc_loss_high[1:].max())

    caught = runs[1].outcomes().query("outcome == 'caught'").iloc[0]
    first = runs[1].explain(shot=caught.shot).iloc[0]
    assert first.signal == "etemp_profile"
    assert first.time == caught.alarm_time
