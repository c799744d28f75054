"""A configuration that the preset is filling in, and which of its keys the user has set."""

import logging
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from frnn.config import Config, unused_keys
from frnn.primitives.settings import Settings

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)


class Choices(NamedTuple):
    config: Config
    reasons: Mapping[str, str]
    """Why each dotted key was chosen, in the order in which they were."""

    def choose(self, reason: str, values: Mapping[str, Any]) -> "Choices":
        """Take those of the values that are neither set yet nor useless to the chosen types."""
        config, reasons = self.config, dict(self.reasons)
        for key, value in values.items():
            changed = _with_key(config, key, value)
            if not is_set(config, key) and key not in unused_keys(changed):
                config, reasons[key] = changed, reason
        return Choices(config, reasons)


def chosen_before(config: Config, earlier: Config, reasons: Mapping[str, str]) -> Choices:
    """Repeat the choices of a job that has begun, even if the rules have changed since."""
    for key in reasons:
        if not is_set(config, key):
            config = _with_key(config, key, attrgetter(key)(earlier))
    if "optimiser.anneal" in reasons and config.training.epochs > earlier.training.epochs:
        log.warning("the rate anneals as it began to, so added epochs change little; use a new out")
    kept = (key for key in reasons if attrgetter(key)(config) == attrgetter(key)(earlier))
    return Choices(config, {key: reasons[key] for key in kept})


def is_set(config: Config, key: str) -> bool:
    """Whether a dotted key was given, even with its default value. A null warning is no value."""
    section, _, name = key.rpartition(".")
    given = name in attrgetter(section)(config).model_fields_set
    return given and (key != "target.warning" or config.target.warning is not None)


def _with_key(settings: S, key: str, value: Any) -> S:
    name, _, rest = key.partition(".")
    if rest:
        value = _with_key(getattr(settings, name), rest, value)
    return settings.but(**{name: value})
