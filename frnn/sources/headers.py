"""Column headers: a name, matched whatever its case, and perhaps a unit."""

import re
from collections.abc import Iterable
from typing import NamedTuple

WITH_UNIT = re.compile(r"(.+?) ?\[([^\[\]]*)\]|(.+?) ?\((.*)\)")
CHANNEL = re.compile(r"[^ ]+[\[(]\d+[\])]")
UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Header(NamedTuple):
    name: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> "Header":
        """`ip [kA]` and `ip (kA)` have a unit; `te[3]` is the name of a channel."""
        text = " ".join(text.split())
        could_have_unit = text.endswith(("]", ")")) and not CHANNEL.fullmatch(text)
        if could_have_unit and (match := WITH_UNIT.fullmatch(text)):
            name, unit = (part.strip() for part in match.groups() if part is not None)
            return cls(name, unit)
        return cls(text)

    @property
    def key(self) -> str:
        return self.name.casefold()

    @property
    def unnamed(self) -> bool:
        """Blank, or what pandas calls an index that it saved without a name."""
        return bool(UNNAMED.fullmatch(self.key))


def find_column(headers: Iterable[str], name: str) -> str | None:
    """The header that means `name`, whatever its case, padding and unit."""
    key = Header.parse(name).key
    return next((header for header in headers if Header.parse(header).key == key), None)
