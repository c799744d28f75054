"""One file a network."""

import importlib
from typing import TypeGuard

from frnn.models.network import Network
from frnn.models.networks.gru import Gru
from frnn.models.networks.lru import Lru
from frnn.models.networks.lstm import Lstm
from frnn.models.networks.tcn import Tcn
from frnn.primitives.errors import InputError, suggest

_OURS: dict[str, type[Network]] = {"lstm": Lstm, "gru": Gru, "tcn": Tcn, "lru": Lru}


def network_class(name: str) -> type[Network]:
    """One of ours, or a user's as `module:Class`."""
    if name in _OURS:
        return _OURS[name]
    module, _, attribute = name.partition(":")
    try:
        loaded = importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"model.type {name}: {error}; is its folder on PYTHONPATH?") from error
    if not hasattr(loaded, attribute):
        hint = suggest(attribute, (key for key, held in vars(loaded).items() if _is_network(held)))
        raise InputError(f"model.type {name}: {module} has no '{attribute}'{hint}")
    if not _is_network(found := getattr(loaded, attribute)):
        raise InputError(f"model.type {name}: is not a subclass of frnn.Network")
    return found


def _is_network(found: object) -> TypeGuard[type[Network]]:
    return isinstance(found, type) and issubclass(found, Network)
