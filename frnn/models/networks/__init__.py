"""One file a network."""

import importlib

from frnn.models.network import Network
from frnn.models.networks.gru import Gru
from frnn.models.networks.lru import Lru
from frnn.models.networks.lstm import Lstm
from frnn.models.networks.tcn import Tcn
from frnn.primitives.errors import InputError

_OURS: dict[str, type[Network]] = {"lstm": Lstm, "gru": Gru, "tcn": Tcn, "lru": Lru}


def network_class(name: str) -> type[Network]:
    """One of ours, or a user's as `module:Class`."""
    if name in _OURS:
        return _OURS[name]
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError as error:
        raise InputError(f"model.type {name}: {error}; is its folder on PYTHONPATH?") from error
    if not (isinstance(found, type) and issubclass(found, Network)):
        raise InputError(f"model.type {name}: is not a subclass of frnn.Network")
    return found
