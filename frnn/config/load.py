"""A configuration from a file or a mapping, with overrides."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.config.schema import Config
from frnn.preprocess.overlay import as_adjustments
from frnn.primitives.settings import Overrides, as_changes, load_settings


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
    return load_settings(Config, path, changes)
