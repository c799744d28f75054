import json
import shutil

import pandas as pd
import pytest

import frnn


def test_the_table_holds_each_runs_own_metrics_and_their_difference(run, rival, command):
    status, printed, _ = command("compare", run.path, rival.path, "--json")
    first, second = json.loads(printed)
    assert (status, first["name"], second["name"]) == (0, "tiny", "=riv|al")
    for row, own in (first, run.metrics["test"]), (second, rival.metrics["test"]):
        for name in ("auc", "strict_auc", "tpr_at_5pct_fpr", "tpr", "fpr"):
            interval = row[f"{name}_low"], row[f"{name}_high"]
            assert [row[name], *interval] == pytest.approx([own[name], *own[f"{name}_interval"]])
    assert second["strict_auc"] != first["strict_auc"]
    assert second["strict_auc_difference"] == pytest.approx(
        second["strict_auc"] - first["strict_auc"]
    )
    assert "difference from the first" in command("compare", run.path, rival.path)[1]


def test_every_kind_of_file_is_written_and_may_be_written_again(run, rival, tmp_path):
    files = {kind: tmp_path / f"a.{kind}" for kind in ("csv", "md", "pdf", "svg", "png", "html")}
    frnn.compare(run, rival, out=list(files.values()))
    assert list(pd.read_csv(files["csv"]).name) == ["tiny", "'=riv|al"]
    assert r"| =riv\|al | " in files["md"].read_text()
    assert files["pdf"].read_bytes().startswith(b"%PDF")
    assert "Beside other predictors" in files["html"].read_text()
    frnn.compare(rival, out=list(files.values()))
    assert "tiny" not in files["md"].read_text()


@pytest.mark.parametrize("name", ["a.csv", "a.md", "a.pdf", "a.svg", "a.png", "a.html", "a.txt"])
def test_other_files_are_left_alone(run, tmp_path, name):
    (tmp_path / name).write_text("name,mine\n")
    with pytest.raises(frnn.InputError, match=r"left alone|should end in"):
        frnn.compare(run, out=[tmp_path / "new.csv", tmp_path / name])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["name,mine\n"]


def test_other_labels_or_warning_times_and_unfinished_runs_are_refused(run, tmp_path):
    other = shutil.copytree(run.path, tmp_path / "other")
    splits = pd.read_csv(other / "splits.csv")
    splits.assign(disruption=splits.disruption + 0.01).to_csv(other / "splits.csv", index=False)
    with pytest.raises(frnn.InputError, match="only on the same labels"):
        frnn.compare(run, other)
    record = json.loads((other / "run.json").read_text())
    record["design"]["alarm"]["min_warning"] = 0.05
    (other / "run.json").write_text(json.dumps(record))
    with pytest.raises(frnn.InputError, match="from 50 ms to 200 ms and tiny from 30 ms"):
        frnn.compare(run, other)
    (other / "metrics.json").unlink()
    with pytest.raises(frnn.InputError, match="has not finished"):
        frnn.compare(run, other)
    with pytest.raises(frnn.InputError, match="is not a run"):
        frnn.compare(run, tmp_path)
