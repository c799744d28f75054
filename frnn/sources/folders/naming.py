"""Shot numbers from the names of files and folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.sources.shot_index import SHOT_DIGITS

# Not the 3 of d3d, nor a version.
_NUMBER = re.compile(rf"(?i)(?<![0-9])(?<![-_ .]v)[0-9]{{1,{SHOT_DIGITS}}}(?![0-9a-z])")
_DATE = re.compile(r"(?<![0-9])(?:19|20)[0-9]{2}-[01][0-9]-[0-3][0-9](?![0-9])")
_AFTER_WORD = re.compile(rf"(?i)(?:shot|pulse)[-_ =#]?([0-9]{{1,{SHOT_DIGITS}}})(?![0-9])")


def has_number(name: str) -> bool:
    return bool(_candidates(name))


def shot_numbers(folder: Path, names: Sequence[str]) -> dict[str, int]:
    """By name. Of several numbers in one, it is the only one that other names do not all share."""
    candidates = {name: _candidates(name) for name in names}
    common = set.intersection(*candidates.values()) if len(names) > 1 else set()
    numbers = {}
    for name, found in candidates.items():
        own = found - common or found
        if len(own) > 1:
            raise InputError(
                f"{folder / name}: the shot could be {' or '.join(map(str, sorted(own)))}; "
                f"mark it in the name, as in shot_{max(own)}"
            )
        numbers[name] = min(own)
    return numbers


def _candidates(name: str) -> set[int]:
    return set(map(int, _AFTER_WORD.findall(name) or _NUMBER.findall(_DATE.sub("", name))))
