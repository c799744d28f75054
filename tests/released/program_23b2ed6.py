"""A user's program over the whole public API of 23b2ed6, which must run unchanged ever after.

It writes into the working folder, and needs the sweep, onnx and gym extras. Never edit it to
suit a later version. All its shots are made up or simulated.
"""

from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import xarray as xr
from flax import nnx
from matplotlib.figure import Figure

import frnn
from frnn import plant

TINY = {
    "data": {"source": "shots.h5", "split": {"by": "date"}},
    "model": {"layers": 1, "width": 4},
    "optimiser": {"learning_rate": 0.03},
    "training": {"epochs": 1, "batch": 2, "length": 16},
    "alarm": {"max_warning": 0.2, "false_alarms": 0.2},
}
AREAS = ["auc", "strict_auc", "tpr_at_5pct_fpr"]
AS_IT_IS = {"signals.ip.scale": 1}


class Leaky(frnn.Network):
    def __init__(self, spec: frnn.NetworkSpec, rngs: nnx.Rngs):
        assert isinstance(spec, frnn.NetworkSpec)
        assert (spec.width, spec.layers, spec.dropout, spec.forget_bias) == (4, 1, 0.1, 1)
        assert (spec.loop.kind, spec.loop.dtype) == ("scan", spec.dtype)
        self.linear = nnx.Linear(spec.features, spec.width, dtype=spec.dtype, rngs=rngs)
        self.spec, self.keep = spec, spec.options.get("keep", 0.9)
        assert self.keep == 0.5

    def init_state(self, batch):
        return jnp.zeros((batch, self.spec.width))

    def __call__(self, state, x, reset, key=None):
        def step(h, now):
            drive, reset = now
            h = self.keep * jnp.where(reset[:, None], 0, h) + jnp.tanh(drive)
            return h, h

        state, y = jax.lax.scan(step, state, (self.linear(x), reset))
        return state, self.spec.drop(x=y, key=key, layer=0)


def has(thing, names):
    """Of the keys of a mapping, or the columns of a table."""
    lacking = set(names.split() if isinstance(names, str) else names) - set(thing)
    assert not lacking, lacking


def has_attributes(thing, names):
    has(dir(thing), names)


def made_up(shots=30):
    rng, time = np.random.default_rng(0), np.arange(32) * 0.01
    frames = []
    for shot in range(shots):
        lead = time[-1] - time if shot % 2 else np.full(len(time), np.nan)
        growth = np.nan_to_num(np.clip(1 - lead / 0.15, 0, 1))
        signals = {"ip": rng.normal(8e5, 1e4, 32), "mode": rng.normal(0, 1, 32) + 6 * growth}
        frames.append(
            pd.DataFrame({"shot": shot, "time": time, "time_until_disrupt": lead} | signals)
        )
    return pd.concat(frames, ignore_index=True)


def sources(table):
    store = frnn.make_store(source=table, out="shots.h5", overrides={"machine": "mine"})
    assert store == Path("shots.h5")
    table.to_csv("shots.csv", index=False)
    summary = frnn.inspect(source="shots.csv", overrides=["dt=0.01"], write_recipe="mine.yaml")
    has(summary, "shots disruptive unlabelled signals")
    assert frnn.inspect(frnn.make_store("mine.yaml", Path("again.h5")))["shots"] == 30
    audit = frnn.audit_source(source=store, overrides={"alarm.max_warning": 0.2})
    has(audit, "findings coverage exclusions")

    time, ones = np.arange(10) * 0.01, np.ones(10)
    shot = {"time": time, "ip [kA]": ones, "te": np.ones((10, 4)), "t_disrupt": 0.09}
    dataset = xr.Dataset({"ip": (("shot", "time"), [ones])}, {"shot": [1], "time": time})
    records = table[table.shot == 1].to_records(index=False)
    for source in ({1: shot}, {("mast", 1): shot}, shot | {"shot": 1}, dataset, records):
        assert frnn.inspect(source)["shots"] == 1

    try:
        frnn.load_run("nowhere")
    except frnn.InputError:
        pass
    else:
        raise AssertionError("bad input raises InputError")


