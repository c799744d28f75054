"""`preset: auto`, which chooses every key that the user left unset. Read `choose` in rules.py."""

from frnn.train.preset.choices import Choices, chosen_before, is_set
from frnn.train.preset.rules import choose, choose_alarm, choose_reading, hint, inherit

__all__ = [
    "Choices",
    "choose",
    "choose_alarm",
    "choose_reading",
    "chosen_before",
    "hint",
    "inherit",
    "is_set",
]
