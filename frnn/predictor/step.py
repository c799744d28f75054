"""A predictor as one step, from a raw sample to the alarm.

Signals that are treated alike go side by side in one vector, which keeps the step short.

Preprocessing and the alarm rule work on whole shots in NumPy, and are restated here for one step.
Networks are not: the step calls them as training does. Tests hold the two routes together.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE, UNARMED
from frnn.evaluate.rules import persistence_steps
from frnn.models.kernels import RnnBackend
from frnn.predictor.ports import StepSpec, describe, factor, input_ports, output_ports, spans
from frnn.predictor.predictor import Predictor
from frnn.preprocess.derive import look_back
from frnn.preprocess.normalise import rank_table
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.preprocess.resample import rounding
from frnn.primitives.step import Arrays, Stage, Step, pushed

Group = dict[str, SignalRecipe]


class Held(NamedTuple):
    values: jax.Array
    """(channels,) float32; NaN until the first sample."""
    missing: jax.Array


def signals_stage(wiring: StepSpec) -> Stage:
    """Takes time, sample and age. Gives each signal's `Held`, and whether the shot has begun."""
    recipe, measured, dt = wiring.recipe, wiring.measured, wiring.recipe.dt
    holding = _holding(measured, dt, wiring.delay)
    groups = [(group, _deriving(group, dt), _holding(group, dt, True)) for group in _groups(recipe)]

    def advance(state: Any, time: jax.Array, sample: jax.Array, age: jax.Array) -> tuple[Any, Any]:
        # As `rounding`, and its least if the time is NaN.
        slack = jnp.minimum(jnp.where(abs(time) > 1, abs(time), 1) * 2.0**-23, dt / 4)
        with jax.named_scope("units, signs, ranges and gaps"):
            values, begun = _believed(sample, measured), jnp.array(True)
            if recipe.window and wiring.level is not None:
                size = abs(values[wiring.places[recipe.window.signal].start])
                begun = state["begun"] | (size >= np.float32(wiring.level))
            held, signals = holding.advance(state["measured"], values, age, slack)
        derived = []
        for (group, deriving, holds), before in zip(groups, state["derived"], strict=True):
            with jax.named_scope("derived: " + ", ".join(group).replace("/", " ")):
                history, values = deriving.advance(before[0], signals, time, begun)
                ages = jnp.zeros(len(group))
                after, made = holds.advance(before[1], _believed(values, group), ages, slack)
            derived.append((history, after))
            signals |= made
        return {"begun": begun, "measured": held, "derived": derived}, (signals, begun)

    derived = [(deriving.state, holds.state) for _, deriving, holds in groups]
    return Stage({"begun": np.False_, "measured": holding.state, "derived": derived}, advance)


def _groups(recipe: ResolvedRecipe) -> list[Group]:
    """The derived signals, each after its operands, and together where one formula serves."""
    done = {name for name, how in recipe.signals.items() if not how.derive}
    groups: list[Group] = []
    while len(done) < len(recipe.signals):
        ready: dict[object, Group] = defaultdict(dict)
        for name, how in recipe.signals.items():
            if name not in done and how.derive and done.issuperset(how.derive.of):
                ready[how.derive.op, look_back(how.derive, recipe.dt)][name] = how
        assert ready, "a resolved recipe has no circle of derivations"
        groups += ready.values()
        done.update(*ready.values())
    return groups


def _by_channel(group: Group, values: list[Any]) -> np.ndarray:
    return np.repeat(values, [how.channels or 1 for how in group.values()])


def _believed(values: jax.Array, group: Group) -> jax.Array:
    """Float32, and NaN for a gap of any kind."""
    hows = group.values()
    values = (values * _by_channel(group, list(map(factor, hows)))).astype(jnp.float32)
    values = jnp.where(_by_channel(group, [how.absolute for how in hows]), abs(values), values)
    most = float(np.finfo(np.float32).max)
    low, high = (
        _by_channel(group, [open if how.valid[end] is None else how.valid[end] for how in hows])
        .clip(-most, most)
        .astype(np.float32)
        for end, open in enumerate((-most, most))
    )
    return jnp.where((values >= low) & (values <= high), values, np.float32("nan"))


