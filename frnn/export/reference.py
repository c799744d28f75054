"""Reference vectors: made-up shots, scored as `frnn predict` scores them and not by the step.

They are drawn from the normaliser's statistics, so they need no store and disclose no data.
"""

import functools
import math
from collections.abc import Mapping

import jax
import numpy as np

from frnn.evaluate.alarms import UNARMED, alarmed
from frnn.evaluate.rules import persistence_steps
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, Weights
from frnn.predictor.ports import StepSpec, factor, unit_fed
from frnn.predictor.scoring import score_shots
from frnn.preprocess.derive import look_back
from frnn.preprocess.prepare import prepare
from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, ScoredShot, Series, Shot, ShotId
from frnn.primitives.step import TOLERANCE, Episode

_DRAWN, _STEPS, _LONGEST_MEMORY = 16, 200, 2000
_WAITING = 5
"""Steps before the window's signal rises."""


def reference_episodes(wiring: StepSpec) -> list[Episode]:
    """Four shots: with gaps and without, the one that scores lowest and the one highest."""
    drawn = [_draw(wiring, number) for number in range(_DRAWN)]
    episodes = episodes_for(wiring, drawn)
    peaks = [np.nanmax(episode.expected["score"]) for episode in episodes]
    return [
        episodes[best(range(gaps, _DRAWN, 2), key=peaks.__getitem__)]
        for gaps in (0, 1)
        for best in (max, min)
    ]


def episodes_for(wiring: StepSpec, fed: list[dict[str, np.ndarray]]) -> list[Episode]:
    """What whole-shot scoring makes of each shot's `time`, `sample` and `age`."""
    shots = [_prepared(wiring, inputs, number) for number, inputs in enumerate(fed)]
    scored = score_shots(wiring.design, wiring.predictor.weights, shots, jax.local_devices()[:1])
    return [
        Episode(inputs, _expected(wiring, inputs["time"], prepared, shot))
        for inputs, prepared, shot in zip(fed, shots, scored, strict=True)
    ]


def _prepared(wiring: StepSpec, inputs: Mapping[str, np.ndarray], number: int) -> Shot:
    series, signals = {}, dict(wiring.recipe.signals)
    for age, (name, place) in zip(inputs["age"].T, wiring.places.items(), strict=True):
        how = signals[name]
        series[name] = Series(inputs["time"] - age, inputs["sample"][:, place], unit_fed(how))
        signals[name] = how.but(channel=None, grid=None, latency=how.latency * wiring.delay)
    recipe = wiring.recipe.but(signals=signals, min_duration=0, max_missing=1)
    shot = prepare(RawShot(ShotId(wiring.machine, number), None, series), recipe)
    if not isinstance(shot, Shot):
        raise InputError(f"no shot can be made up for this recipe to test with: {shot.reason}")
    return shot


def _expected(
    wiring: StepSpec, time: np.ndarray, prepared: Shot, shot: ScoredShot
) -> dict[str, np.ndarray]:
    first = int(np.abs(time - shot.time[0]).argmin())

    def placed(values: np.ndarray, before: float = np.nan) -> np.ndarray:
        whole = np.full((len(time), *values.shape[1:]), np.nan)
        whole[:first], whole[first : first + len(values)] = before, values[: len(time) - first]
        return whole

    threshold = wiring.predictor.threshold
    margin = TOLERANCE * max(1, abs(threshold)) if abs(threshold) < -UNARMED else 0
    surely, maybe = (alarmed(shot.score, threshold + side) for side in (margin, -margin))
    expected = {
        "score": placed(shot.score, UNARMED),
        "alarm": placed(np.where(surely == maybe, surely, np.nan), 0),
        "begun": placed(np.ones(len(shot.time)), 0),
    }
    if within := [values for name, values in shot.extras.items() if name.startswith("within_")]:
        expected["within"] = placed(np.column_stack(within))
    if "cause" in shot.extras:
        expected["causes"] = placed(_causes(wiring, prepared))
    return expected


def _causes(wiring: StepSpec, shot: Shot) -> np.ndarray:
    """(steps, causes) chances, of which scoring keeps only the likeliest."""
    design = wiring.design
    x, first = design.normaliser(shot)[:, None], np.arange(len(shot.time))[:, None] == 0
    outputs = _whole_shot(design.blueprint(RnnBackend()), dict(wiring.predictor.weights), x, first)
    return np.asarray(design.objective.readings(outputs).mean(axis=0)[:, 0, -len(design.causes) :])


@functools.partial(jax.jit, static_argnums=0)
def _whole_shot(
    blueprint: NetworkModel, weights: Weights, x: jax.Array, first: jax.Array
) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return blueprint.apply(weights, blueprint.init_state(weights, 1), x, first)[1]


def _draw(wiring: StepSpec, number: int) -> dict[str, np.ndarray]:
    """Signals that wander further as the shot goes on. Odd shots have gaps of every kind."""
    recipe, rule, random = wiring.recipe, wiring.design.alarm, np.random.default_rng(number)
    memories = [
        look_back(how.derive, recipe.dt) + how.latency / recipe.dt if how.derive else 0
        for how in recipe.signals.values()
    ]
    memory = max(memories) + persistence_steps(rule, recipe.dt)
    steps = _STEPS + math.ceil(min(memory, _LONGEST_MEMORY))
    first = 0 if rule.arm_time is None else round(rule.arm_time / recipe.dt) - 4 * _WAITING
    sample = np.hstack([_wander(wiring, name, steps, random) for name in wiring.measured])
    age = np.zeros((steps, len(wiring.measured)))
    if number % 2:
        gaps = random.random(sample.shape) < 0.03
        sample[gaps] = random.choice([np.nan, np.inf, -np.inf], gaps.sum())
        for place in wiring.places.values():
            start = random.integers(-20, steps)
            sample[max(start, 0) : start + 30, place] = np.nan
        if not wiring.delay:
            age = random.integers(0, 8, age.shape) / 10 * recipe.dt
    time = np.arange(first, first + steps) / (1 / recipe.dt)
    return {"time": time, "sample": sample, "age": age}


def _wander(wiring: StepSpec, name: str, steps: int, random: np.random.Generator) -> np.ndarray:
    """(steps, channels) in the unit that is fed."""
    how, recipe, rule = wiring.measured[name], wiring.recipe, wiring.design.alarm
    low, high = how.valid
    centre = (low or 0) + (high - (low or 0)) / 4 if high is not None else 2 * (low or 0.5)
    spread = abs(centre) / 10
    if name in recipe.kept:
        k = recipe.kept.index(name)
        usual, gain = wiring.scaling.centre[k], wiring.scaling.gain[k]
        centre = usual if low is None or usual >= low else centre  # some normalisers keep no centre
        spread = 1 / gain if gain else spread
    shape = (steps, how.channels or 1)
    walk = random.normal(size=shape).cumsum(axis=0) * random.uniform(0.5, 4) / steps**0.5
    values = centre + spread * (walk + 0.05 * random.normal(size=shape))
    if name == rule.arm_signal and rule.arm_level:
        armed = values[3 * _WAITING :]
        armed[np.abs(armed) < rule.arm_level] = 1.01 * rule.arm_level
    if recipe.window and name == recipe.window.signal and wiring.level:
        values[np.abs(values) < wiring.level] = 1.01 * wiring.level
        values[:_WAITING] = wiring.level / 2
    values /= factor(how) or 1
    return np.array([float(f"{value:.7g}") for value in values.flat]).reshape(shape)  # short lines
