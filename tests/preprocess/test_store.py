import h5py
import numpy as np
import pytest

import frnn
from frnn.preprocess.pipeline import open_shots
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.store import Store, write_store
from frnn.preprocess.store_source import held_as_wanted
from tests import synthetic

SHAPED = {
    "ip": {"scale": -2, "latency": 0.02},
    "ratio": {"derive": {"op": "ratio", "of": ["n_e", "ip"]}},
}


def contents(path):
    with Store(path) as store:
        return [(entry.id, entry.label, entry.digest) for entry in store.entries]


@pytest.fixture
def gappy():
    table = synthetic.table(6)
    table.loc[np.random.default_rng(0).random(len(table)) < 0.3, "n_e"] = np.nan
    return table


def test_a_store_gives_back_the_shots_in_physical_units(tmp_path):
    table = synthetic.table(4)
    with Store(frnn.make_store(table, tmp_path / "s.h5"), ["mode", "n_e"]) as store:
        shot = store.read(store.entries[1])
    rows = table[table.shot == synthetic.FIRST_SHOT + 1]
    assert shot.id.number == synthetic.FIRST_SHOT + 1
    assert shot.label.disruption == pytest.approx(rows.time.max())
    np.testing.assert_allclose(shot.time, rows.time, atol=1e-12)
    np.testing.assert_array_equal(shot.values, rows[["mode", "n_e"]].astype(np.float32))


@pytest.mark.parametrize("fewest", [0, 10**6], ids=["in threads", "in turn"])
def test_work_on_many_shots_keeps_their_order(tmp_path, monkeypatch, fewest):
    monkeypatch.setattr("frnn.preprocess.store._VALUES_FOR_THREADS", fewest)
    with Store(frnn.make_store(synthetic.table(30), tmp_path / "s.h5")) as store:
        found = list(store.map(lambda shot: shot.id, store.entries[::-1]))
    assert found == [entry.id for entry in store.entries[::-1]]


def test_every_shot_left_out_is_recorded_with_its_reason(tmp_path):
    table = synthetic.table(4)
    table = table[(table.shot != synthetic.FIRST_SHOT) | (table.time < 0.015)]
    summary = frnn.inspect(frnn.make_store(table, tmp_path / "s.h5"))
    assert summary["shots"] == 3
    assert [(s["shot"], s["class"], s["reason"]) for s in summary["excluded"]] == [
        (synthetic.FIRST_SHOT, "clean", "too short")
    ]


def test_a_stray_time_is_refused_or_skipped_as_configured(tmp_path):
    table = synthetic.table(4)
    table.loc[0, "time"] = 1e9
    with pytest.raises(frnn.InputError, match=f"{synthetic.FIRST_SHOT}.*stray time"):
        frnn.make_store(table, tmp_path / "s.h5")
    assert not list(tmp_path.iterdir())
    store = frnn.make_store(table, tmp_path / "s.h5", ["unreadable=skip"])
    assert frnn.inspect(store)["excluded"][0]["reason"] == "unreadable"


@pytest.mark.parametrize("first", [{}, {"signals": SHAPED}], ids=["plain", "shaped"])
def test_a_recipe_gives_the_same_shots_through_a_store_as_from_the_table(tmp_path, gappy, first):
    direct = frnn.make_store(gappy, tmp_path / "direct.h5", {"signals": SHAPED})
    between = frnn.make_store(gappy, tmp_path / "between.h5", first)
    through = frnn.make_store(between, tmp_path / "through.h5", {"signals": SHAPED})
    assert contents(through) == contents(direct)
    with Store(through) as one, Store(direct) as other:
        assert one.recipe.signals == other.recipe.signals


def test_a_signal_is_never_delayed_or_scaled_twice(tmp_path, gappy):
    store = frnn.make_store(gappy, tmp_path / "s.h5", {"signals": SHAPED})
    with pytest.raises(frnn.InputError, match="'ip' already made by another recipe"):
        frnn.make_store(store, tmp_path / "t.h5", ["signals.ip.latency=0.03"])