def _holding(group: Group, dt: float, delay: bool) -> Stage:
    """Each channel keeps its last sample, and a signal is missing while its newest is too old."""
    places = spans(group)
    waits = {
        name: math.ceil((how.latency - rounding(0.0, dt)) / dt)
        for name, how in group.items()
        if delay and how.latency > rounding(0.0, dt)
    }
    limits = np.array([how.max_age or dt for how in group.values()])

    def advance(state: Any, values: jax.Array, age: jax.Array, slack: jax.Array) -> tuple[Any, Any]:
        lines = []
        for (name, wait), line in zip(waits.items(), state["lines"], strict=True):
            place, index = places[name], list(group).index(name)
            lines.append((pushed(line[0], values[place]), pushed(line[1], age[index])))
            values = values.at[place].set(line[0][0])
            age = age.at[index].set(line[1][0] + (wait * dt - group[name].latency))
        fresh = ~jnp.isnan(values)
        values = jnp.where(fresh, values, state["values"])
        arrived = jnp.stack([fresh[place].any() for place in places.values()])
        age = jnp.where(arrived, age, state["age"] + dt)
        missing = ~(age < limits - slack)
        held = {name: Held(values[places[name]], missing[k]) for k, name in enumerate(group)}
        return {"values": values, "age": age, "lines": lines}, held

    lines = [
        (np.full((wait, group[name].channels or 1), np.nan, np.float32), np.zeros(wait))
        for name, wait in waits.items()
    ]
    values = _by_channel(group, [np.float32("nan")] * len(group))
    return Stage({"values": values, "age": np.full(len(group), np.inf), "lines": lines}, advance)


def _deriving(group: Group, dt: float) -> Stage:
    """In float64, where a product of densities fits. What came before the shot is not seen."""
    hows = [(how.derive, (how.channels or 1,)) for how in group.values() if how.derive]
    op, steps = hows[0][0].op, look_back(hows[0][0], dt)

    def advance(past: Any, signals: Any, time: jax.Array, begun: jax.Array) -> tuple[Any, Any]:
        def operand(k: int) -> Held:
            def side_by_side(part: int) -> jax.Array:
                parts = [jnp.broadcast_to(signals[how.of[k]][part], size) for how, size in hows]
                return jnp.concatenate(parts)

            return Held(jnp.where(begun, side_by_side(0), np.float32("nan")), side_by_side(1))

        if op == "time":
            return past, jnp.full(len(group), jnp.where(begun, time, np.nan))
        newest, gaps = operand(0)
        x = newest.astype(jnp.float64)
        if op in ("ratio", "product"):
            other = operand(1)
            x, gaps = x / other.values if op == "ratio" else x * other.values, gaps | other.missing
        elif op == "difference":
            x, past = (x - past[0]) / (steps * dt), pushed(past, newest)
        else:
            past = pushed(past, newest)
            known, window = ~jnp.isnan(past), past.astype(jnp.float64)
            count = known.astype(jnp.float64).sum(axis=0)
            x = jnp.where(known, window, 0).sum(axis=0) / count
            if op == "deviation":
                x = jnp.sqrt((jnp.where(known, window - x[None], 0) ** 2).sum(axis=0) / count)
        return past, jnp.where(gaps, np.nan, x)

    if op in ("time", "ratio", "product"):
        return Stage((), advance)
    return Stage(np.full((steps, sum(size for _, (size,) in hows)), np.nan, np.float32), advance)


def inputs_stage(wiring: StepSpec) -> Stage:
    """Takes the held signals and whether the shot has begun. Gives (features,) float32."""
    settings, channels = wiring.design.normaliser.settings, wiring.design.normaliser.channels
    scaling, kind = wiring.scaling, settings.type
    centre, gain = (
        np.repeat(x, channels).astype(np.float32) for x in (scaling.centre, scaling.gain)
    )
    limit = settings.clip or (10 if kind == "robust" else 100)
    window = settings.window if kind == "averagevar" else 0
    shares = np.exp(-np.arange(window)[::-1] / settings.window_decay).astype(np.float32)
    shares[shares < 1e-20] = 0  # or their products would be subnormal

    def advance(state: Any, signals: dict[str, Held], begun: jax.Array) -> tuple[Any, jax.Array]:
        kept = [signals[name] for name in wiring.recipe.kept]
        x = (jnp.concatenate([signal.values for signal in kept]) - centre) * gain
        known = ~jnp.isnan(x) & begun
        x = jnp.where(known, x, 0)
        if kind == "robust":
            x = jnp.arcsinh(x)
        elif kind == "quantile":
            x = _rank(x, scaling.knots, channels)
        x = jnp.where(known, x.clip(-limit, limit), 0)
        if window:
            state = pushed(state[0], x), pushed(state[1], begun.astype(jnp.float32))
            x = shares @ state[0] / jnp.maximum(shares @ state[1], 1)
        flags = jnp.stack([signal.missing for signal in kept]).astype(jnp.float32)
        return state, jnp.concatenate([x, flags]) if settings.mark_missing else x

    empty = np.zeros((window, sum(channels)), np.float32), np.zeros(window, np.float32)
    return Stage(empty if window else (), advance)


