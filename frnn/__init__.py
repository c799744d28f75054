"""Predict tokamak disruptions. What is named here is the public API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from frnn.api import (
    audit_source,
    compare,
    crossval,
    fit,
    inspect,
    load_run,
    make_store,
    run_sweep,
    simulate,
)
from frnn.primitives.errors import InputError

if TYPE_CHECKING:
    from frnn.models.network import Network, NetworkSpec
    from frnn.run import Run

__all__ = [
    "InputError",
    "Network",
    "NetworkSpec",
    "Run",
    "audit_source",
    "compare",
    "crossval",
    "fit",
    "inspect",
    "load_run",
    "make_store",
    "run_sweep",
    "simulate",
]

# Loaded on demand, since they bring JAX.
_HEAVY = {"Network": "models.network", "NetworkSpec": "models.network", "Run": "run"}


def __getattr__(name: str) -> Any:
    if name in _HEAVY:
        return getattr(import_module(f"frnn.{_HEAVY[name]}"), name)
    raise AttributeError(f"module 'frnn' has no attribute '{name}'")
