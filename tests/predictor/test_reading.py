"""Each machine of a run is read as it was in training, whatever form its shots come in."""

import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.primitives.shot import ShotId, among
from tests import synthetic

TABLE = synthetic.table(120)
OWNER = np.array(["JET", "C-Mod", "small"])[TABLE.shot // 2 % 3]
THRESHOLD = {"model": {"type": "threshold"}}


def as_recorded(machine):
    """JET and the small machine record `mode` a thousand times smaller, and C-Mod renames it."""
    own = TABLE[machine == OWNER].assign(machine=machine)
    if machine != "C-Mod":
        return own.assign(mode=own["mode"] / 1000)
    own = own.assign(time=own.time * 1000, time_until_disrupt=own.time_until_disrupt * 1000)
    return own.assign(mode=-own["mode"]).rename(columns={"mode": "br"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    for machine in set(OWNER):
        as_recorded(machine).to_csv(folder / f"{machine}.csv", index=False)
    signal = "{aliases: br, scale: -1, latency: 0.02}"
    (folder / "cmod.yaml").write_text(
        f"{{source: C-Mod.csv, machine: C-Mod, time_unit: ms, adjust: {{mode: {signal}}}}}"
    )
    return folder


@pytest.fixture(scope="module")
def joined(folder):
    """The small machine's plain table is read like the first source, and C-Mod's by its recipe."""
    data = {"source": folder / "JET.csv", "others": [folder / "cmod.yaml", folder / "small.csv"]}
    data["adjust"] = {"mode": {"scale": 1000}}
    return frnn.fit(THRESHOLD | {"data": data, "out": folder / "run"}, quiet=True)


def assert_as_trained(run, predicted, machine):
    trained = run.scores[run.scores.machine == machine].sort_values(["shot", "time"])
    np.testing.assert_allclose(predicted.time, trained.time)
    np.testing.assert_allclose(predicted.score, trained.score, atol=1e-5)


@pytest.mark.parametrize("machine", ["JET", "C-Mod", "small"])
def test_a_table_and_a_store_of_any_machine_score_as_in_training(joined, machine, tmp_path, caplog):
    table = as_recorded(machine)
    respelt = machine.swapcase().replace("-", "")
    time_unit = {"time_unit": "ms"} if machine == "C-Mod" else {}
    for source, keys in [
        (table, {}),
        (table.assign(machine=respelt), {}),
        (table.drop(columns="machine"), {"machine": respelt}),
        (frnn.make_store(table, tmp_path / "plain.h5", time_unit), {}),
    ]:
        assert_as_trained(joined, joined.predict(source, keys), machine)
    assert not caplog.text


def test_a_store_of_all_machines_is_read_shot_by_shot_and_passes_their_recipes_on(
    joined, tmp_path, caplog
):
    keys = {"data.source": joined.path / "store.h5", "data.signals": "mode", "out": tmp_path / "a"}
    same = frnn.fit(THRESHOLD, keys, quiet=True)
    longer = frnn.fit(THRESHOLD, keys | {"data.min_duration": 0.1, "out": tmp_path / "b"})
    caplog.clear()
    for run in joined, same, longer:
        for machine, rows in run.predict(joined.path / "store.h5").groupby("machine"):
            assert_as_trained(run, rows, machine)
            assert_as_trained(run, run.predict(as_recorded(machine)), machine)
    assert not caplog.text


def test_a_stream_has_the_recipe_of_its_machine(joined):
    assert "multiplied inside by 1000" in repr(joined.stream(machine="jet"))
    assert "multiplied inside by -1" in repr(joined.stream(machine="cmod", delay=True))
    with pytest.raises(frnn.InputError, match="name one as the machine"):
        joined.stream()


def test_a_new_machine_gets_no_other_machine_s_scale_by_any_route(joined, tmp_path, caplog):
    table = synthetic.table(2).assign(machine="new")
    store = frnn.make_store(table, tmp_path / "new.h5")
    pd.testing.assert_frame_equal(joined.predict(store), joined.predict(table))
    assert "multiplied" not in repr(joined.stream(machine="new"))
    assert caplog.text.count("signals.mode.scale=1000.0 may be another machine's") == 3
    assert "out of range" not in caplog.text


def test_shots_that_name_no_machine_are_not_taken_for_the_first_in_silence(joined, caplog):
    assert_as_trained(joined, joined.predict(as_recorded("JET").drop(columns="machine")), "JET")
    assert "name no machine, and are read like those of JET" in caplog.text


def test_one_table_of_machines_whose_clocks_differ_is_refused(joined):
    with pytest.raises(frnn.InputError, match="in different units; set time_unit"):
        joined.predict(
            as_recorded("JET").assign(machine=lambda t: np.where(t.shot % 2, "JET", "C-Mod"))
        )


def test_a_machine_that_was_read_in_two_ways_keeps_both(tmp_path, caplog):
    early, late = (TABLE[TABLE.shot % 4 // 2 == k].assign(machine="m") for k in (0, 1))
    early.to_csv(tmp_path / "early.csv", index=False)
    late.assign(mode=late["mode"] / 1000).to_csv(tmp_path / "late.csv", index=False)
    (tmp_path / "late.yaml").write_text("{source: late.csv, adjust: {mode: {scale: 1000}}}")
    data = {"source": tmp_path / "early.csv", "others": tmp_path / "late.yaml"}
    run = frnn.fit(THRESHOLD | {"data": data, "out": tmp_path / "run"}, quiet=True)
    caplog.clear()
    both = pd.concat([run.predict(tmp_path / name) for name in ("early.csv", "late.csv")])
    for predicted in both, run.predict(run.path / "store.h5"):
        assert_as_trained(run, predicted.sort_values(["shot", "time"]), "m")
    assert not caplog.text
    run.predict(late)
    assert "from several sources in different ways" in caplog.text


def test_a_store_that_cannot_give_what_its_table_gives_says_so(run, tmp_path, caplog):
    table = synthetic.table(2)
    late = {"signals.mode.latency": 0.004}
    on_steps = frnn.make_store(table, tmp_path / "on.h5")
    pd.testing.assert_frame_equal(run.predict(on_steps, late), run.predict(table, late))
    assert not caplog.text

    between = frnn.make_store(table.assign(time=table.time + 0.003), tmp_path / "between.h5")
    run.predict(between)
    assert not caplog.text
    run.predict(between, late)
    assert "applying signals.mode.latency to it may give other values" in caplog.text

    run.predict(on_steps, {"window.threshold": 1})
    assert "applying window" not in caplog.text
    gappy = frnn.make_store(table.assign(ip=table.ip.mask(table.time > 0.2)), tmp_path / "gaps.h5")
    run.predict(gappy, {"window.threshold": 1})
    assert "applying window" in caplog.text

    run.predict(frnn.make_store(table, tmp_path / "cut.h5", late | {"window.threshold": 1}))
    assert "made with signals.mode.latency=0.004, its own window" in caplog.text


def test_a_time_unit_follows_its_file_and_is_not_lent_in_silence(tmp_path, caplog):
    early, late = (TABLE[TABLE.shot % 4 // 2 == k].assign(machine="m") for k in (0, 1))
    early = early.assign(time=early.time * 1000, time_until_disrupt=early.time_until_disrupt * 1000)
    early.to_csv(tmp_path / "early.csv", index=False)
    late.to_csv(tmp_path / "late.csv", index=False)
    (tmp_path / "late.yaml").write_text("{source: late.csv, time_unit: s}")
    data = {"source": tmp_path / "early.csv", "time_unit": "ms", "others": tmp_path / "late.yaml"}
    run = frnn.fit(THRESHOLD | {"data": data, "out": tmp_path / "run"}, quiet=True)
    caplog.clear()
    both = pd.concat([run.predict(tmp_path / name) for name in ("early.csv", "late.csv")])
    assert_as_trained(run, both.sort_values(["shot", "time"]), "m")
    assert not caplog.text
    run.predict(early)
    assert "from several sources in different ways" in caplog.text
    run.predict(early.assign(machine="new"))
    assert "its times are read in ms" in caplog.text


def test_a_threshold_that_is_set_holds_by_every_route(joined):
    run, table = frnn.load_run(joined.path), as_recorded("JET")
    assert run.threshold == run.metrics["threshold"]
    assert run.predict(table).alarm.any()
    run.threshold = 1e9
    assert not run.predict(table).alarm.any()
    assert run.stream(machine="JET").threshold == 1e9


def fit(tmp_path, out="run", **data):
    return frnn.fit(THRESHOLD | {"data": data, "out": tmp_path / out}, quiet=True)


@pytest.mark.parametrize("change", [{"scale": 0.5}, {"unit": "kA"}])
def test_a_store_s_window_follows_its_signal_to_another_scale(tmp_path, caplog, change):
    table = TABLE.assign(ip=TABLE.ip * np.minimum(TABLE.time / 0.1, 1), machine="m")
    table = table.rename(columns={"ip": "ip [A]"})
    store = frnn.make_store(table, tmp_path / "s.h5", {"window.threshold": 4.4e5})
    run = fit(tmp_path, source=store, adjust={"ip": change})
    caplog.clear()
    for source in table, store, run.path / "store.h5":
        assert_as_trained(run, run.predict(source), "m")
    level = "220000 A" if "scale" in change else "440 kA"
    assert level in repr(run.stream())
    assert level in repr(run.stream({"source": store}))
    assert not caplog.text


def test_a_store_that_is_made_again_keeps_two_ways_of_one_machine_apart(tmp_path, caplog):
    for k, latency in enumerate([0.03, 0]):
        TABLE[TABLE.shot % 4 // 2 == k].to_csv(tmp_path / f"{k}.csv", index=False)
        recipe = f"{{source: {k}.csv, machine: m, adjust: {{mode: {{latency: {latency}}}}}}}"
        (tmp_path / f"{k}.yaml").write_text(recipe)
    first = fit(tmp_path, "first", source=tmp_path / "0.yaml", others=tmp_path / "1.yaml")
    run = fit(tmp_path, source=first.path / "store.h5", min_duration=0.05)
    predicted = run.predict(run.path / "store.h5")
    assert_as_trained(run, predicted.sort_values(["shot", "time"]), "m")


def test_a_derived_signal_is_not_taken_in_silence_for_a_measured_one(run, tmp_path, caplog):
    signals = {"ip": {}, "n_e": {}, "raw": {"aliases": "mode", "keep": False}}
    signals["mode"] = {"derive": {"op": "mean", "of": "raw", "over": 0.05}}
    run.predict(frnn.make_store(synthetic.table(2), tmp_path / "s.h5", {"signals": signals}))
    assert "was made with signals.mode.derive" in caplog.text


def test_a_machine_s_spelling_does_not_matter_to_a_window_or_a_split(tmp_path):
    TABLE.assign(machine=OWNER).to_csv(tmp_path / "all.csv", index=False)
    window = {"threshold": {"jet": 1, "cmod": 1, "SMALL": 1}}
    run = fit(tmp_path, source=tmp_path / "all.csv", window=window, split={"test_machine": "cmod"})
    assert set(run.scores.query("split == 'test'").machine) == {"C-Mod"}


def test_two_spellings_in_a_join_are_named(tmp_path, caplog):
    for k, name in enumerate(["C-Mod", "cmod"]):
        TABLE[TABLE.shot % 4 // 2 == k].assign(machine=name).to_csv(
            tmp_path / f"{k}.csv", index=False
        )
    run = fit(tmp_path, source=tmp_path / "0.csv", others=tmp_path / "1.csv")
    run.predict(tmp_path / "1.csv")
    assert caplog.text.count("C-Mod, cmod count as different machines") == 2
    assert among([ShotId("cmod", 1), ShotId("jet", 1)], [ShotId("C-Mod", 1)]) == [("cmod", 1)]


def test_an_override_of_a_derived_signal_is_not_dropped_in_silence(shots_csv, tmp_path, caplog):
    run = fit(tmp_path, source=shots_csv, adjust={"t": {"derive": {"op": "time"}}})
    run.predict(synthetic.table(1), {"signals.t.scale": 2})
    assert "'t' is derived as in training" in caplog.text
