"""The base of every section of a configuration or recipe."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen and strict about keys, so that a misspelt one is never silently ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
