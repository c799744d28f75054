"""The shots and the network that every part of the benchmark trains."""

import logging
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jax

from frnn.api import simulate
from frnn.config import Config, load_config
from frnn.models.lookup import approve_import
from frnn.models.model import NetworkModel
from frnn.models.settings import BASELINES
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.layers import expand
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides
from frnn.train.setup import JobSpec, set_up_job

log = logging.getLogger(__name__)

_USUAL_SHOTS, _SAMPLING = 4000, 0.02


def load_workload(path: Path | None, overrides: Overrides) -> Config:
    config = load_config(path or Path(__file__).with_name("workload.yaml"), overrides)
    if config.model.type in BASELINES:
        raise InputError(f"model.type: {config.model.type} is fitted on one rank; choose a network")
    approve_import(config.model.type, path)
    return config


def plan_workload(config: Config, shots: int | None, scratch: Path) -> JobSpec:
    """Set up a job in `scratch`, on simulated shots unless the configuration has a source."""
    source = expand(config.data).source
    if source and shots:
        raise InputError("--shots is for simulated shots, and data.source names others")
    if not source:
        shots, store = shots or _USUAL_SHOTS, scratch / "simulated.h5"
        log.info("simulating %s shots", f"{shots:,}")
        with helpers(1, JAX_PLATFORMS="cpu") as pool:
            pool.submit(simulate, shots, store, dt=_SAMPLING, profiles=False).result()
        config = config.but(data=config.data.but(source=store))
    folder = RunFolder(scratch / "plan")
    with folder.claim():
        return set_up_job(config.but(out=folder.path), folder)


def count_weights(spec: PredictorSpec) -> int:
    with helpers(1, JAX_PLATFORMS="cpu") as pool:
        return pool.submit(_count_weights, spec).result()


@contextmanager
def helpers(many: int, **environment: str) -> Iterator[ProcessPoolExecutor]:
    """Start fresh processes. If this one started JAX, it would hold the GPUs that ranks need."""
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(many, context, _adopt, (environment,)) as pool:
        try:
            yield pool
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.terminate()
            raise


def _adopt(environment: dict[str, str]) -> None:
    """JAX has been imported by now, and has read its own variables."""
    for name, value in environment.items():
        if name.startswith("JAX_"):
            jax.config.update(name.lower(), value)
        os.environ[name] = value


def _count_weights(spec: PredictorSpec) -> int:
    approve_import(spec.model.type)  # in this new process too; `load_workload` checked it
    model = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective)
    return sum(weight.size for weight in model.weight_shapes.values())
