"""A user's network gets its options as written, and is scored by its present definition."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import frnn
from frnn.config import load_config
from frnn.models.model import NetworkModel
from frnn.models.objective import Objective
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.preprocess.batches import ShotInputs
from frnn.preprocess.normalise import NormaliserSettings, fit_normaliser
from frnn.primitives.shot import Label, Shot, ShotId, Signal
from tests import synthetic

NAME = f"{__name__}:Net"
OPTIONS = {"a": 2.0, "b": True, "c": 3, "d": 0.001, "e": "y", "f": "007"}


def define(gain=1, size=1):
    """Like running a notebook's cell again."""

    class Net(frnn.Network):
        def __init__(self, spec, rngs):
            self.scale, self.width = nnx.Param(jnp.ones(size)), spec.width
            self.gain = gain * len(repr(spec.options.get("a", 1)))

        def init_state(self, batch):
            return ()

        def __call__(self, state, x, reset, key=None):
            return state, jnp.full((*reset.shape, self.width), self.gain * self.scale[0])

    sys.modules[__name__].Net = Net


def score(**options):
    settings = ModelSettings(type=NAME, width=1, options=options)
    model = NetworkModel(settings, (1, 1), Objective(TargetSettings(type="hinge", warning=0.1)))
    weights = {"network.scale": np.ones((1, 1), "f4"), "offset": np.zeros((1, 1), "f4")}
    weights["readout"] = np.ones((1, 1, 1), "f4")
    shot = Shot(
        ShotId("test", 1), Label(), np.zeros(1), np.ones((1, 1), "f4"), np.zeros((1, 1), bool)
    )
    normaliser = fit_normaliser(NormaliserSettings(), [Signal("ip")], [shot])
    inputs = ShotInputs([1], lambda _: shot, normaliser)
    return model.score(weights, inputs, jax.devices()[:1])[0].item()


def test_no_compiled_program_outlives_a_change_of_class_or_of_an_options_type():
    define()
    assert [score(a=1), score(a=1.0), score(a=True)] == [1, 3, 4]
    define(gain=2)
    assert score(a=1) == 2
    define(size=2)
    with pytest.raises(frnn.InputError, match=r"network\.scale"):
        score(a=1)


def test_options_keep_their_types_by_every_route(tmp_path):
    path = tmp_path / "conf.yaml"
    path.write_text("model: {options: {a: 2.0, b: true, c: 3, d: 1e-3, e: y, f: '007'}}")
    typed = [f"model.options.{text}" for text in ("a=2.0", "b=true", "c=3", "d=1e-3", "e=y")]
    configs = [
        load_config(path, [f"model.type={NAME}"]),
        load_config({"model": {"type": NAME, "options": OPTIONS | {"c": np.int64(3)}}}),
        load_config({"model": {"type": NAME, "options": OPTIONS}}, typed),
    ]
    path.write_text(configs[0].as_yaml())
    configs += [load_config(path), configs[0].model_validate_json(configs[0].model_dump_json())]
    assert {repr(config.model.options) for config in configs} == {repr(OPTIONS)}


@pytest.mark.slow
def test_a_run_whose_options_were_stored_as_integers_resumes(shots_csv, tmp_path):
    define()
    keys = {"data.source": shots_csv, "out": tmp_path, "model.type": NAME, "training.epochs": 1}
    frnn.fit(synthetic.TINY, keys | {"model.options": {"a": 2, "b": 1}}, quiet=True)
    keys |= {"model.options": {"a": 2.0, "b": True}, "training.epochs": 2}
    assert frnn.fit(synthetic.TINY, keys, quiet=True).metrics["epochs"] == 2
    stored = json.loads((tmp_path / "run.json").read_text())
    assert repr(stored["design"]["model"]["options"]) == "{'a': 2, 'b': 1}"
