"""Sizes far above real use, past which a table is refused before it can exhaust memory."""

from frnn.primitives.errors import InputError

TEXT_BYTES = 4 * 2**30
LINE_BYTES = 2**20
GZIP_EXPANSION = 200
"""Tables of measurements shrink some three to ten times."""
COLUMNS = 10_000
SHOTS = 1_000_000
VALUES = 2_000_000_000


def check_limit(name: str, found: int, limit: int, what: str) -> None:
    if found > limit:
        raise InputError(f"{name}: has {found:,} {what}, and the limit is {limit:,}")
