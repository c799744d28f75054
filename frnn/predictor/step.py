"""A predictor as one step, from a raw sample to the alarm: the chain of its stages.

Each stage is the one-step form of a transform, and is defined beside the whole-shot form. Signals
that are treated alike go side by side in one vector, which keeps the exported step short.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.evaluate.rules import UNARMED
from frnn.models.model import make_model
from frnn.predictor.ports import StepSpec, describe, input_ports, output_ports
from frnn.preprocess.calibrate import calibrate_step
from frnn.preprocess.derive import Op, make_op
from frnn.preprocess.prepare import window_stage
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.preprocess.resample import hold_stage
from frnn.primitives.step import Array, Arrays, Held, Stage, Step

Signals = dict[str, SignalRecipe]


def predictor_step(step_spec: StepSpec) -> Step:
    predictor, spec, recipe = step_spec.predictor, step_spec.spec, step_spec.recipe
    model = make_model(spec)
    stages = {
        "window": window_stage(jnp, recipe.window, step_spec.machine, step_spec.places),
        "measured": hold_stage(jnp, step_spec.measured, recipe.dt, step_spec.delay),
        "derived": _derived_stage(recipe),
        "inputs": spec.normaliser.stage(jnp, step_spec.machine),
        "model": model.stage(predictor.weights),
        "alarm": predictor.alarm.stage(jnp),
    }
    ports = output_ports(model.outputs)

    def function(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        time, after = given["time"], {}

        def advance(stage: str, *inputs: Any) -> Any:
            after[stage], result = stages[stage].advance(state[stage], *inputs)
            return result

        with jax.named_scope("calibration and zero-order hold"):
            sample = calibrate_step(jnp, given["sample"], step_spec.measured.values())
            begun, first = advance("window", sample)
            held = advance("measured", time, sample, given["age"])
        held = advance("derived", time, held, begun)
        with jax.named_scope("normalisation"):
            x = advance("inputs", [held[name] for name in recipe.kept], begun)
        with (
            jax.named_scope("the model"),
            jax.enable_x64(False),
            jax.default_matmul_precision("highest"),
        ):
            score, within, causes = model.outputs.split(advance("model", x, first))
        with jax.named_scope("the alarm"):
            score, alarm = advance("alarm", score, time, held, begun)
        found = {"score": score, "alarm": alarm, "begun": begun, "within": within, "causes": causes}
        return after, {port.name: found[port.name] for port in ports}

    return Step(
        function,
        {name: stage.state for name, stage in stages.items()},
        input_ports(step_spec),
        ports,
        describe(step_spec),
        {"period": recipe.dt, "threshold": predictor.threshold, "unarmed": UNARMED},
        fading=("model",),
    )


def _derived_stage(recipe: ResolvedRecipe) -> Stage:
    """Takes the time, the `Held` signals and whether the shot has begun. Adds the derived ones."""
    stages = [_group_stage(op, signals) for op, signals in _groups(recipe)]

    def advance(state: Any, time: Array, held: dict[str, Held], begun: Array) -> tuple[Any, Any]:
        after = []
        for stage, before in zip(stages, state, strict=True):
            own, derived = stage.advance(before, time, held, begun)
            held = held | derived
            after.append(own)
        return after, held

    return Stage([stage.state for stage in stages], advance)


def _groups(recipe: ResolvedRecipe) -> list[tuple[Op, Signals]]:
    """The derived signals, each after its operands, and together where one formula serves."""
    done = {name for name, signal in recipe.signals.items() if not signal.derive}
    groups: list[tuple[Op, Signals]] = []
    while len(done) < len(recipe.signals):
        ready: dict[object, tuple[Op, Signals]] = {}
        for name, signal in recipe.signals.items():
            if name not in done and signal.derive and done.issuperset(signal.derive.of):
                op = make_op(signal.derive, recipe.dt)
                formula = signal.derive.but(of=(), over=None), len(signal.derive.of), op.steps
                ready.setdefault(formula, (op, {}))[1][name] = signal
        assert ready, "a resolved recipe has no circle of derivations"
        for op, signals in ready.values():
            groups.append((op, signals))
            done.update(signals)
    return groups


def _group_stage(op: Op, signals: Signals) -> Stage:
    """Derives, calibrates and holds a group of signals. It sees nothing from before the shot."""
    sizes = [signal.channels or 1 for signal in signals.values()]
    operand_names = [signal.derive.of for signal in signals.values() if signal.derive]
    formula, hold = op.stage(jnp, sum(sizes)), hold_stage(jnp, signals, op.dt, delay=True)

    def side_by_side(parts: list[Array]) -> Array:
        return jnp.concatenate(list(map(jnp.broadcast_to, parts, sizes)))

    @jax.named_scope("derived: " + ", ".join(signals).replace("/", " "))
    def advance(state: Any, time: Array, held: dict[str, Held], begun: Array) -> tuple[Any, Any]:
        operands, missing = [], np.False_
        for names in zip(*operand_names, strict=True):
            values = side_by_side([held[name].values for name in names])
            operands.append(jnp.where(begun, values, np.float32("nan")))
            missing = missing | side_by_side([held[name].missing for name in names])
        past, values = formula.advance(state[0], jnp.where(begun, time, np.nan), *operands)
        values = calibrate_step(jnp, jnp.where(missing, np.nan, values), signals.values())
        after, derived = hold.advance(state[1], time, values, jnp.zeros(len(signals)))
        return (past, after), derived

    return Stage((formula.state, hold.state), advance)
