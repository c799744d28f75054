"""Reading YAML as people write it, remembering the line of every key.

Scalars stay text until the schema says what they are. YAML's own guesses would read `1e-3` as a
word, `010` as eight and a signal named `no` as false.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from frnn.primitives.errors import InputError
from frnn.primitives.files import decode

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**21, 32, 200_000

Key = tuple[str, ...]


class Unquoted(str):
    """Text that was written without quotes, and so may stand for a number or a truth value."""


yaml.SafeDumper.add_representer(Unquoted, yaml.SafeDumper.represent_str)


@dataclass
class Document:
    """Nested dicts, lists, strings and None, and where each key was written."""

    values: Any = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)


def read_yaml(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_BYTES or "\0" in (text := decode(content)):
        raise InputError(f"{path}: is not a YAML file of up to {MAX_BYTES >> 20} MB")
    document = parse_yaml(text, str(path))
    if document.values is None:
        return Document()
    if not isinstance(document.values, dict):
        raise InputError(f"{path}: should be YAML with lines of `key: value`")
    return document


def parse_yaml(text: str, name: str) -> Document:
    reader = _Reader(name)
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{name}{line}: is not valid YAML: {cause}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{name}: is not valid YAML: {str(error).splitlines()[0]}") from error
    except RecursionError:
        raise InputError(f"{name}: is nested over {MAX_DEPTH} deep") from None
    return Document(node and reader.convert(node, (), 0), reader.places)


class _Reader:
    """Counts what it builds, since a few lines of aliases can expand to billions of values."""

    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0
        self.places: dict[Key, str] = {}

    def convert(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{self._place(node)}: is nested over {MAX_DEPTH} deep")
        if self.count > MAX_VALUES:
            raise InputError(f"{self.name}: expands to over {MAX_VALUES:,} values")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise InputError(f"{self._place(node)}: the tag {node.tag} is not supported")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, key, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if node.tag.endswith(":null"):
            return None
        quoted = isinstance(node, yaml.ScalarNode) and node.style
        return node.value if quoted else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{self._place(name)}: a key should be plain text")
            if name.tag.endswith(":merge"):
                bases = self.convert(value, key, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise InputError(f"{self._place(name)}: << should name a mapping")
                    merged = base | merged
                continue
            if name.value in own:
                raise InputError(f"{self._place(name)}: '{name.value}' is given twice")
            own[name.value] = self.convert(value, (*key, name.value), depth + 1)
            self.places[(*key, name.value)] = self._place(name)
        return merged | own

    def _place(self, node: yaml.Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"
