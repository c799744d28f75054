"""Column headers: a name, matched whatever its case, and perhaps a unit."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

WITH_UNIT = re.compile(r"(.{1,200}?)\[([^\[\]]{0,50})\]|(.{1,200}?)\((.{0,50})\)")
CHANNEL = re.compile(r"[^ ]+[\[(]\d+[\])]")
UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Header(NamedTuple):
    name: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> "Header":
        """`ip [kA]` and `ip (kA)` have a unit; `te[3]` is the name of a channel."""
        text = " ".join(text.split())
        match = WITH_UNIT.fullmatch(text)
        if match and not CHANNEL.fullmatch(text):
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


def bare(name: str) -> str:
    """Letters and digits alone: `Time Until Disrupt` is `time_until_disrupt`, `C-Mod` is `cmod`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def find_column(headers: Iterable[str], name: str) -> str | None:
    """The header that means `name`, whatever its case, unit and, failing that, punctuation."""
    wanted = Header.parse(name).key
    by_key = {Header.parse(header).key: header for header in headers}
    alike = (header for key, header in by_key.items() if bare(key) == bare(wanted))
    return by_key.get(wanted) or next(alike, None)
