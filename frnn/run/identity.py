"""Whether two jobs are the same run: the same data, and the same keys that shape results."""

import hashlib
from collections.abc import Iterator
from typing import Any

from frnn.config.schema import Config
from frnn.preprocess.splits import Splits

# Paths and reading options act through the data, which is compared by content.
_FREE = {
    "out",
    "data.source",
    "data.recipe",
    "data.others",
    "data.split.file",
    "data.columns",
    "data.decimal",
    "data.labels",
    "data.unreadable",
    "data.workers",
    "training.checkpoint_seconds",
    "training.device",
    "training.epochs",
    "training.loop",
    "training.memory_gb",
    "training.start_from",
}


def digest(splits: Splits) -> str:
    """Of the shots with their labels and splits."""
    content = hashlib.sha256()
    for name, entries in splits.items():
        for entry in entries:
            disruption = entry.label and entry.label.disruption
            content.update(repr((name, *entry.id, disruption, entry.digest)).encode())
    return content.hexdigest()


def changes(before: Config, now: Config) -> list[str]:
    """The differences that make another run, in words."""
    found = list(_differences(before.model_dump(mode="json"), now.model_dump(mode="json"), ""))
    if now.training.epochs < before.training.epochs:
        found.append(f"training.epochs was {before.training.epochs} and may only rise")
    return found


def _differences(before: Any, now: Any, key: str) -> Iterator[str]:
    if key in _FREE:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        if list(before) != list(now):  # signals, whose order matters
            yield f"{key} were {', '.join(before)}, and are now {', '.join(now)}"
            return
        for name in before:
            yield from _differences(before[name], now[name], f"{key}.{name}".lstrip("."))
    elif before != now:
        before, now = ("empty" if value == "" else value for value in (before, now))
        yield f"{key} was {before}, and is now {now}"
