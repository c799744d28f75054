"""Finding the class that `model.type` names."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any


def built_in_names(package: str) -> tuple[str, ...]:
    """The file names in `networks` or `baselines`. Listing them imports none, and so no JAX."""
    files = pkgutil.iter_modules([str(Path(__file__).with_name(package))])
    return tuple(file.name for file in files if not file.name.startswith("_"))


def built_in_class(package: str, name: str) -> Any:
    """The file `my_model.py` defines the class `MyModel`."""
    return getattr(import_module(f"{__package__}.{package}.{name}"), name.title().replace("_", ""))