def _rank(x: jax.Array, knots: Any, channels: tuple[int, ...]) -> jax.Array:
    """Interpolation in each signal's own table, by a bisection of fixed length."""
    tables = list(map(rank_table, knots))
    size = 1 << (max(len(at) for at, _ in tables) - 1).bit_length()
    at, rank, slope = (np.full((len(tables), size), fill) for fill in (np.inf, 0.0, 0.0))
    for row, (places, ranks) in enumerate(tables):
        at[row, : len(places)], rank[row, : len(places)] = places, ranks
        slope[row, : len(places) - 1] = np.diff(ranks) / np.diff(places)
    low, high = np.repeat([places[[0, -1]] for places, _ in tables], channels, axis=0).T
    x = x.astype(jnp.float64).clip(low, high)
    index = jnp.asarray(np.repeat(np.arange(len(tables)) * size, channels), jnp.int32)

    def look(table: np.ndarray, index: jax.Array) -> jax.Array:
        return jnp.take(table.ravel(), index, mode="clip")

    while size := size // 2:
        index = jnp.where(look(at, index + size) <= x, index + size, index)
    return (look(rank, index) + look(slope, index) * (x - look(at, index))).astype(jnp.float32)


def predictor_step(wiring: StepSpec) -> Step:
    design, objective = wiring.design, wiring.design.objective
    signals, inputs = signals_stage(wiring), inputs_stage(wiring)
    model, rule = _model_stage(wiring.predictor), _rule_stage(wiring)
    risks = 1 if design.model.is_baseline else len(objective.horizons)
    chosen = 0 if design.model.is_baseline else objective.horizons.index(objective.warning)
    ports = output_ports(design)

    def function(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        time, after = given["time"], {}
        after["signals"], (held, begun) = signals.advance(
            state["signals"], time, given["sample"], given["age"]
        )
        with jax.named_scope("normalisation"):
            after["inputs"], x = inputs.advance(state["inputs"], held, begun)
        with (
            jax.named_scope("the model"),
            jax.enable_x64(False),
            jax.default_matmul_precision("highest"),
        ):
            # Until the shot has begun, every step is a first one.
            after["model"], readings = model.advance(state["model"], x, ~state["signals"]["begun"])
        with jax.named_scope("the alarm rule"):
            after["rule"], (score, alarm) = rule.advance(
                state["rule"], readings[chosen], held, time, begun
            )
        outputs = {"score": score, "alarm": alarm, "begun": begun}
        outputs |= {"within": readings[:risks], "causes": readings[risks:]}
        return after, {port.name: outputs[port.name] for port in ports}

    stages = {"signals": signals, "inputs": inputs, "model": model, "rule": rule}
    return Step(
        function,
        {name: stage.state for name, stage in stages.items()},
        input_ports(wiring),
        ports,
        describe(wiring),
        {"period": design.recipe.dt, "threshold": wiring.predictor.threshold, "unarmed": UNARMED},
        fading=("model",),
    )


def _model_stage(predictor: Predictor) -> Stage:
    design, weights = predictor.design, predictor.weights
    if design.model.is_baseline:
        from frnn.models.baselines.step import baseline_stage  # loads scikit-learn

        return baseline_stage(design.task, weights)
    blueprint = design.blueprint(RnnBackend())

    def advance(state: Any, x: jax.Array, first: jax.Array) -> tuple[Any, jax.Array]:
        own = jax.tree.map(jnp.asarray, dict(weights))
        state, outputs = blueprint.apply(own, state, x[None, None], first[None, None])
        return state, design.objective.readings(outputs).mean(axis=0)[0, 0]

    return Stage(
        jax.device_get(jax.jit(blueprint.init_state, static_argnums=1)(weights, 1)), advance
    )


def _rule_stage(wiring: StepSpec) -> Stage:
    """`apply_rule` and `alarmed`, a step at a time."""
    rule, unarmed = wiring.design.alarm, np.float32(UNARMED)
    steps = persistence_steps(rule, wiring.recipe.dt)

    def advance(
        state: Any, score: jax.Array, held: dict[str, Held], time: jax.Array, armed: jax.Array
    ) -> tuple[Any, Any]:
        if rule.arm_time is not None:
            armed &= time >= rule.arm_time - TIME_TOLERANCE
        if rule.arm_signal is not None and rule.arm_level is not None:
            armed &= abs(held[rule.arm_signal].values[0]) >= np.float32(rule.arm_level)
        score, recent = jnp.where(armed, score, unarmed), state["recent"]
        if steps:
            oldest, recent = recent[0], pushed(recent, score)
            score = jnp.minimum(oldest, recent.min() + np.float32(rule.hysteresis))
        alarm = state["alarm"] | (score.astype(jnp.float64) > wiring.predictor.threshold)
        return {"recent": recent, "alarm": alarm}, (score, alarm)

    return Stage({"recent": np.full(steps, unarmed), "alarm": np.False_}, advance)
