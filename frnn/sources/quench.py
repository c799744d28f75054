"""Labels from the plasma current, for archives that have none."""

from frnn.primitives.settings import Settings


class QuenchRule(Settings):
    signal: str = "ip"
