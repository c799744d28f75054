"""Finding FRNN's data, dividing its shots as FRNN would, and writing the new configuration."""

import getpass
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from frnn.config import Config, load_config
from frnn.preprocess.layers import expand
from frnn.preprocess.recipe import Recipe
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.files import write_text
from frnn.primitives.settings import Overrides, Settings, as_changes, load_settings
from frnn.primitives.tables import write_table
from frnn.sources.label_lists import read_list
from frnn.sources.source import ReadOptions
from frnn.sources.tree import catalogue, machine_folders, shot_lists
from frnn.tools.convert.keys import OldConf, carry_keys


class DataSet(Settings):
    train: tuple[str, ...]
    test: tuple[str, ...] = ()
    """Campaigns. Without any to test on, the shots are divided by shares."""
    groups: tuple[str, ...]
    tolerance: float | None = None
    """Seconds, for every signal: FRNN's variants that end in `t`."""


class DataSets(Settings):
    groups: dict[str, tuple[str, ...]]
    sets: dict[str, DataSet]


def data_sets() -> DataSets:
    return load_settings(DataSets, Path(__file__).with_name("data_sets.yaml"))


def named_set(old: OldConf) -> DataSet:
    """Earlier releases called jet_all `jet_data`, and d3d_0D `d3d_data_0D`."""
    name, sets = old.text("paths.data"), data_sets().sets
    if not name:
        raise old.error("paths.data", "is missing; is this a conf.yaml of FRNN?")
    short = name.replace("_data", "")
    for spelling in (name, short, f"{short}_all"):
        if spelling in sets:
            old.changed["paths.data"] = (
                f"now the lists and signals of {spelling}; a shot that lacks a signal is kept, "
                "with the gap marked, and ip loses its sign"
            )
            return sets[spelling]
    hint = suggest(name, sets) or f"; they are {', '.join(sets)}"
    raise old.error("paths.data", f"{name!r:.60} is not one of FRNN's data sets{hint}")


def lists_of(campaigns: Iterable[str]) -> dict[str, str]:
    """The file name of each shot list, with its machine."""
    return {
        f"{name}.txt": machine
        for campaign in campaigns
        for machine, known in catalogue().machines.items()
        for name in known.lists.get(campaign, ())
    }


def signal_keys(old: OldConf, chosen: DataSet) -> dict[str, Any]:
    """The recipe of one machine; or, for two, what their recipes have in common."""
    machines = sorted(set(lists_of(chosen.train + chosen.test).values()))
    recipes = [expand(Recipe(recipe=Path(machine))) for machine in machines]
    names = _signal_names(old, chosen)
    if len(recipes) > 1:
        old.changed["paths.data"] += (
            ". FRNN scaled the test machine by its own statistics; here it gets the training "
            "machine's, so give each signal one unit on both before trusting the score"
        )
        windows = zip(machines, (recipe.window for recipe in recipes), strict=True)
        signals = {name: _in_common(name, recipes) for name in names}
        signals.setdefault("ip", _in_common("ip", recipes) | {"keep": False})
        thresholds = {machine: window.threshold for machine, window in windows if window}
        return {"data.window.threshold": thresholds, "data.signals": signals}

    profile = _definition("etemp_profile", recipes[0])
    lacking = {key: profile[key] for key in ("grid", "max_age")}
    tolerance = {"max_age": chosen.tolerance} if chosen.tolerance else {}
    known = recipes[0].signals or {}
    signals = {name: ({} if name in known else lacking) | tolerance for name in names}
    return {"data.recipe": machines[0], "data.signals": signals}


def _signal_names(old: OldConf, chosen: DataSet) -> list[str]:
    """As in FRNN, a signal outside the set is skipped, and profiles come last."""
    key, groups = "paths.specific_signals", data_sets().groups
    offered = [name for group in chosen.groups for name in groups[group]]
    spellings = {name: name for name in offered}
    spellings |= {f"{name}t": name for name in offered if chosen.tolerance}
    asked = old.names(key) or offered
    names = dict.fromkeys(spellings[name] for name in asked if name in spellings)
    if not names:
        raise old.error(key, f"names none of the data set's signals: {', '.join(offered)}")
    if skipped := [name for name in asked if name not in spellings]:
        old.changed[key] = f"without {', '.join(skipped)}, which the data set lacks"
    return sorted(names, key=lambda name: name.endswith("_profile"))


def _definition(name: str, recipe: Recipe) -> dict[str, Any]:
    return (recipe.signals or {})[name].model_dump(mode="json", exclude_unset=True)


def _in_common(name: str, recipes: Sequence[Recipe]) -> dict[str, Any]:
    first, *others = definitions = [_definition(name, recipe) for recipe in recipes]
    common = {key: how for key, how in first.items() if all(o.get(key) == how for o in others)}
    ages = [definition["max_age"] for definition in definitions if "max_age" in definition]
    return common | ({"max_age": max(ages)} if ages else {})


_OLD_KEYS = ("fs_path", "paths.")
_LEAST_VALIDATION = 0.05
_CURE = "add data.source=ROOT, the folder that holds signal_data and shot_lists"


@dataclass(frozen=True)
class Conversion:
    config: Path
    split: Path | None
    changed: Mapping[str, str]
    """FRNN's keys that were carried over with another meaning, and what that is."""
    dropped: Mapping[str, str]
    """Those that were not carried over, and why."""
    absent: list[Path]
    """Folders and lists that the configuration names, and that are not on this computer."""


