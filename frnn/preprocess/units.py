"""Converting between units as fusion databases spell them."""

import functools
import re
from typing import Any

from frnn.primitives.errors import InputError

_POWER_OF_TEN = re.compile(r"^[x*]?\s*10\s*(?:\^|\*\*)\s*\{?([-+]?\d{1,2})\}?|^1e([-+]?\d{1,2})")
_BARE_EXPONENT = re.compile(r"(?<=[A-Za-z])(-?\d)")
_NO_UNIT = {"-", "1", "none", "dimensionless", "unitless"}
# Names, each with at most one small exponent: the library would compute 9**9**9 if asked.
_PLAIN = re.compile(r"(?:[\s*/.·()]|[^\W\d]|%|\b1\b|(?<=[^\W\d]|\))\s*\^-?\d\b){0,64}")


@functools.cache
def conversion(source: str, target: str) -> float:
    """The factor from `source` to `target`. Where either is unknown, values pass unchanged."""
    if source == target or not source or not target:
        return 1.0
    import pint  # slow to load, and seldom needed

    try:
        return float(_quantity(source).m_as(_quantity(target).units) / _quantity(target).magnitude)
    except (pint.PintError, ValueError, TypeError, AssertionError, SyntaxError, OverflowError):
        raise InputError(
            f"'{source}' cannot be converted to '{target}'; "
            "correct its unit, or overrule the source's with source_unit"
        ) from None


def _quantity(unit: str) -> Any:
    """Understands "10^19 m-3" and "1e19/m^3" as well as "kA"."""
    unit, factor = unit.strip(), 1.0
    if power := _POWER_OF_TEN.match(unit):
        unit, factor = unit[power.end() :].strip(" *"), 10.0 ** int(power[1] or power[2])
    unit = _BARE_EXPONENT.sub(r"^\1", re.sub(r"\s*(\*\*|\^)\s*", "^", re.sub("[{}]", "", unit)))
    if unit.casefold() in _NO_UNIT:
        unit = ""
    if not _PLAIN.fullmatch(unit) or unit.count("(") != unit.count(")"):
        raise ValueError(unit)
    unit = unit.replace(".", " ")
    return _registry().Quantity(factor, f"1{unit}" if unit.startswith("/") else unit)


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