def results(run):
    assert isinstance(run, frnn.Run)
    assert (run.path.name, run.report.is_file()) == ("run", True)
    has(run.metrics, "threshold validation test epochs best_epoch simulated hardware findings")
    has(run.metrics["test"], [*AREAS, "tpr", "strict_tpr", "fpr", "disruptive", "clean"])
    assert run.threshold == run.metrics["threshold"] == frnn.load_run(path="run").threshold
    has(run.history, "epoch train_loss validation_loss validation_auc validation_strict_auc")
    has(run.scores, "machine shot time score split")
    assert run.describe() in repr(run)
    has(run.roc(split="validation"), "threshold fpr tpr strict_tpr")
    has(run.outcomes(split="test"), "machine shot outcome alarm_time warning_time cause")
    keys = {"false_alarms": 0.3, "detection": 0.9, "confidence": 0.9, "miss_cost": 5}
    has(run.operating_point(tune="detection", **keys), "threshold validation test")
    for name in ("roc", "warning", "auc_by_warning", "reliability", "loss", "areas"):
        assert isinstance(run.figure(name=name, split="test"), Figure)
    assert isinstance(run.shot_figure(1), Figure)
    assert isinstance(run.shot_figure(shot="mine:1", source="shots.h5", overrides=()), Figure)


def predictions(run, table):
    predicted = run.predict(source=table, overrides=AS_IT_IS)
    assert list(predicted)[:4] == ["shot", "time", "score", "alarm"]
    has(predicted, "within_50ms")
    has(run.evaluate(), "threshold simulated validation test")
    judged = run.evaluate(source="shots.h5", overrides=AS_IT_IS, report="judged.html")
    has(judged, "evaluated seen")
    assert "evaluated" in run.describe(metrics=judged)
    assert Path("judged.html").is_file()
    has(run.explain(), "signal auc_loss auc_loss_low auc_loss_high strict_auc_loss")
    why = run.explain(source="shots.h5", overrides=AS_IT_IS, shot=1, out=["why.csv", "why.svg"])
    has(why, "signal drop since time score alarm")
    assert Path("why.csv").is_file()
    return predicted[predicted.shot == 1]


def deployment(run, shot, expected):
    stream = run.stream(overrides=AS_IT_IS, machine="mine", delay=True)
    layout = [(signal.name, signal.unit, signal.channels) for signal in stream.signals]
    assert layout == [("ip", "", 1), ("mode", "", 1)]
    assert (stream.period, stream.threshold) == (0.01, run.threshold)
    assert "mode" in str(stream)
    readings = [
        stream.step(time=row.time, sample={"ip": row.ip, "mode": row.mode}, age={"ip": 0})
        for row in shot.itertuples()
    ]
    np.testing.assert_allclose([one.score for one in readings], expected.score, atol=1e-4)
    stream.reset()
    samples = shot[["ip", "mode"]].to_numpy()
    score, alarm, begun, extras = first = stream.step(0, samples[0])
    assert (score, alarm, begun) == (readings[0].score, first.alarm, first.begun)
    has(extras, first.extras)
    has(extras, "within_50ms")

    for replayed in (run.replay(1), run.replay(shot=1, source="shots.h5", overrides=AS_IT_IS)):
        np.testing.assert_allclose(replayed.score, expected.score, atol=1e-4)

    assert run.export("exported") == Path("exported/frnn.h")
    model = run.export(
        out="exported", overrides=AS_IT_IS, format="onnx", name="mine", machine="mine", delay=True
    )
    assert model == Path("exported/mine.onnx")
    session = onnxruntime.InferenceSession(model)
    ports = {port.name: port.shape for port in session.get_inputs()}
    inputs = {name: np.zeros(ports[name]) for name in ("time", "age", "state")}
    outputs = session.run(["score", "alarm", "next_state"], inputs | {"sample": samples[0]})
    np.testing.assert_allclose(outputs[0], score, atol=1e-4)
    has(session.get_modelmeta().custom_metadata_map, "version period threshold unarmed")


def analysis(run):
    keys = ["model.type=neighbours", "model.baseline.neighbours=5", "out=neighbours"]
    near = frnn.fit(TINY, keys, quiet=True)
    similar = near.similar(shot=1, time=0.2, count=3, source="shots.h5", overrides=AS_IT_IS)
    has(similar, "machine shot time time_until_disrupt distance")
    assert len(similar) == 3

    files = [f"compared.{suffix}" for suffix in ("csv", "md", "png")]
    table = frnn.compare(run, "neighbours", out=files)
    assert all(Path(file).is_file() for file in files)
    figures = [*AREAS, "tpr", "fpr", *(f"{name}_difference" for name in AREAS)]
    has(table, "name runs simulated disruptive clean")
    has(table, [name + end for name in figures for end in ("", "_low", "_high")])

    keys = {"model.type": "threshold", "out": "crossval", "data.split.by": "blocks"}
    keys |= {"data.split.block": 2, "data.split.validation": 0.4}
    summary = frnn.crossval(config=TINY, overrides=keys, folds=2, seeds=1, quiet=True)
    has(summary, "version folds seeds simulated validation test findings runs")
    has(summary["test"], [*AREAS, *(f"{name}_interval" for name in AREAS), "tpr", "fpr"])


