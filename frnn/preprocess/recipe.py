"""A recipe says how a source's raw shots become shots on the time grid."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from frnn.primitives.settings import InputPath, Names, Settings
from frnn.primitives.shot import Signal
from frnn.sources.source import ReadOptions

MAX_CHANNELS = 65_536


class Grid(Settings):
    """Evenly spaced radial coordinates for a profile."""

    points: int = Field(ge=2, le=MAX_CHANNELS)
    start: float = 0.0
    stop: float = 1.0


class Derivation(Settings):
    op: Literal["ratio", "product", "difference", "mean", "deviation", "time"]
    of: Names = ()
    """Names of signals: two for a ratio or product, none for the time, else one."""
    over: float | None = Field(None, gt=0)
    """Seconds that a difference, mean or deviation looks back."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.op == "time":
            if self.of or self.over is not None:
                raise ValueError("the time takes neither `of` nor `over`")
        elif self.op in ("ratio", "product"):
            if len(self.of) != 2 or self.over is not None:
                raise ValueError(f"a {self.op} is of two signals, and takes no `over`")
        elif len(self.of) != 1 or self.over is None:
            raise ValueError(f"a {self.op} is of one signal, `over` some seconds")
        return self


class SignalRecipe(Settings):
    """One signal. A unit, max_age or channels left open is filled in from the source."""

    aliases: Names = ()
    """Other names that sources use. Case never matters."""
    derive: Derivation | None = None
    channel: int | None = Field(None, ge=0)
    """Take this one channel of an array."""
    grid: Grid | None = None
    source_unit: str | None = None
    """For a source that does not say."""
    unit: str | None = None
    scale: float = 1.0
    absolute: bool = False
    """Drop the sign, as for a plasma current that runs either way."""
    valid: tuple[float | None, float | None] = (None, None)
    """A sample outside this range counts as a gap."""
    latency: float = Field(0.0, ge=0, le=1e3)
    """Seconds from a sample's time stamp until a control system would have it."""
    max_age: float | None = Field(None, gt=0)
    """A held value is marked missing once it is this many seconds old."""
    channels: int | None = Field(None, ge=1, le=MAX_CHANNELS)
    optional: bool = False
    """If no shot has it, leave it out rather than refuse; or, given `channels`, mark it missing."""
    keep: bool = True
    """False for a signal that only serves the window or a derivation."""

    @field_validator("valid")
    @classmethod
    def _ordered(cls, valid: tuple[float | None, float | None]) -> Any:
        low, high = valid
        if low is not None and high is not None and low >= high:
            raise ValueError("the lower limit should be under the upper")
        return valid

    def filled(self, **inferred: object) -> Self:
        """With these values for the keys that were left open."""
        return self.but(**{k: value for k, value in inferred.items() if getattr(self, k) is None})


class Window(Settings):
    """A shot runs from the first to the last sample at which |signal| reaches the threshold."""

    signal: str = "ip"
    threshold: float | dict[str, float]
    """In the signal's unit; one number, or one for each machine."""


class Recipe(ReadOptions):
    source: InputPath | None = None
    recipe: InputPath | None = None
    """A recipe to start from: a file, or the name of one that comes with frnn."""
    dt: float | None = Field(None, ge=1e-7, le=1e3)
    """The time step in seconds; None takes the source's ordinary step."""
    signals: dict[str, SignalRecipe] | None = Field(None, min_length=1)
    """In the order of the network's inputs; None takes all that the source has."""
    adjust: dict[str, SignalRecipe] = Field(default_factory=dict)
    """Changes to some signals, or further ones, that leave the choice of the rest alone."""
    window: Window | None = None
    min_duration: float = Field(0.03, ge=0)
    """Shots shorter than this many seconds are left out."""
    max_missing: float = Field(1.0, ge=0, le=1)
    """Shots in which any one signal is missing for a larger share of the time are left out."""
    workers: int | None = Field(None, ge=1, le=1024)
    """Processes that read shots. It never changes the result."""

    @field_validator("signals", "adjust", mode="before")
    @classmethod
    def _names_suffice(cls, signals: Any) -> Any:
        if isinstance(signals, str):
            signals = [name.strip() for name in signals.split(",")]
        if isinstance(signals, list | tuple) and all(isinstance(name, str) for name in signals):
            signals = dict.fromkeys(signals)
        if isinstance(signals, dict):
            return {name: {} if how is None else how for name, how in signals.items()}
        return signals


class ResolvedRecipe(Recipe):
    """A recipe with nothing left to infer, so that it treats every later shot alike."""

    dt: float
    signals: dict[str, SignalRecipe]

    @property
    def kept(self) -> list[str]:
        """Names of the signals that are stored."""
        return [name for name, how in self.signals.items() if how.keep]

    @property
    def layout(self) -> list[Signal]:
        """The signals that are kept, in the order of a shot's columns."""
        kept = ((name, how) for name, how in self.signals.items() if how.keep)
        return [Signal(name, how.unit or "", how.channels or 1) for name, how in kept]

    def origins(self, name: str) -> list[str]:
        """The measured signals that a signal comes from: itself, unless it is derived."""
        names = [name]
        for known in names:
            if derive := self.signals[known].derive:
                names += [operand for operand in derive.of if operand not in names]
        return [known for known in names if not self.signals[known].derive]
