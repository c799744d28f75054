"""What an audit gives back."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Severity = Literal["leak", "warning"]


@dataclass(frozen=True)
class Finding:
    kind: str
    """The check that raised it, such as `sampling` or `gaps`."""
    severity: Severity
    """A leak can lift a score with no physics behind it; a warning deserves a look."""
    message: str
    """The measured figure, and what would cure it."""


@dataclass(frozen=True)
class Coverage:
    """How much there is of one signal in one class of shots."""

    present: float
    """The share of shots that have any of it."""
    missing: float
    """The share of steps at which it is missing, counting the shots that have none."""


@dataclass(frozen=True)
class Audit:
    """Classes are `disruptive`, `clean` and `unlabelled`; one without shots is left out."""

    findings: list[Finding]
    """Leaks first."""
    shots: dict[str, int]
    """By class."""
    shots_read: int
    """Those whose signals were examined: all of them, or a seeded sample."""
    coverage: dict[str, dict[str, Coverage]]
    """By signal, then class."""
    exclusions: dict[str, dict[str, int]]
    """Shots left out of the store, by class (`unknown` if unreadable), then reason."""
    elapsed_time: dict[str, float] | None
    """The `auc` and `strict_auc` of the clock as a predictor; None without both classes."""

    def as_json(self) -> dict[str, Any]:
        """What `frnn audit --json` prints, so keys may be added but never changed."""
        return asdict(self)
