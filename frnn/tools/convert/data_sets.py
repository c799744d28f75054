"""FRNN's named data sets, as shot lists and signals."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from frnn.preprocess.layers import expand
from frnn.preprocess.recipe import Recipe
from frnn.primitives.errors import suggest
from frnn.primitives.settings import Settings, load_settings
from frnn.sources.tree import catalogue
from frnn.tools.convert.keys import OldConf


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
    return load_settings(DataSets, Path(__file__).with_suffix(".yaml"))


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
