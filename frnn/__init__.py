"""Predict tokamak disruptions. What is named here is the public API; all else is private."""

from typing import TYPE_CHECKING, Any

from frnn.api import audit_source, fit, inspect, load_run, make_store, simulate
from frnn.primitives.errors import InputError

if TYPE_CHECKING:
    from frnn.run.run import Run

__all__ = [
    "InputError",
    "Run",
    "audit_source",
    "fit",
    "inspect",
    "load_run",
    "make_store",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name == "Run":  # on demand, since it brings JAX
        from frnn.run.run import Run

        return Run
    raise AttributeError(f"module 'frnn' has no attribute '{name}'")
