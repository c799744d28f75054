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
from frnn.models.kernels import RnnBackend
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.layers import expand
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import log_to_stderr
from frnn.primitives.settings import Overrides
from frnn.train.loop import pack_lanes
from frnn.train.setup import JobSpec, set_up_job

log = logging.getLogger(__name__)

_USUAL_SHOTS, _SAMPLING = 4000, 0.02


def load_workload(path: Path | None, overrides: Overrides) -> Config:
    config = load_config(path or Path(__file__).with_name("workload.yaml"), overrides)
    if config.model.is_baseline:
        raise InputError(f"model.type: {config.model.type} is fitted on one rank; choose a network")
    return config


def plan_workload(config: Config, shots: int | None, scratch: Path) -> JobSpec:
    """On simulated shots, unless the configuration has a source. Its `out` is left alone."""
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


def batch_for(plan: JobSpec, workers: int) -> int:
    """Lanes a worker: as training would choose for so many, and then kept for any fewer."""
    with log_to_stderr(quiet=True):
        return pack_lanes(plan, workers).batch


def count_weights(design: PredictorSpec) -> int:
    with helpers(1, JAX_PLATFORMS="cpu") as pool:
        return pool.submit(_count_weights, design).result()


@contextmanager
def helpers(many: int, **environment: str) -> Iterator[ProcessPoolExecutor]:
    """Fresh processes. If this one started JAX, it would hold the GPUs that the ranks need."""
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


def _count_weights(design: PredictorSpec) -> int:
    return sum(weight.size for weight in design.blueprint(RnnBackend()).initial_weights(0).values())
