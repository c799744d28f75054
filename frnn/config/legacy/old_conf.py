"""FRNN's conf.yaml as dotted keys, which remembers those that nothing has taken."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from frnn.primitives.errors import InputError
from frnn.primitives.yaml_file import read_yaml

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class OldConf:
    def __init__(self, path: Path, changes: Mapping[str, Any]) -> None:
        document = read_yaml(path)
        self._path, self._places = path, document.places
        self.left: dict[str, Any] = dict(_flatten(document.values, "")) | dict(changes)
        self.changed: dict[str, str] = {}
        """Keys that were carried over with another meaning, and what that is."""
        self.dropped: dict[str, str] = {}
        """Keys that were not, and why."""

    def take(self, key: str, default: Any = None) -> Any:
        value = self.left.pop(key, None)
        return default if value is None else value

    def text(self, key: str, default: str = "") -> str:
        value = self.take(key, default)
        if not isinstance(value, str) or "\0" in value:
            raise self.error(key, "should be one piece of text")
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        word = self.text(key, str(default)).casefold()
        if word not in (*_YES, *_NO):
            raise self.error(key, f"should be True or False, not {word!r:.60}")
        return word in _YES

    def names(self, key: str, *default: str) -> list[str]:
        value = self.take(key, list(default))
        return [str(name) for name in (value if isinstance(value, list) else [value])]

    def number(self, key: str, default: float) -> float:
        value = self.take(key, default)
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not 0 <= number < 1e9:
            raise self.error(key, f"should be a number from 0 up, not {value!r:.60}")
        return number

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self._places.get(tuple(key.split('.')), self._path)}: {key}: {cause}")


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
