"""Whole runs with the less usual keys: other networks and targets, and other machines."""

import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import frnn
from frnn.predictor.predictor import Predictor
from tests import synthetic


def fit(source, out, overrides):
    return frnn.fit(synthetic.TINY, {"data.source": source, "out": out, **overrides}, quiet=True)


class Memoryless(frnn.Network):
    def __init__(self, spec, rngs):
        self.linear = nnx.Linear(spec.features, spec.width, dtype=spec.dtype, rngs=rngs)
        self.gain = spec.options["gain"]

    def init_state(self, batch):
        return ()

    def __call__(self, state, x, reset, key=None):
        return state, jnp.tanh(self.gain * self.linear(x))


class Silent(Memoryless):
    def __call__(self, state, x, reset, key=None):
        return state, 0 * self.linear(x)


class Renamed(Memoryless):
    def __init__(self, spec, rngs):
        self.dense = nnx.Linear(spec.features, spec.width, rngs=rngs)


def test_a_network_of_the_users_own_trains_and_predicts_as_it_is_now_defined(
    shots_csv, tmp_path, monkeypatch
):
    keys = {
        "model.type": f"{__name__}:Memoryless",
        "model.options.gain": "0.5",
        "target.type": "ttd",
    }
    run = fit(shots_csv, tmp_path, keys)
    assert run.metrics["test"]["auc"] > 0.8
    scores = frnn.load_run(tmp_path).predict(shots_csv).score
    assert len(scores) == len(run.scores)
    assert scores.nunique() > 1

    monkeypatch.setitem(globals(), "Memoryless", Silent)  # as a notebook's cell would
    assert run.predict(shots_csv).score.nunique() == 1
    monkeypatch.setitem(globals(), "Memoryless", Renamed)
    with pytest.raises(frnn.InputError, match=r"network\.dense\.bias is absent and should be"):
        run.predict(shots_csv)


class Clairvoyant(Memoryless):
    def __call__(self, state, x, reset, key=None):
        return state, self.linear(x[::-1])


def test_a_network_that_sees_the_future_is_refused_before_the_folder_changes(shots_csv, tmp_path):
    keys = {"model.type": f"{__name__}:Clairvoyant", "model.options.gain": 1}
    with pytest.raises(frnn.InputError, match="is not causal"):
        fit(shots_csv, tmp_path, keys)
    assert not (tmp_path / "run.json").exists()


def test_an_ensemble_with_every_aid_learns_hazards_and_causes(tmp_path):
    from frnn.preprocess.pipeline import save_simulation
    from frnn.primitives.shot import Label, RawShot, Series, ShotId

    def shots():
        for number, rows in synthetic.table().groupby("shot"):
            cause, sign = ("up", 1) if number % 4 < 2 else ("down", -1)
            label = Label(rows.time.max(), cause) if number % 2 else Label()
            series = {"mode": sign * rows["mode"], "ip": rows.ip}
            series = {name: Series(rows.time.values, s.values) for name, s in series.items()}
            yield RawShot(ShotId("test", number), label, series)

    save_simulation(shots(), synthetic.DT, "made up", tmp_path / "s.h5")
    aids = {
        "balance": True,
        "hard_shots": 2,
        "noise": 0.1,
        "offset": 0.1,
        "signal_dropout": 0.05,
        "length": 70,
        "batch": 1,
    }
    keys = {
        "model": {"type": "gru", "layers": 1, "width": 8, "ensemble": 2},
        "target": {
            "type": "hazard",
            "warning": 0.1,
            "horizons": [0.05],
            "cause_weight": 1,
            "ranking_weight": 0.3,
        },
        "alarm.persistence": 0.01,
        **{f"training.{key}": value for key, value in aids.items()},
    }
    run = fit(tmp_path / "s.h5", tmp_path / "run", keys)
    assert run.metrics["test"]["auc"] > 0.9
    predicted = run.predict(tmp_path / "s.h5")
    assert list(predicted)[4:] == ["within_50ms", "within_100ms", "cause"]
    assert (predicted.within_50ms <= predicted.within_100ms).all()
    assert (predicted.score <= predicted.within_100ms).all()  # persistence only ever lowers it
    ends = predicted[predicted.shot % 2 == 1].groupby("shot").last()
    assert ends.cause.tolist() == np.where(ends.index % 4 < 2, "up", "down").tolist()


@pytest.fixture(scope="module")
def other_machine(tmp_path_factory):
    """Under other names and in other units."""
    folder, table = tmp_path_factory.mktemp("other"), synthetic.table(30, seed=3)
    table["shot"] += 1000
    table.assign(ip=table.ip / 4e3).rename(columns={"ip": "I [kA]"}).to_csv(
        folder / "t.csv", index=False
    )
    signals = "{ip: {aliases: I, unit: A}, n_e: , mode: }"
    (folder / "recipe.yaml").write_text(f"source: t.csv\nmachine: small\nsignals: {signals}")
    return folder / "recipe.yaml"


def test_with_no_shots_of_the_test_machine_nothing_is_fitted_on_it(
    shots_csv, other_machine, tmp_path
):
    keys = {"data.others": other_machine, "data.split.test_machine": "small"}
    run = fit(shots_csv, tmp_path, keys)
    assert pd.crosstab(run.scores.machine, run.scores.split).astype(bool).to_dict("index") == {
        "small": {"test": True, "train": False, "validation": False},
        "unnamed": {"test": False, "train": True, "validation": True},
    }
    normaliser = Predictor.load(tmp_path / "predictor.h5").spec.normaliser
    assert normaliser.machines == {"unnamed": normaliser.pooled}
    assert run.evaluate(other_machine)["evaluated"]["auc"] == run.metrics["test"]["auc"]
    with pytest.raises(frnn.InputError, match="name each source's machine"):
        fit(shots_csv, tmp_path / "twice", {"data.others": shots_csv})


def test_fine_tuning_starts_from_the_run_and_adds_the_new_machine(run, other_machine, tmp_path):
    parent = shutil.copytree(run.path, tmp_path / "parent")
    keys = {"training.start_from": parent, "training.epochs": 1, "optimiser.learning_rate": 1e-6}
    tuned = fit(other_machine, tmp_path, keys)
    shutil.rmtree(parent)
    assert fit(other_machine, tmp_path, keys).metrics == tuned.metrics
    assert tuned.evaluate(synthetic.table(), ["machine=unnamed"])["seen"] == 48
    before, after = (Predictor.load(path / "predictor.h5") for path in (run.path, tmp_path))
    np.testing.assert_allclose(after.weights["readout"], before.weights["readout"], atol=1e-4)
    machines = after.spec.normaliser.machines
    assert machines["unnamed"] == before.spec.normaliser.machines["unnamed"]
    assert machines["small"].centre[0] == pytest.approx(2e5, rel=0.01)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model.width": 9}, "its model.width is 8, not 9"),
        ({"seed": 1, "data.machine": "named"}, "this run's test shots"),
        ({"seed": 1, "data.split.test": 0}, "this run's validation shots"),
    ],
)
def test_a_start_that_does_not_fit_or_would_leak_is_refused(run, shots_csv, tmp_path, keys, cause):
    with pytest.raises(frnn.InputError, match=cause):
        fit(shots_csv, tmp_path, {"training.start_from": run.path, **keys})


def test_a_guarantee_that_the_shots_cannot_give_is_refused_before_training(shots_csv, tmp_path):
    with pytest.raises(frnn.InputError, match="clean validation shots"):
        fit(shots_csv, tmp_path, {"alarm.tune": "guaranteed"})
    assert not (tmp_path / "checkpoints").exists()
