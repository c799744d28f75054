"""A control job from configuration to report. Each stage is kept once done, so a job resumes."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from frnn.config import load_config
from frnn.control.controllers import TUNED, NoAction, tune
from frnn.control.environment import DEFAULT_PERIOD, Environment, Seeds
from frnn.control.folder import ControlFolder, ControlRecord
from frnn.control.metrics import CAUTION, TITLES, summarise
from frnn.control.ppo import Trainer, train_policy
from frnn.control.report import write_report
from frnn.control.rollouts import Controller, Controllers, Outcomes, roll_out
from frnn.control.settings import ControlConfig
from frnn.control.system import OnlinePredictor, predictor_of
from frnn.hardware.world import World
from frnn.plant import CAUSES, simulate
from frnn.predictor.folder import RunFolder
from frnn.preprocess.pipeline import from_simulation
from frnn.primitives.files import atomic
from frnn.primitives.formatting import counted
from frnn.primitives.job_folder import differences
from frnn.primitives.settings import with_absolute_paths
from frnn.primitives.tables import write_table
from frnn.train.job import run_job

log = logging.getLogger(__name__)

_OWN_PREDICTOR = {
    "model": {"type": "lstm", "layers": 1, "width": 32},
    "target": {"warning": 0.25},
    "optimiser": {"learning_rate": 0.01, "decay": 0.95},
    "training": {"epochs": 30, "batch": 32, "length": 64, "device": "cpu"},
}


def run_control(config: ControlConfig) -> dict[str, Any]:
    """Start, resume or recognise as finished the job in `config.out`, and give its metrics."""
    config, folder = with_absolute_paths(config), ControlFolder(config.out)
    named = _named_predictor(config, folder)
    record = ControlRecord(
        config=config, predictor=named and hashlib.sha256(named.read_bytes()).hexdigest()
    )
    with folder.claim():
        if folder.has_progress:
            folder.refuse_if_different(_changes(folder.read_record(), record))
        if folder.metrics.exists():
            log.info("%s has already finished", folder.path)
            return folder.read_metrics()
        folder.write_record(record)
        if not folder.predictor.exists():
            content = (named or _train_predictor(config, folder.predictor_run)).read_bytes()
            with atomic(folder.predictor) as scratch:
                scratch.write_bytes(content)
        environment = Environment.of(config, folder.predictor)
        if not folder.policy.exists():
            log.info("training the policy on %s at a time", counted(config.policy.plants, "plant"))
            train_policy(Trainer(environment, config.policy, config.seed), folder)
        ready: dict[str, Controller] = {"policy": folder.read_policy(), "none": NoAction()}
        if not folder.references.exists():
            guesses = {name: kind.guess()[0] for name, kind in TUNED.items()}
            controllers = Controllers(ready | guesses)
            folder.write_references(
                {name: _tuned(name, environment, controllers, config) for name in TUNED}
            )
        _evaluate(environment, Controllers(ready | folder.read_references()), config, folder)
        return folder.read_metrics()


def _named_predictor(config: ControlConfig, folder: ControlFolder) -> Path | None:
    """The named run's predictor.h5, checked against the plant, or the copy if the run is gone."""
    if config.predictor is None:
        return None
    has_copy = folder.record.exists() and folder.predictor.exists()
    gone = has_copy and not config.predictor.exists()
    if gone and folder.read_record().config.predictor == config.predictor:
        return folder.predictor
    path = predictor_of(config.predictor)
    machines = OnlinePredictor(path, config.machine).predictor.design.normaliser.machines
    if f"simulated-{config.machine}" not in machines:
        log.warning("%s was not trained on the %s machine", config.predictor, config.machine)
    return path


def _changes(before: ControlRecord, now: ControlRecord) -> list[str]:
    """Paths may differ, since a predictor is compared by its content."""
    found = ["it has another predictor"] if before.predictor != now.predictor else []
    return found + differences(before.config, now.config, {"out", "predictor"})


def _train_predictor(config: ControlConfig, run: Path) -> Path:
    """Train an ordinary run on uncontrolled shots, and give the path of its predictor."""
    store, shots = run / "simulated.h5", config.predictor_shots
    if not store.exists():
        log.info("no predictor is named; simulating %s to train one", counted(shots, "shot"))
        raw = simulate(shots, config.machine, config.seed, dt=DEFAULT_PERIOD, profile_points=0)
        source = f"the {config.machine} simulated machine, seed {config.seed}"
        from_simulation(raw, DEFAULT_PERIOD, source).save(store)
    own = {"data.source": store, "out": run, "seed": config.seed}
    run_job(load_config(_OWN_PREDICTOR, own), World())
    return RunFolder(run).predictor


def _tuned(
    name: str, environment: Environment, controllers: Controllers, config: ControlConfig
) -> Controller:
    log.info("tuning the %s", TITLES[name])
    return tune(environment, controllers, name, config.tuning, config.seed)


def _evaluate(
    environment: Environment, members: Controllers, config: ControlConfig, folder: ControlFolder
) -> None:
    """Write the results. This is the only use of the test shots, once every controller is fixed."""
    test = config.test
    keys = Seeds.TEST.keys(config.seed, np.arange(test.shots))
    controllers = {name: members.choose(name) for name in TITLES}
    without_predictor = members.with_member(
        "policy", folder.read_policy()._replace(sees_predictor=False)
    )
    log.info("evaluating on %s", counted(test.shots, "test shot"))
    outcomes = {name: roll_out(environment, each, keys) for name, each in controllers.items()}
    outcomes["policy_blinded"] = roll_out(environment, without_predictor, keys)
    shifted = {}
    for title, shift in test.shifts.items():
        log.info("evaluating on shifted physics: %s", title)
        own = {name: roll_out(environment, each, keys, shift) for name, each in controllers.items()}
        shifted[title] = {"factors": shift.changes} | summarise(own)
    about = {"machine": config.machine, "shots": test.shots, "period": environment.system.period}
    metrics = {
        "simulated": True,
        "caution": CAUTION,
        **about,
        **summarise(outcomes),
        "shifted": shifted,
    }
    write_table(folder.shots, _table(outcomes))
    write_report(folder, config, metrics, environment, controllers, outcomes)
    folder.write_metrics(metrics)


def _table(outcomes: dict[str, Outcomes]) -> pd.DataFrame:
    tables = []
    for name, own in outcomes.items():
        columns = own._asdict() | {"cause": np.array(CAUSES)[own.cause]}
        del columns["trim"]
        tables.append(pd.DataFrame({"controller": name, "shot": range(len(own.cause))} | columns))
    return pd.concat(tables)
