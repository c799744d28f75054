"""What `preset: auto` chooses once for all the runs of a cross-validation or a sweep.

Those runs are compared or averaged, so they must read the same shots and count the same warnings.
Each run chooses its other keys itself.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from frnn.config import Config
from frnn.preprocess.store import Entry
from frnn.train import preset
from frnn.train.preset import Choices

log = logging.getLogger(__name__)

_NEVER_CHOSEN = (
    "data.split.file",
    "training.checkpoint_seconds",
    "training.device",
    "training.loop",
    "training.memory_gb",
    "training.start_from",
)
"""A later job may set these, or leave them out."""


def before_reading(config: Config, earlier: Choices | None) -> Choices:
    """Choose how shots are read, or repeat the `earlier` choices of a study that has begun."""
    if not config.preset:
        return Choices(config, {})
    if earlier:
        return preset.chosen_before(config, *earlier)
    return preset.choose_reading(Choices(config, {}))


def after_reading(choices: Choices, shots: Sequence[Entry], dt: float) -> Choices:
    """Choose which alarms count, from these labelled shots, and log all that was chosen."""
    if choices.config.preset:
        choices = preset.choose_alarm(choices, shots, dt)
    for keys, reason in choices.config.choices(choices.reasons):
        log.info("preset, for all runs: %s\n        %s", keys, reason)
    return choices


def fixed_keys(config: Config) -> tuple[str, ...] | None:
    """List the dotted keys that the runs' preset must leave alone, or None without a preset.

    A record needs these, since it spells out a key that is left to the preset as its default.
    """
    if not config.preset:
        return None
    sections = dict.fromkeys(("model", "alarm", "target", "optimiser", "training", "report"), True)
    wanted: dict[str, Any] = {"data": {"split", "normaliser"}, **sections}
    keys = _dotted(config.model_dump(include=wanted, exclude_unset=True))
    return tuple(sorted(key for key in keys if key not in _NEVER_CHOSEN))


def fixed_key_changes(before: Collection[str] | None, now: Collection[str] | None) -> list[str]:
    """A phrase for each key that has joined or left the `fixed_keys` of a job under the preset."""
    if before is None or now is None:
        return []
    return [
        *(f"{key} was left to the preset, and is now set" for key in now if key not in before),
        *(f"{key} was set, and is now left to the preset" for key in before if key not in now),
    ]


def _dotted(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{rest}" for rest in _dotted(value))
        else:
            yield name
