"""Whether it is known how a machine's samples were read in training.

A run keeps the recipe of its first source alone. Where that may be another machine's, only the
signals' meaning carries over, and the keys for reading them are left unset until a user sets them.
"""

import logging

from frnn.preprocess.recipe import ResolvedRecipe

log = logging.getLogger(__name__)

_PLAIN = {"source_unit": "null", "scale": "1", "latency": "0", "channel": "null"}


def warn_of_reading(
    trained: ResolvedRecipe, recipe: ResolvedRecipe, machine: str, in_doubt: bool
) -> None:
    """A machine's statistics hold only for samples that are read as its training shots were.

    `in_doubt` means that the run does not say for which machines `trained` was followed.
    """
    measured = {name: how for name, how in recipe.signals.items() if not how.derive}
    unset = {name: _PLAIN.keys() - how.model_fields_set for name, how in measured.items()}
    if not any(unset.values()):
        return
    if in_doubt and (choices := _choices(trained, recipe, unset)):
        as_trained, plain = (" ".join(each) for each in zip(*choices, strict=True))
        log.warning(
            "SCORES MAY BE WRONG: the run has several sources, and does not record whether '%s' "
            "was read by the first one's recipe, so that is not applied. If it was, add the "
            "overrides %s; if it came from a further recipe or store, give the values of that, "
            "which by default are %s",
            *(machine, as_trained, plain),
        )
    elif not recipe.source and all(keys == _PLAIN.keys() for keys in unset.values()):
        log.warning(
            "the run keeps only its first source's recipe; if '%s' had a scale, latency, unit or "
            "window of its own, name its recipe or store as the override source=FILE",
            machine,
        )


def _choices(
    trained: ResolvedRecipe, recipe: ResolvedRecipe, unset: dict[str, set[str]]
) -> list[tuple[str, str]]:
    """For each key that is in doubt, the override that sets it as trained, and that for none."""
    choices = [
        (f"signals.{name}.{key}={getattr(how, key)}", f"signals.{name}.{key}={plain}")
        for name, how in trained.signals.items()
        for key, plain in _PLAIN.items()
        if key in unset.get(name, ()) and getattr(how, key) != getattr(recipe.signals[name], key)
    ]
    window = None if recipe.window else trained.window
    if window and not isinstance(window.threshold, dict):  # a map says whose it is
        keys = f"window.signal={window.signal} window.threshold="
        choices.append((f"{keys}{window.threshold}", f"{keys}0"))
    return choices
