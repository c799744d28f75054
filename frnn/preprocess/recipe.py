"""A recipe says how a source's raw shots become shots on the time grid."""

from typing import Any, Literal

from pydantic import Field, field_validator

from frnn.primitives.settings import InputPath, Settings
from frnn.primitives.shot import Signal
from frnn.sources.source import ReadOptions

MAX_CHANNELS = 65_536


class SignalRecipe(Settings):
    """One signal. Whatever is None is filled in from a survey of the source."""

    aliases: tuple[str, ...] = ()
    """Other names that sources use. Case never matters."""
    unit: str | None = None
    absolute: bool = False
    """Drop the sign, as for a plasma current that runs either way."""
    valid: tuple[float | None, float | None] = (None, None)
    """A sample outside this range counts as a gap."""
    max_age: float | None = Field(None, gt=0)
    """A held value is marked missing once it is this many seconds old."""
    channels: int | None = Field(None, ge=1, le=MAX_CHANNELS)

    @field_validator("valid")
    @classmethod
    def _ordered(cls, valid: tuple[float | None, float | None]) -> Any:
        low, high = valid
        if low is not None and high is not None and low >= high:
            raise ValueError("the lower limit should be under the upper")
        return valid


class Recipe(ReadOptions):
    source: InputPath | None = None
    dt: float | None = Field(None, ge=1e-7, le=1e3)
    """The time step in seconds; None takes the source's ordinary step."""
    signals: dict[str, SignalRecipe] | None = Field(None, min_length=1)
    """In the order of the network's inputs; None takes all that the source has."""
    min_duration: float = Field(0.03, ge=0)
    """Shots shorter than this many seconds are left out."""
    max_missing: float = Field(1.0, ge=0, le=1)
    """Shots in which any one signal is missing for a larger share of the time are left out."""
    unreadable: Literal["refuse", "skip"] = "refuse"

    @field_validator("signals", mode="before")
    @classmethod
    def _names_suffice(cls, signals: Any) -> Any:
        if isinstance(signals, str):
            signals = [name.strip() for name in signals.split(",")]
        if isinstance(signals, list | tuple) and all(isinstance(name, str) for name in signals):
            signals = dict.fromkeys(signals)
        if isinstance(signals, dict):
            return {name: {} if how is None else how for name, how in signals.items()}
        return signals

    def updated(self, other: "Recipe") -> "Recipe":
        """This recipe with what was set in `other`. Signals named there keep their definitions."""
        keys = _given(self) | _given(other)
        if self.signals and other.signals:
            keys["signals"] = {
                name: SignalRecipe(**_given(self.signals.get(name, how)) | _given(how))
                for name, how in other.signals.items()
            }
        return Recipe(**{key: keys[key] for key in keys if key in Recipe.model_fields})


def _given(settings: Settings) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings
        if key in settings.model_fields_set and value is not None
    }


class ResolvedRecipe(Recipe):
    """A recipe with nothing left to infer, so that it treats every later shot alike."""

    dt: float
    signals: dict[str, SignalRecipe]

    @property
    def layout(self) -> list[Signal]:
        """The signals, in the order of a shot's columns."""
        return [
            Signal(name, how.unit or "", how.channels or 1) for name, how in self.signals.items()
        ]