def convert_conf(conf: Path, out: Path, overrides: Overrides = ()) -> Conversion:
    """Overrides are keys of the new configuration, or FRNN's `fs_path` and `paths.*`."""
    changes = as_changes(overrides)
    old = OldConf(conf, {k: changes.pop(k) for k in list(changes) if k.startswith(_OLD_KEYS)})
    chosen = named_set(old)
    source, lists = _locate(old, chosen, changes.pop("data.source", None))
    keys = {"out": f"runs/{out.stem}", "data.source": source, "data.labels": list(lists.values())}
    keys |= signal_keys(old, chosen)
    split = _split_table(chosen, lists) if chosen.test else None
    split_file = None if split is None else out.with_name(f"{out.stem}-split.csv")
    keys |= {"data.split.file": split_file.name} if split_file else {}
    keys |= _shares(old, split) | carry_keys(old)
    text = _as_yaml(conf, keys, changes)

    for path in filter(None, (out, split_file)):
        if os.path.lexists(path):
            raise InputError(f"{path}: exists, and is never overwritten; choose another --out")
    if split_file:
        write_table(split_file, split)
    write_text(out, text)
    absent = [path for path in (source, *lists.values()) if not path.exists()]
    return Conversion(out, split_file, old.changed, old.dropped, absent)


def _locate(old: OldConf, chosen: DataSet, given: Any) -> tuple[Path, dict[str, Path]]:
    """The signals' folder, and the data set's lists by name."""
    base = _absolute(old.text("fs_path", "."))
    signals = old.text("paths.signal_prepath", "signal_data").strip("/")
    folder = old.text("paths.shot_list_dir", "shot_lists").strip("/")
    per_user = old.switch("user_subdir", True)
    roots = [base / _login(), base] if per_user else [base]
    roots = [_absolute(str(given))] if given else roots
    root = next((root for root in roots if (root / signals).is_dir()), roots[0])
    source = root if given and not (root / signals).is_dir() else root / signals

    machines = machine_folders(source, None).values() if source.is_dir() else ()
    beside = {path.name: path for machine in machines for path in shot_lists(machine)}
    lists = {name: root / folder / name for name in lists_of(chosen.train + chosen.test)}
    return source, {n: path if path.exists() else beside.get(n, path) for n, path in lists.items()}


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for a stranger)


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def _split_table(chosen: DataSet, lists: Mapping[str, Path]) -> pd.DataFrame:
    splits: dict[tuple[str, int], str] = {}
    for split, campaigns in (("train", chosen.train), ("test", chosen.test)):
        for name, machine in lists_of(campaigns).items():
            if not lists[name].exists():
                raise InputError(f"{lists[name]}: no such list, and the split needs it; {_CURE}")
            for row in read_list(lists[name], ReadOptions(time_unit="s")).rows:
                if splits.setdefault((machine, row.number), split) != split:
                    raise InputError(f"{row.place}: shot {row.number} is in a training list too")
    if set(splits.values()) != {"train", "test"}:
        raise InputError(f"{', '.join(map(str, lists.values()))}: leave train or test empty")
    rows = [(*shot, split) for shot, split in sorted(splits.items())]
    return pd.DataFrame(rows, columns=["machine", "shot", "split"])


def _shares(old: OldConf, split: pd.DataFrame | None) -> dict[str, Any]:
    """FRNN's validation share is of the shots that are not for testing; ours is of all."""
    validation = old.number("training.validation_frac", 1 / 3)
    if validation < _LEAST_VALIDATION:
        validation = 1 / 3
        old.changed["training.validation_frac"] = "now a third: the alarm is tuned on these shots"
    if split is not None:
        unused = old.left.keys() & {"training.train_frac", "training.shuffle_training"}
        for key in sorted(unused):
            old.take(key)
            old.dropped[key] = "the data set names its own test shots"
        train = float((split["split"] == "train").mean())
        return {"data.split.validation": round(validation * train, 4)}

    key = "training.shuffle_training"
    shuffled = old.switch(key, True)
    old.changed[key] = "now data.split.by; " + (
        "neighbouring shots stay together" if shuffled else "the newest shots are for testing"
    )
    train = old.number("training.train_frac", 0.75)
    return {
        "data.split.by": "blocks" if shuffled else "date",
        "data.split.validation": round(train * validation, 4),
        "data.split.test": round(1 - train, 4),
    }


def _as_yaml(conf: Path, keys: Mapping[str, Any], changes: Mapping[str, Any]) -> str:
    """Checked as `frnn train` will check it, and with only the keys that were set."""
    try:
        carried = load_settings(Config, {}, keys).model_dump(mode="json", exclude_unset=True)
    except InputError as error:
        cause = str(error).replace("override: ", "")
        raise InputError(f"{conf}: gives a configuration that is not valid: {cause}") from None
    values = load_config(carried, changes).model_dump(mode="json", exclude_unset=True)
    signals = values["data"].get("signals")
    if signals and not any(signals.values()):
        values["data"]["signals"] = list(signals)
    heading = "# Converted from a conf.yaml of FRNN. docs/from-frnn.md says what differs.\n"
    return heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
