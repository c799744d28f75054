"""Typed settings, from a YAML file and `dotted.key=value` overrides."""

import copy
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import ErrorDetails

from frnn.primitives.errors import InputError, suggest
from frnn.primitives.yaml_file import Document, Key, Unquoted, parse_yaml, read_yaml

Overrides = Mapping[str, Any] | Sequence[str]
"""{"training.epochs": 3}, or ["training.epochs=3"] as on the command line."""

_MOST_PROBLEMS = 8


class Settings(BaseModel):
    """A frozen section of keys. It refuses unknown ones, so that no misspelling is ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # some sections hold dicts

    def but(self, **changes: Any) -> Self:
        """Return a copy with other values, which are not validated."""
        return self.model_copy(update=changes)


def expand_home(path: Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def _locate(path: Path, info: ValidationInfo) -> Path:
    beside = (info.context or {}).get(str(path))
    # A folder of shots named mast/ is not the recipe of that name.
    counts = Path.is_file if info.field_name == "recipe" else Path.exists
    return beside if beside and counts(beside) else expand_home(path)


OutputPath = Annotated[Path, AfterValidator(expand_home)]
InputPath = Annotated[Path, AfterValidator(_locate)]
"""A path in a YAML file is looked for beside that file first, then in the working folder."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | PathLike) else value


InputPaths = Annotated[tuple[InputPath, ...], BeforeValidator(_listed)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""A list of names. A single name needs no brackets."""

S = TypeVar("S", bound=Settings)


def load_settings(
    schema: type[S], base: Path | Mapping[str, Any] | None, overrides: Overrides = ()
) -> S:
    """Load settings, or raise InputError naming each bad key, its place and a likely fix."""
    changes = as_changes(overrides)
    if isinstance(base, Path):
        document = read_yaml(base)
        written = set(_texts(document.values)) - set(_texts(changes))
        beside = {str(Path(text)): base.parent / text for text in written}
    else:
        document, beside = Document(copy.deepcopy(dict(base or {}))), {}
    for dotted, value in changes.items():
        _override(document, tuple(dotted.split(".")), value)
    values = _without_empty_sections(schema, document.values)
    try:
        return schema.model_validate(values, context=beside)
    except ValidationError as error:
        problems = [_explain(problem, schema, document) for problem in error.errors()]
        raise InputError("\n".join(problems[:_MOST_PROBLEMS])) from None


def with_absolute_paths(value: Any) -> Any:
    """Return settings, or a part of them, with every path made absolute."""
    if isinstance(value, Settings):
        keys = value.model_fields_set - {"recipe"}
        return value.but(**{key: with_absolute_paths(getattr(value, key)) for key in keys})
    if isinstance(value, tuple):
        return tuple(map(with_absolute_paths, value))
    return value.resolve() if isinstance(value, Path) else value


def as_changes(overrides: Overrides) -> dict[str, Any]:
    """Return overrides by dotted key.

    Text is kept as it was typed, so that any path survives, unless it is a list, a map or null.
    """
    if isinstance(overrides, Mapping):
        return {key: _unquoted(value) for key, value in overrides.items()}
    changes = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"'{override}' is not an override; write dotted.key=value")
        structured = text in ("", "null") or text.startswith(("[", "{"))
        changes[key] = parse_yaml(text, override).values if structured else _unquoted(text)
    return changes


def _unquoted(value: Any) -> Any:
    """Mark text that could stand for a number or a truth value, as YAML would without quotes."""
    return Unquoted(value) if type(value) is str and value.isascii() else value


def _override(document: Document, key: Key, value: Any) -> None:
    section = document.values
    for name in key[:-1]:
        if not isinstance(section.get(name), dict):
            section[name] = {}
        section = section[name]
    section[key[-1]] = value
    document.places[key] = "override"


def _without_empty_sections(schema: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """A section whose lines are all commented out reads as None, and means its defaults."""
    kept = dict(values)
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel) and name in kept:
            if kept[name] is None:
                del kept[name]
            elif isinstance(kept[name], dict):
                kept[name] = _without_empty_sections(type(field.default), kept[name])
    return kept


def _texts(values: Any) -> Iterator[str]:
    if isinstance(values, dict | list):
        for value in values.values() if isinstance(values, dict) else values:
            yield from _texts(value)
    elif isinstance(values, str):
        yield values


def _explain(problem: ErrorDetails, schema: type[BaseModel], document: Document) -> str:
    key, value = tuple(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and len(value) == 1:  # name the whole of `trainig.epochs`
            ((name, value),) = value.items()
            key = (*key, str(name))
        cause = f"is not a key{_suggest_key(key, schema)}"
    else:
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "model_type":
            cause = "should be a section of keys"
        if not isinstance(value, dict):
            cause += f", not {str(value)[:80]!r}"
    written = (key[:depth] for depth in range(len(key), 0, -1))
    place = next((document.places[part] for part in written if part in document.places), None)
    return ": ".join(filter(None, [place, ".".join(key), cause]))


def _suggest_key(key: Key, schema: type[BaseModel]) -> str:
    """Suggest the key of that name in another section, or else the nearest in spelling."""
    known = list(_keys(schema, key, ()))
    namesakes = [".".join(other) for other in known if other[-1] == key[-1]]
    if len(namesakes) == 1:
        plural = (*key[:-1], f"{key[-1]}s")
        also = f"'{'.'.join(plural)}' or " if plural in known else ""
        return f"; did you mean {also}'{namesakes[0]}'?"
    siblings = [other[-1] for other in known if other[:-1] == key[:-1]]
    if siblings and not namesakes:
        return suggest(key[-1], siblings) or f"; the keys here are {', '.join(siblings)}"
    return suggest(".".join(key), namesakes or map(".".join, known))


def _keys(annotation: Any, typed: Key, prefix: Key) -> Iterator[Key]:
    """Yield every key of a schema. Where users choose the names, as for signals, use `typed`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _keys(field.annotation, typed, (*prefix, name))
    elif typing.get_origin(annotation) is dict:
        if typed[: len(prefix)] == prefix and len(typed) > len(prefix):
            yield from _keys(typing.get_args(annotation)[1], typed, typed[: len(prefix) + 1])
    else:
        for option in typing.get_args(annotation):
            yield from _keys(option, typed, prefix)