def test_a_store_serves_as_it_is_only_if_it_follows_the_recipe(tmp_path, gappy):
    with Store(frnn.make_store(gappy, tmp_path / "s.h5", {"signals": SHAPED})) as store:

        def held(**keys):
            return held_as_wanted(store, Recipe(**keys))

        assert held(signals=["RATIO"]) == ["ratio"]
        assert held(**dict(store.recipe)) == ["ip", "ratio"]
        assert held(adjust={"ip": {"keep": False}}) == ["ratio"]
        assert not held(dt=0.02)
        assert not held(signals={"ip": {"absolute": True}})
        assert not held(signals=["n_e"])


def test_a_recipe_file_is_a_source_and_can_start_from_another(tmp_path, gappy):
    gappy.to_csv(tmp_path / "shots.csv", index=False)
    (tmp_path / "machine.yaml").write_text("machine: jet\nsignals: {ip: {scale: 2}, mode: }")
    (tmp_path / "mine").write_text("recipe: machine.yaml\nsource: shots.csv\ndt: 2e-2")
    with Store(frnn.make_store(tmp_path / "mine", tmp_path / "s.h5", ["signals=ip"])) as store:
        assert (store.recipe.dt, store.entries[0].id.machine) == (0.02, "jet")
        assert store.read(store.entries[0]).values[0].tolist() == [np.float32(2 * gappy.ip[0])]


def test_recipes_in_a_circle_are_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("source: a.yaml")
    with pytest.raises(frnn.InputError, match="circle"):
        frnn.inspect(tmp_path / "a.yaml")


def test_an_interrupted_write_leaves_the_earlier_store_and_nothing_else(tmp_path, gappy):
    path = frnn.make_store(gappy, tmp_path / "s.h5")
    before = path.read_bytes()

    def interrupted(shots):
        yield next(iter(shots))
        raise KeyboardInterrupt

    with open_shots(Recipe(), gappy) as prepared:
        parts = [(prepared.parts[0].recording, interrupted(prepared.shots))]
    with pytest.raises(KeyboardInterrupt):
        write_store(path, parts, prepared.provenance)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_neither_the_source_nor_a_foreign_file_is_overwritten(tmp_path, gappy):
    store, notes = frnn.make_store(gappy, tmp_path / "s.h5"), tmp_path / "notes.h5"
    notes.write_text("mine")
    with pytest.raises(frnn.InputError, match="is the source"):
        frnn.make_store(store, store, ["dt=0.02"])
    with pytest.raises(frnn.InputError, match="left alone"):
        frnn.make_store(gappy, notes)
    assert notes.read_text() == "mine"


def test_a_store_from_a_later_release_is_refused_and_not_replaced(tmp_path, gappy):
    path = frnn.make_store(gappy, tmp_path / "s.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 99
    for use in (lambda: frnn.inspect(path), lambda: frnn.make_store(gappy, path)):
        with pytest.raises(frnn.InputError, match=r"format version 99.*upgrade"):
            use()


def test_a_truncated_store_is_named(tmp_path, gappy):
    path = frnn.make_store(gappy, tmp_path / "s.h5")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(frnn.InputError, match=r"s\.h5"):
        frnn.inspect(path)


def test_shots_that_could_not_be_made_again_are_kept_beside_their_replacement(tmp_path, caplog):
    table, path = synthetic.table(6), tmp_path / "s.h5"
    fewer = table[table.shot < synthetic.FIRST_SHOT + 2]
    for shots in table, table, fewer, fewer.assign(ip=0):
        frnn.make_store(shots, path)
    held = {file.name: frnn.inspect(file)["shots"] for file in tmp_path.iterdir()}
    assert held == {"s.1.h5": 6, "s.2.h5": 2, "s.h5": 2}
    assert "held other shots, which are now in s.1.h5" in caplog.text

    for shots, dt in (table, 0.01), (table, 0.02), (fewer, 0.02):
        shots.to_csv(tmp_path / "t.csv", index=False)
        frnn.make_store(tmp_path / "t.csv", tmp_path / "t.h5", {"dt": dt})
    assert [frnn.inspect(file)["shots"] for file in sorted(tmp_path.glob("t*.h5"))] == [6, 2]


def test_a_time_step_far_below_the_source_s_is_refused_with_the_size(tmp_path):
    with pytest.raises(frnn.InputError, match=r"100,000 times, in about \d\.\d GB; raise dt"):
        frnn.make_store(synthetic.table(), tmp_path / "s.h5", ["dt=1e-7"])
