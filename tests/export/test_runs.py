"""Trained runs stream, replay and export to what `predict` gives."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.models.settings import BASELINES, NETWORKS
from frnn.preprocess.store import Store
from tests import synthetic
from tests.export.building import SANITISED, differences, fed, passes, routes, streamed

ROOT = Path(__file__).parents[2]


def damaged(table, signals):
    """With gaps, infinities, huge values, and a signal that one shot lacks."""
    table, random = table.astype(dict.fromkeys(signals, float)), np.random.default_rng(0)
    for name in signals:
        hit = random.random(len(table)) < 0.1
        table.loc[hit, name] = random.choice([np.nan, np.nan, np.inf, -np.inf, 3e38], hit.sum())
    table.loc[table.shot == table.shot.iloc[0], signals[0]] = np.nan
    return table


def assert_replays(run, shot, source, overrides=()):
    predicted = run.predict(source, overrides)
    expected = predicted[predicted.shot == shot].reset_index(drop=True)
    found = run.replay(shot, source, overrides)
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=0)


def test_every_route_equals_predict_through_gaps_and_infinities(run, tmp_path):
    table = damaged(synthetic.table(6, seed=1), ["n_e", "ip", "mode"])
    assert run.predict(table).groupby("shot").alarm.any().nunique() == 2
    differences(run, table, routes(run, tmp_path))


def test_a_sample_may_be_named_and_partial(run):
    stream = run.stream()
    assert [signal.name for signal in stream.signals] == ["ip", "n_e", "mode"]
    assert "every 10 ms" in repr(stream)
    whole = stream.step(0.0, [8e5, np.nan, 1.0])
    stream.reset()
    assert stream.step(0.0, {"MODE": 1.0, "ip": 8e5}) == whole
    for sample, complaint in [
        ({"ne": 1}, "did you mean 'n_e'"),
        ([1, 2], "2 numbers where 3"),
        ({"ip": "high"}, "should be numbers"),
    ]:
        with pytest.raises(frnn.InputError, match=complaint):
            stream.step(0.01, sample)


def test_a_replay_follows_latency_windows_and_samples_between_steps(run):
    table = synthetic.table(2, seed=2)
    table = table.assign(time=0.7 * table.time + 0.003, ip=table.ip * (table.time > 0.05))
    keys = {"signals.mode.latency": 0.013, "signals.mode.max_age": 0.004, "window.threshold": 1e5}
    assert_replays(run, synthetic.FIRST_SHOT + 1, table.drop(columns="time_until_disrupt"), keys)


def test_the_command_replays_a_stored_shot(run, command):
    outcomes = run.outcomes("validation").dropna(subset="alarm_time")
    shot, time = outcomes.shot.iloc[0], outcomes.alarm_time.iloc[0]
    status, output, _ = command("replay", run.path, "--shot", shot)
    assert (status, f"alarm at {time:g} s" in output, output.count("<- alarm")) == (0, True, 1)
    rows = json.loads(command("replay", run.path, "--shot", shot, "--json")[1])
    stored = run.scores[run.scores.shot == shot]
    np.testing.assert_allclose([row["score"] for row in rows], stored.score, atol=1e-5)
    assert "has no shot 5" in command("replay", run.path, "--shot", 5)[2]
    status, output, _ = command("replay", run.path, "--shot", shot, "signals.mode.scale=0")
    assert (status, "no alarm" in output) == (0, True)


@pytest.mark.slow
def test_another_machine_gets_pooled_statistics_and_its_own_units(run, caplog):
    table = synthetic.table(1, seed=3)
    stream = run.stream({"signals.ip.scale": 1000}, machine="other")
    assert "pooled statistics" in caplog.text
    found = streamed(stream, next(fed(stream, table.assign(ip=table.ip / 1000))))
    np.testing.assert_allclose(found.score, run.predict(table).score, atol=1e-5)


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """Its recipe, which names no machine, is followed for a and c, and not for b or d."""
    folder, table = tmp_path_factory.mktemp("joined"), synthetic.table(120)
    for machine, own in table.groupby(np.array(list("abcd"))[table.shot // 2 % 4]):
        own.assign(machine=machine).to_csv(folder / f"{machine}.csv", index=False)
    (folder / "b.yaml").write_text("{source: b.csv, machine: b}")
    (folder / "d.yaml").write_text("{source: d.csv, adjust: {mode: {scale: 1}}}")
    others = [folder / name for name in ("b.yaml", "c.csv", "d.yaml")]
    keys = {"data.source": folder / "a.csv", "data.others": others, "out": folder / "run"}
    keys |= {"data.signals.mode.scale": 1000, "data.window.threshold": 1e5}
    return frnn.fit({"model": {"type": "threshold"}}, keys, quiet=True)


def assert_streams_as_trained(run, stream, machine):
    scores, table = run.scores[run.scores.machine == machine], synthetic.table(120)
    scores = scores[scores.shot == scores.shot.iloc[0]]
    [inputs] = fed(stream, table[table.shot == scores.shot.iloc[0]])
    found = streamed(stream, inputs).score[: len(scores)]
    np.testing.assert_allclose(found, scores.score, atol=1e-5)


def test_the_first_recipe_serves_the_machines_that_it_was_followed_for(joined, caplog):
    scaled = {name: "by 1000" in repr(joined.stream(machine=name)) for name in "abcd"}
    assert scaled == {"a": True, "b": False, "c": True, "d": False}
    assert "MAY BE WRONG" not in caplog.text
    assert re.findall(r"if '(.)' had a scale", caplog.text) == ["b", "d"]
    for machine in "ab":
        assert_streams_as_trained(joined, joined.stream(machine=machine), machine)
    predicted = joined.predict(joined.path.with_name("a.csv"), {"machine": "a"})
    trained = joined.scores.query("machine == 'a'").sort_values(["shot", "time"])
    np.testing.assert_allclose(predicted.score, trained.score, atol=1e-5)


def test_a_run_on_a_joined_store_warns_whom_it_lends_its_recipe(joined, tmp_path, caplog):
    keys = {"data.source": joined.path / "store.h5", "out": tmp_path}
    run = frnn.fit({"model": {"type": "threshold"}}, keys, quiet=True)
    assert all("by 1000" in repr(run.stream(machine=name)) for name in "ab")
    assert re.findall("MAY BE WRONG.* '(.)' gets the first", caplog.text) == ["b"]


def test_a_run_that_does_not_say_whose_recipe_it_has_warns_and_exports(joined, tmp_path, caplog):
    run = frnn.load_run(shutil.copytree(joined.path, tmp_path / "run"))
    (run.path / "home.json").unlink()
    assert run.export(tmp_path / "c", machine="a").exists()
    assert re.search("MAY BE WRONG.* does not record whether 'a'", caplog.text)

    # Each remedy that the warning offers gives the scores of training, on its own machine.
    remedies = re.search("overrides (.*); if .* are (.*)", caplog.text).groups()
    assert_streams_as_trained(run, run.stream(machine="b"), "b")
    for machine, remedy in zip("ab", remedies, strict=True):
        caplog.clear()
        stream = run.stream(remedy.split(), machine=machine)
        assert not caplog.text
        assert_streams_as_trained(run, stream, machine)
    run.stream(machine="new")
    assert "signals.mode.scale=1000.0, window may be another machine's" in caplog.text
    frnn.fit(run.path / "config.yaml", quiet=True)
    assert "by 1000" in repr(run.stream(machine="a"))


@pytest.mark.slow
def test_a_further_source_gives_its_own_recipe_to_a_stream(tmp_path, caplog):
    table, recipe = synthetic.table(), tmp_path / "b.yaml"
    for machine, own in table.groupby(np.where(table.shot % 4 < 2, "a", "b")):
        own.to_csv(tmp_path / f"{machine}.csv", index=False)
    recipe.write_text("{source: b.csv, machine: b, adjust: {mode: {scale: 1000}}}")
    keys = {"data.source": tmp_path / "a.csv", "data.machine": "a", "data.others": recipe}
    run = frnn.fit({"model": {"type": "threshold"}, "out": tmp_path / "run"}, keys, quiet=True)
    assert "multiplied inside by 1000" in repr(run.stream({"source": recipe}))
    assert "source=FILE" not in caplog.text
    run.stream(machine="b")
    assert "source=FILE" in caplog.text


@pytest.mark.slow
def test_each_machine_has_its_own_statistics(tmp_path):
    table = synthetic.table()
    table["machine"] = np.where(table.shot % 4 < 2, "big", "small")
    table.loc[table.machine == "small", "ip"] /= 3
    table.to_csv(tmp_path / "two.csv", index=False)
    keys = {"data.source": tmp_path / "two.csv", "out": tmp_path / "run"}
    run = frnn.fit(synthetic.TINY, keys, quiet=True)
    with pytest.raises(frnn.InputError, match="name one as the machine"):
        run.stream()
    for machine, own in table.groupby("machine"):
        differences(run, own, routes(run, tmp_path / machine, machine=machine), machine=machine)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/released/v1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    (folder / "shots.h5").unlink()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("model", [*BASELINES, *NETWORKS])
def test_released_runs_export_without_their_store(released, model, tmp_path):
    run, table = frnn.load_run(released / model), pd.read_parquet(released / "shots.parquet")
    table = table[table.shot.isin(table.shot.unique()[:6])]
    if model == "neighbours":
        stream = run.stream(delay=True)  # their recipe gives the current a latency
        differences(run, table, {"stream": lambda inputs: streamed(stream, inputs)})
        with pytest.raises(frnn.InputError, match="cannot be exported"):
            run.export(tmp_path)
    else:
        differences(run, table, routes(run, tmp_path, delay=True))


@pytest.mark.slow
def test_simulated_shots_with_profiles(tmp_path):
    """The default network, 2 x 200."""
    store = frnn.simulate(30, tmp_path / "shots.h5", dt=0.01)
    keys = {"data.source": store, "out": tmp_path / "run", "training.epochs": 2}
    run = frnn.fit({"training": {"batch": 4}}, keys, quiet=True)
    with Store(store) as opened:
        shots, layout = [opened.read(entry) for entry in opened.entries], opened.recipe.layout
    assert max(signal.channels for signal in layout) == 32
    table = pd.concat(
        pd.DataFrame(
            {"shot": shot.id.number, "time": shot.time}
            | {
                signal.name: list(np.where(missing[:, None], np.nan, values))
                for signal, values, missing in shot.by_signal(layout)
            }
        )
        for shot in shots
    )
    differences(run, table, routes(run, tmp_path / "out"), source=store)
    assert_replays(run, shots[3].id.number, store)
    passes(tmp_path / "out", "-B", f"OPTIMISE={SANITISED}")


@pytest.mark.slow
def test_a_replay_has_the_horizons_and_the_cause(tmp_path):
    store = frnn.simulate(30, tmp_path / "shots.h5", dt=0.02, profiles=False)
    keys = {"data.source": store, "out": tmp_path / "run", "training.epochs": 1}
    keys |= {"target.type": "hazard", "target.cause_weight": 1}
    run = frnn.fit(synthetic.TINY, keys, quiet=True)
    predicted = run.predict(store)
    assert {"within_200ms", "cause"} <= set(predicted)
    assert_replays(run, predicted.shot.iloc[-1], store)


@pytest.mark.slow
def test_real_mast_shots(real_data, tmp_path):
    source = real_data / "mast/shots.parquet"
    keys = {"data.source": source, "out": tmp_path / "run", "training.epochs": 2}
    run, table = frnn.fit(ROOT / "conf/mast.yaml", keys, quiet=True), pd.read_parquet(source)
    table, ways = table.drop(columns="time_until_disrupt"), routes(run, tmp_path / "out")
    differences(run, table, ways)
    some = table[table.shot.isin(table.shot.unique()[:40])]
    differences(run, damaged(some, [signal.name for signal in run.stream().signals][::-1]), ways)
    assert_replays(run, table.shot.iloc[0], some)
    assert len(run.replay(table.shot.iloc[0])) > 10
    passes(tmp_path / "out", "-B", f"OPTIMISE={SANITISED}")
    if shutil.which("clang"):
        passes(tmp_path / "out", "-B", "CC=clang")
