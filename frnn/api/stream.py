"""What a `Run` needs to stream: its signals as one machine records them, with no source at hand."""

import logging

from frnn.api.applying import Applier
from frnn.deploy.predictor import Wiring
from frnn.deploy.predictor.reading import warn_of_reading
from frnn.preprocess.overlay import spelling
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import expand, recipe_for
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Overrides, as_changes
from frnn.primitives.wording import listed

log = logging.getLogger(__name__)


def wire(applier: Applier, machine: str | None, overrides: Overrides, delay: bool) -> Wiring:
    """By the recipe that `predict` would follow under these overrides."""
    predictor = applier.predictor
    known = list(predictor.design.normaliser.machines)
    changes = as_changes(overrides) | ({"machine": machine} if machine else {})
    recipe = _completed(applier.recipe(None, changes), predictor.design.recipe)
    given = recipe_for(None, changes)
    for name in given.adjust:
        if spelling(name, recipe.signals) not in recipe.signals:
            raise InputError(f"'{name}' is not among the signals{suggest(name, recipe.signals)}")
    named = expand(given).machine
    if not named and len(known) > 1:
        raise InputError(f"the run has statistics for {', '.join(known)}; name one as the machine")
    machine = named or known[0]
    if machine not in known:
        log.warning(
            "machine '%s' is new to this run, which knows %s: using pooled statistics%s",
            *(machine, ", ".join(known), suggest(machine, known)),
        )
    elif applier.lends_recipe_to(machine):
        log.warning(
            "SCORES MAY BE WRONG: the run's store joins several sources, and '%s' gets the first "
            "one's scale, latency, unit and window; give as overrides those that differ for it",
            machine,
        )
    else:
        warn_of_reading(predictor.design.recipe, recipe, machine, applier.home_in_doubt)
    if left := _left_behind(predictor.design.recipe, recipe, given):
        log.warning(
            "the run's %s may be another machine's, so '%s' gets none of that; "
            "give as overrides whatever holds for it too",
            *(", ".join(left), machine),
        )
    wiring = Wiring(predictor, recipe, machine, delay)
    if not delay and (late := [name for name, how in wiring.measured.items() if how.latency]):
        log.warning("%s must be fed late by the recipe's latency, or else set delay", listed(late))
    return wiring


def _left_behind(trained: ResolvedRecipe, recipe: ResolvedRecipe, given: Recipe) -> list[str]:
    """The ways of reading in training that did not carry over, and that nobody has replaced."""
    left = [
        f"signals.{name}.{key}={getattr(how, key)}"
        for name, how in trained.signals.items()
        for key in ("source_unit", "scale", "latency")
        if name in recipe.signals
        and key not in recipe.signals[name].model_fields_set
        and getattr(how, key) != getattr(recipe.signals[name], key)
    ]
    dropped = trained.window and not recipe.window and "window" not in given.model_fields_set
    return [*left, "window"] if dropped else left


def _completed(recipe: Recipe, trained: ResolvedRecipe) -> ResolvedRecipe:
    """What a source would have shown is taken to be as it was in training."""
    signals = {
        name: how.filled(max_age=trained.signals.get(name, how).max_age or trained.dt)
        for name, how in (recipe.signals or {}).items()
    }
    window = recipe.window and recipe.window.but(signal=spelling(recipe.window.signal, signals))
    if window and signals[window.signal].derive:
        raise InputError("window.signal should be a measured signal, not a derived one")
    for name, how in signals.items():
        if how.derive and how.derive != trained.signals.get(name, how.but(derive=None)).derive:
            raise InputError(f"'{name}' was not derived so in training; feed it ready-made")
    return ResolvedRecipe(**dict(recipe) | {"signals": signals, "window": window})
