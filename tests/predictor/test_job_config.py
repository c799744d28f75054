"""Telling a configuration from a source of shots."""

import json
import os
import shutil

import pytest

import frnn
from frnn.config import load_config
from frnn.predictor.job_config import load_training
from frnn.primitives.errors import InputError
from tests import synthetic

TITLE = "source: MAST\ndata: exported in May\nmodel: none\n"


@pytest.mark.parametrize("name", ["conf.yaml", "conf.yml", "conf.json", "conf", "conf.csv"])
@pytest.mark.parametrize(
    "text", ["", "# nothing\n", "seed: 3", json.dumps(synthetic.TINY), "data:\n  signals: [ip]"]
)
def test_a_configuration_keeps_its_meaning_whatever_it_is_called(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    overrides = ["data.source=shots.csv"]
    assert load_training(path, overrides) == (load_config(path, overrides), None)


def test_a_configuration_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"seed: 3")
    os.close(writing)
    assert load_training(f"/dev/fd/{reading}")[0].seed == 3
    os.close(reading)


def test_every_kind_of_source_means_the_preset_and_sets_no_other_key(shots_csv, tmp_path):
    synthetic.table(4).to_parquet(tmp_path / "table")
    (tmp_path / "titled.txt").write_text(TITLE + shots_csv.read_text())
    (tmp_path / "folder").mkdir()
    for name in "recipe.yaml", "recipe":
        (tmp_path / name).write_text(f"source: {shots_csv}\nsignals: [ip]")
    frnn.make_store(synthetic.table(4), tmp_path / "store.h5")
    for path in [shots_csv, *tmp_path.iterdir()]:
        config, shots = load_training(str(path))
        assert config.model_dump(exclude_unset=True) == {"preset": "auto", "data": {"source": path}}
        assert shots is None


def test_overrides_win_over_a_source(shots_csv, caplog):
    config, _ = load_training(shots_csv, ["preset=null", "data.source=other.csv"])
    assert (config.preset, config.data.source.name) == (None, "other.csv")
    assert f"{shots_csv}: is not read" in caplog.text


def test_a_recipe_still_applies_when_other_shots_are_named(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("source: old.csv\ndt: 0.02")
    config, _ = load_training(recipe, ["data.source=new.csv"])
    assert (config.data.recipe, config.data.source.name) == (recipe, "new.csv")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("conf.yaml", "model:\n\twidth: 3", "conf.yaml:2: is not valid YAML"),
        ("conf", "# my first try, with small layers\nmodel:\n\twidth: 3", "conf:3: is not valid"),
        ("conf.txt", '{"model": {"width": 3}', "is not valid YAML"),
        ("conf.yml", "model.width=3", "key: value"),
        ("conf", "modle: {width: 3}", "did you mean 'model.width'"),
        ("conf.yaml", "source: shots.csv\nmodel: {width: 3}", "did you mean 'data.source'"),
    ],
)
def test_a_broken_configuration_is_not_taken_for_shots(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        load_training(tmp_path / name, ["data.source=shots.csv"])


def test_a_mistyped_path_is_named_with_the_nearest_one(shots_csv, tmp_path, command):
    shutil.copy(shots_csv, tmp_path)
    status, _, errors = command("train", tmp_path / "shot.csv")
    assert status == 2
    assert f"No such file or directory; did you mean '{tmp_path / 'shots.csv'}'?" in errors
    assert "No such file" in command("train", "data/year=2024/shots.parquet")[2]


def test_a_mapping_is_shots_only_if_it_has_arrays_or_shot_numbers():
    table = synthetic.table(2)
    columns = table.rename(columns={"mode": "target"}).to_dict("list")
    by_shot = {str(shot): rows.to_dict("series") for shot, rows in table.groupby("shot")}
    for given in table, table.to_records(), columns, by_shot:
        config, shots = load_training(given)
        assert shots is given
        assert (config.preset, config.data.source) == ("auto", None)
    for given in None, {}, synthetic.TINY:
        assert load_training(given) == (load_config(given), None)
    for given in {"modle": {"horizons": [1, 2]}}, {"signals": ["ip"]}, {"data.signals": ["ip"]}:
        with pytest.raises(InputError, match="is not a key"):
            load_training(given)
