"""One file a network."""

import importlib
from typing import TypeGuard

from frnn.models.lookup import built_in_class
from frnn.models.network import Network
from frnn.primitives.errors import InputError, suggest


def network_class(name: str) -> type[Network]:
    """One of ours, or a user's as `module:Class`."""
    if ":" not in name:
        return built_in_class("networks", name)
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
