"""`frnn doctor`: reports what a node offers and what is wrong with it. Start at `examine.py`."""

from dataclasses import dataclass
from typing import Literal

SEVERITIES = ("fault", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """A problem that the doctor found, and how to solve it."""

    severity: Literal["fault", "warning", "note"]
    """A fault stops training. A warning slows it, or stops another way of launching it."""
    topic: str
    message: str
    remedy: str
