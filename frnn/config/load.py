"""A configuration from a file or a mapping, with overrides."""

import shlex
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.config.schema import Config
from frnn.preprocess.overlay import as_adjustments
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides, as_changes, load_settings
from frnn.primitives.yaml_file import read_yaml

_FRNN_ONLY = {"fs_path", "paths", "callbacks", "num_gpus"}
"""Top-level keys of Princeton FRNN's conf.yaml. One alone may be a slip in a file of ours."""


def load_config(
    config: str | PathLike[str] | Mapping[str, Any] | None, overrides: Overrides = ()
) -> Config:
    """A run's own config.yaml means that run, even if its folder has moved since."""
    changes = as_adjustments(as_changes(overrides))
    if config is None or isinstance(config, Mapping):
        return load_settings(Config, config, changes)
    path = Path(config)
    if path.name == "config.yaml" and path.with_name("run.json").exists():
        changes = {"out": path.parent} | changes
    try:
        return load_settings(Config, path, changes)
    except InputError:
        if path.is_file() and len(_FRNN_ONLY & read_yaml(path).values.keys()) > 1:
            raise InputError(
                f"{path}: is a configuration of Princeton FRNN; convert it first: "
                f"frnn convert {shlex.quote(str(path))} --out converted.yaml"
            ) from None
        raise
