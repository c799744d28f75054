"""The built-in networks, one to a file."""

from typing import TypeGuard

from frnn.models.lookup import built_in_class, users_module
from frnn.models.network import Network
from frnn.primitives.errors import InputError, suggest


def network_class(name: str) -> type[Network]:
    """A built-in network, or a user's `module:Class` as it is defined now."""
    if ":" not in name:
        return built_in_class("networks", name)
    module, _, attribute = name.partition(":")
    defined = vars(users_module(name))  # unlike getattr, this cannot import anything more
    if attribute not in defined:
        hint = suggest(attribute, (key for key, held in defined.items() if _is_network(held)))
        raise InputError(f"model.type {name}: {module} has no '{attribute}'{hint}")
    if not _is_network(found := defined[attribute]):
        raise InputError(f"model.type {name}: is not a subclass of frnn.Network")
    return found


def _is_network(found: object) -> TypeGuard[type[Network]]:
    return isinstance(found, type) and issubclass(found, Network)
