import json
import subprocess
import sys

import pandas as pd
import pytest

from frnn.primitives.tables import unescape, write_table


def test_help_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "frnn", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"jax", "numpy", "pandas", "pydantic", "h5py", "matplotlib"}
    assert "predict" in done.stdout


def test_preprocess_then_inspect(command, shots_csv, tmp_path):
    status, out, _ = command("preprocess", shots_csv, "dt=0.02", "--out", tmp_path / "s.h5")
    assert status == 0
    assert "60 shots (30 disruptive, 30 clean), 3 signals every 20 ms" in out
    for source in (shots_csv, tmp_path / "s.h5"):
        summary = json.loads(command("inspect", source, "--json")[1])
        assert [summary[key] for key in ("shots", "disruptive", "unlabelled")] == [60, 30, 0]
        assert summary["signals"] == ["ip", "n_e", "mode"]


@pytest.mark.parametrize(("name", "read"), [("p.csv", pd.read_csv), ("p.parquet", pd.read_parquet)])
def test_predict_writes_a_table_and_keeps_an_annotated_one(
    command, run, shots_csv, tmp_path, name, read
):
    path = tmp_path / name
    assert command("predict", run.path, shots_csv, "--out", path)[0] == 0
    write_table(path, read(path).assign(note="mine"))
    status, out, _ = command("predict", run.path, shots_csv, "--out", path)
    assert status == 0
    assert set(read(path.with_stem("p.1")).note) == {"mine"}
    table = read(path)
    assert list(table) == ["shot", "time", "score", "alarm"]
    assert f"alarms in {table.groupby('shot').alarm.any().sum()} of 60 shots" in out


def test_evaluate_and_a_finished_train_print_the_result(command, run):
    assert json.loads(command("evaluate", run.path, "--json")[1])["test"] == run.metrics["test"]
    status, out, _ = command("train", run.path / "config.yaml")
    assert status == 0
    assert f"auc {run.metrics['test']['auc']:.3f}" in out
    assert str(run.report) in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect {tmp}/absent.csv", "absent.csv"),
        ("preprocess {csv} dtt=1 --out {tmp}/s.h5", "did you mean 'dt'"),
        ("preprocess {csv} --out {csv}", "is the source"),
        ("preprocess {csv} --out {csv}/s.h5", "cannot be written"),
        ("train {tmp}/absent.yaml", "absent.yaml"),
        ("train {run}", "to resume it"),
        ("train training.epochs=1", "configuration file first"),
        ("predict {tmp} {csv} --out {tmp}/p.csv", "is not a run"),
        ("predict {run} {csv} --out {tmp}/p.txt", ".csv or .parquet"),
        ("predict {run} {csv} --out {csv}", "left alone"),
        ("evaluate {run} {csv} --report {csv}", "left alone"),
        ("evaluate {run} alarm.false_alarms=0.1", "keeps its alarm"),
        ("predict {run} {csv} alarm.persistence=0.01 --out {tmp}/p.csv", "keeps its alarm"),
        ("explain {run} time_unit=ms", "how to read a source"),
        ("simulate --shots 0 --out {tmp}/s.h5", "shots"),
    ],
)
def test_bad_input_exits_2_with_its_cause(command, run, shots_csv, tmp_path, arguments, cause):
    before = shots_csv.read_bytes()
    words = [word.format(tmp=tmp_path, csv=shots_csv, run=run.path) for word in arguments.split()]
    status, out, err = command(*words)
    assert (status, out) == (2, "")
    assert cause in err
    assert shots_csv.read_bytes() == before


def test_the_demo_uses_the_preset_unless_its_folder_began_without(command, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("frnn.cli.runs.train", lambda first, _: given.append(first))
    (tmp_path / "simulated.h5").touch()
    # Resuming an earlier release's demo rewrites its config.yaml, which then has `preset: null`.
    for text in "preset: auto", "seed: 0", "preset: null":
        (tmp_path / "config.yaml").write_text(text)
        assert command("demo", "--out", tmp_path)[0] == 0
    assert given == ["preset=auto", *[str(tmp_path / "config.yaml")] * 2]


def test_text_in_a_csv_file_is_never_a_formula(tmp_path):
    names = ["=1+1", "@x", "'quoted", "jet"]
    write_table(tmp_path / "t.csv", pd.DataFrame({"machine": names, "time": -1.0}))
    table = pd.read_csv(tmp_path / "t.csv")
    assert table.machine.tolist() == ["'=1+1", "'@x", "''quoted", "jet"]
    assert (table.machine.map(unescape).tolist(), table.time[0]) == (names, -1)