def sweep():
    config = {"base": TINY, "set": {"model.type": "threshold"}, "space": {"seed": [1]}}
    result = frnn.run_sweep(config=config, overrides={"out": "sweep", "workers": 1}, quiet=True)
    has(result.table, "rank trial state value auc strict_auc seed best_epoch epochs seconds cause")
    assert result.table.state.tolist() == ["complete"]
    assert (result.path.name, result.best.name) == ("sweep", "best.yaml")
    assert all(result.figures[name].is_file() for name in ("history", "parameters", "curves"))


def simulator():
    store = frnn.simulate(
        shots=2, out="simulated.h5", machine="small", seed=1, dt=0.05, profiles=False
    )
    assert frnn.inspect(store)["shots"] == 2
    (shot,) = plant.simulate(shots=1, machine="small", seed=1, dt=0.05, profile_points=0)
    assert (shot.id.machine, shot.label.cause in plant.CAUSES) == ("simulated-small", True)
    has_attributes(shot.label, "disruption cause")
    has_attributes(shot.series["ip"], "time values unit")
    assert plant.TICK == 0.002
    assert plant.CAUSES == ("", "density limit", "locked mode", "beta limit", "impurity radiation")
    has(plant.MACHINES, "large small")
    has(plant.UNITS, "ip dens lm pin pradtot energy energydt li q95 etemp_profile edens_profile")
    # Traced for their shapes alone, which compiles nothing.
    proximity, seen, measured = jax.eval_shape(one_step, jax.random.key(0))
    assert proximity.shape == (4,)
    assert seen["etemp_profile"].shape == measured["edens_profile"].shape == (8,)


def one_step(key):
    machine = plant.MACHINES["large"]
    params = plant.draw_parameters(machine=machine, key=key)
    programme = plant.draw_programme(params=params, key=key)
    action = plant.programmed_action(programme=programme, time=jnp.float32(0))
    action = plant.Action(current=action.current, gas=action.gas, heating=action.heating)
    state = plant.initial_state(params=params, action=action)
    state = plant.step(params=params, state=state, action=action, key=key, dt=plant.TICK)
    states = plant.discharge(params=params, programme=programme, keys=jax.random.split(key, 3))
    assert states.cause.shape == (3,)

    kinds = plant.Machine, plant.Parameters, plant.Programme, plant.State
    assert all(map(isinstance, (machine, params, programme, state), kinds))
    has_attributes(machine, "major_radius minor_radius elongation max_field max_heating")
    has_attributes(machine, "particle_time cooling_time resistive_time wall_time")
    has_attributes(params, "machine field_share h_factor fuelling sputtering peaking error_field")
    has_attributes(params, "density_limit beta_limit tearing_stability locking_width")
    has_attributes(programme, "duration ramp_up ramp_down step_time flat_top after_step")
    has_attributes(state, "current heating density energy impurity inductance cold_edge cold_core")
    has_attributes(state, "island rotation kink upsets cause")
    return (
        plant.proximity(params=params, state=state),
        plant.observe(params=params, state=state, profile_points=8),
        plant.measure(params=params, state=state, key=key, profile_points=8),
    )


def gym():
    env = gymnasium.make(
        "frnn.control.gym:Tokamak-v0", config={"machine": "small"}, overrides=["limits.delay=0"]
    )
    assert (env.observation_space.shape, env.action_space.shape) == ((38,), (3,))
    observation, info = env.reset(seed=0)
    observation, reward, over, truncated, info = env.step([0, -0.3, 0])
    assert observation in env.observation_space
    assert (type(reward), over, truncated, info["cause"]) == (float, False, False, "")
    has(info, "time signals")


def main():
    table = made_up()
    sources(table)
    own = {"model.type": f"{__name__}:Leaky", "model.options.keep": 0.5, "target.type": "hazard"}
    run = frnn.fit(config=TINY, overrides=own | {"out": "run"}, quiet=True)
    assert frnn.fit("run/config.yaml").threshold == run.threshold
    results(run)
    deployment(run, table[table.shot == 1], predictions(run, table))
    analysis(run)
    sweep()
    simulator()
    gym()


if __name__ == "__main__":
    main()
