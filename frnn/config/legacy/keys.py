"""The keys of the model, its training and its alarm."""

from pathlib import Path
from typing import Any

from frnn.config.legacy.old_conf import OldConf
from frnn.config.schema import Config
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Settings, load_settings
from frnn.primitives.yaml_file import read_yaml


class Rename(Settings):
    to: str
    choices: dict[str, str] | None = None
    warning: str = ""


def carry_keys(old: OldConf) -> dict[str, Any]:
    """Our dotted keys for all that is left of `old`, where the rest are recorded as dropped."""
    table = read_yaml(Path(__file__).with_suffix(".yaml")).values
    new = _special(old)
    for key, rule in table["renamed"].items():
        if old.left.get(key) is not None:
            new = _renamed(old, key, Rename(**rule)) | new
    new |= _warning_times(old, float(new.setdefault("data.dt", 0.001)))

    reasons = {key: reason for reason, keys in table["dropped"].items() for key in keys}
    for key in old.left:
        reason = reasons.get(key) or reasons.get(key.rpartition(".")[0])
        if key in table["renamed"]:
            reason = "it has no value"
        old.dropped[key] = (
            reason or f"not a key of FRNN{suggest(key, [*table['renamed'], *reasons])}"
        )
    return new


def _renamed(old: OldConf, key: str, rule: Rename) -> dict[str, Any]:
    value = old.text(key)
    if rule.choices and value not in rule.choices:
        old.dropped[key] = f"{value!r:.40} has no counterpart, so {rule.to} keeps its default"
        return {}
    new = {rule.to: rule.choices[value] if rule.choices else value}
    try:
        load_settings(Config, {}, new)
    except InputError as error:
        raise old.error(key, str(error).removeprefix("override: ")) from None
    if rule.warning:
        old.changed[key] = f"now {rule.to}; {rule.warning}"
    return new


def _special(old: OldConf) -> dict[str, Any]:
    """What takes more than one key, on either side."""
    new: dict[str, Any] = {"optimiser.scaling": "linear"} if "model.lr" in old.left else {}
    if old.left.get("model.optimizer") == "sgd":
        new["optimiser.momentum"] = 0
    if "earlystop" not in old.names("callbacks.list", "earlystop"):
        new["training.patience"] = None
    if old.left.get("target") == "maxhinge":
        old.left["target"] = "hinge"
        old.changed["target"] = "now hinge; every step counts, not only a chunk's highest"
        new["target.positive_weight"] = old.number("data.positive_example_penalty", 1)
    return new


def _warning_times(old: OldConf, dt: float) -> dict[str, float]:
    if "data.T_min_warn" in old.left:
        old.changed["data.T_min_warn"] = "now alarm.min_warning, in seconds rather than steps"
    least = old.number("data.T_min_warn", 30) * dt
    warning = old.number("data.T_warning", 1.024)
    return {
        "target.warning": warning,
        "alarm.min_warning": round(least, 9),
        "alarm.max_warning": warning if warning > least else round(least + dt, 9),
    }
