"""How fast whole shots are scored, from inputs and weights on the device to scores on the host."""

import importlib.util
from typing import Any

import jax
import numpy as np

from frnn.evaluate import AlarmSettings
from frnn.hardware.devices import replicate
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, backend_for
from frnn.models.scorer import NetworkScorer, patch_length
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.batches import ShotInputs
from frnn.preprocess.infer import resolve
from frnn.preprocess.normalise import NormaliserSettings, fit_normaliser
from frnn.preprocess.recipe import Recipe
from frnn.primitives.shot import Label, RawShot, Series, Shot, ShotId
from frnn.sources.source import MemorySource
from frnn.tools.bench.workload import FEATURES, WARNING, milliseconds
from frnn.train.step import DTYPES, resolve_precision

_DT = 0.001


def bench_scoring(*, shots: int, steps: int, layers: int, width: int) -> dict[str, Any]:
    """Give `ms` in the precision of validation, `fp32_ms` in that of final scores, and `peers`."""
    device, model = jax.local_devices()[0], ModelSettings(layers=layers, width=width)
    values = np.random.default_rng(0).standard_normal((shots, steps, FEATURES), np.float32)
    clock, missing = _DT * np.arange(steps), np.zeros((steps, FEATURES), bool)
    drawn = [
        Shot(ShotId("random", k), Label(), clock, own, missing) for k, own in enumerate(values)
    ]
    spec, precision = _predictor_spec(model, drawn[0]), resolve_precision("auto", device)

    backends = {
        name: backend_for(model, "auto", DTYPES[name], device) for name in {precision, "fp32"}
    }

    def time_product(backend: RnnBackend) -> float:
        network = NetworkModel(model, spec.normaliser.inputs, spec.objective, backend)
        inputs = ShotInputs([steps] * shots, drawn.__getitem__, spec.normaliser)
        scorer = NetworkScorer(network, inputs, [device])
        weights = replicate(network.initial_weights(0), [device])
        if not np.ptp(scorer.run(weights)[0]) > 0:
            raise RuntimeError("the scores that were to be timed are constant, or not numbers")
        return milliseconds(lambda: scorer.run(weights), lambda: None)

    times = {name: time_product(backend) for name, backend in backends.items()}
    peers = {}
    if importlib.util.find_spec("torch"):
        from frnn.tools.bench.pytorch import scorers

        ready = scorers(model, values, patch_length(backends[precision]), device.platform != "cpu")
        peers = {name: milliseconds(score, lambda: None) for name, score in ready.items()}
    return {
        "device": device.device_kind,
        "ms": times[precision],
        "fp32_ms": times["fp32"],
        "peers": peers,
        "shots": shots,
        "steps": steps,
        "layers": layers,
        "width": width,
        "precision": precision,
        "loop": backends[precision].kind,
    }


def _predictor_spec(model: ModelSettings, shot: Shot) -> PredictorSpec:
    series = {f"signal{k}": Series(shot.time, column) for k, column in enumerate(shot.values.T)}
    recipe = resolve(Recipe(dt=_DT), MemorySource([RawShot(shot.id, shot.label, series)]), "shots")
    plain = NormaliserSettings(type="var", mark_missing=False)
    return PredictorSpec(
        recipe=recipe,
        normaliser=fit_normaliser(plain, recipe.layout, [shot]),
        model=model,
        target=TargetSettings(warning=WARNING),
        alarm=AlarmSettings(),
        simulated=True,
    )
