"""The files of a control job, and the record that says which job a folder holds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from frnn.control.controllers import TUNED, Policy
from frnn.control.settings import ControlConfig
from frnn.primitives.errors import InputError
from frnn.primitives.files import claimed, read_versioned, write_text
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays
from frnn.primitives.settings import Settings

VERSION = 1
POLICY = Format("frnn policy", version=1)
CHECKPOINT = Format("frnn policy checkpoint", version=1)


class ControlRecord(Settings):
    """control.json: what a later job must agree with to resume."""

    version: int = VERSION
    config: ControlConfig
    predictor: str | None
    """A digest of the one that the configuration names."""


class ControlFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "control.json"
        self.config = path / "config.yaml"
        self.predictor_run = path / "predictor"
        self.predictor = path / "predictor.h5"
        """A copy, so that the folder needs nothing outside itself."""
        self.checkpoint = path / "checkpoint.h5"
        self.policy = path / "policy.h5"
        self.history = path / "history.csv"
        self.references = path / "references.json"
        self.shots = path / "shots.csv"
        self.report = path / "report.html"
        self.metrics = path / "metrics.json"
        """Written last: a job is finished if and only if this exists."""

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other jobs."""
        if not self.record.exists() and (foreign := self._first_file()):
            raise InputError(
                f"{self.path}: is not a control folder but holds a {foreign.name}, which would be "
                "overwritten; choose another out"
            )
        with claimed(self.path):
            yield

    @property
    def has_progress(self) -> bool:
        """Until it has, any configuration may take over."""
        return self._first_file(but=(self.record, self.config)) is not None

    def write_record(self, record: ControlRecord) -> None:
        write_text(self.record, record.model_dump_json())
        write_text(self.config, as_yaml(record.config))

    def read_record(self) -> ControlRecord:
        return read_versioned(self.record, VERSION, ControlRecord.model_validate)

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        _write_json(self.metrics, metrics)

    def read_metrics(self) -> dict[str, Any]:
        if not self.metrics.exists():
            raise InputError(f"{self.path}: has not finished; run frnn control again to resume")
        return read_versioned(self.metrics, VERSION, dict)

    def write_policy(self, policy: Policy) -> None:
        with POLICY.create(self.policy, in_memory=True) as file:
            write_arrays(file.create_group("layers"), policy.layers)
            file["sees_predictor"] = bool(policy.sees_predictor)

    def read_policy(self) -> Policy:
        with POLICY.read(self.policy) as file:
            layers: Any = read_arrays(file["layers"])
            return Policy(layers, bool(file["sees_predictor"][()]))

    def write_references(self, tuned: Mapping[str, Any]) -> None:
        values = {
            name: jax.tree.map(np.ndarray.tolist, own._asdict()) for name, own in tuned.items()
        }
        _write_json(self.references, values)

    def read_references(self) -> dict[str, Any]:
        def parse(values: Any) -> dict[str, Any]:
            return {
                name: kind(*(np.array(values[name][key], np.float32) for key in kind._fields))
                for name, kind in TUNED.items()
            }

        return read_versioned(self.references, VERSION, parse)

    def _first_file(self, but: tuple[Path, ...] = ()) -> Path | None:
        files = (file for file in vars(self).values() if file not in (self.path, *but))
        return next(filter(Path.exists, files), None)


def as_yaml(config: ControlConfig) -> str:
    """Every key, but of a shift only the factors that it changes."""
    values = config.model_dump(mode="json")
    values["test"]["shifts"] = {name: shift.changes for name, shift in config.test.shifts.items()}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"version": VERSION, **values}, indent=2, allow_nan=False) + "\n")
