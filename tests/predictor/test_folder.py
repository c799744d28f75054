"""A run's folder, when its files are damaged or its data has changed."""

import shutil

import pytest

import frnn
from frnn.predictor.folder import RunFolder
from tests import synthetic
from tests.damage import check_damage, contents, with_cause


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


def test_a_damaged_file_is_named_by_its_readers(copy):
    def read(path):
        folder = RunFolder(path)
        tables = folder.read_history(), folder.read_score_table()
        with folder.open_store() as store:
            shots = store.entries, folder.read_splits(), folder.read_seen()
        results = folder.finished_metrics(), folder.read_predictor().threshold
        return [table.to_numpy().tolist() for table in tables], shots, results

    files = {"run.json", "metrics.json", "splits.csv", "history.csv", "scores.parquet"}
    files |= {"predictor.h5", "store.h5"}
    assert check_damage(copy, sorted(files), read) == files


@pytest.mark.slow
def test_no_damaged_file_changes_a_result_in_silence(copy, shots_csv, tmp_path):
    few, store = synthetic.table(2, seed=5), frnn.make_store(shots_csv, tmp_path / "shots.h5")

    def predict(path):
        return frnn.load_run(path).predict(few).to_csv()

    def evaluate(path):
        run = frnn.load_run(path)
        return run.outcomes().to_csv(), run.history.to_csv(), len(run.scores)

    def resume(path):
        return frnn.fit(synthetic.TINY, {"data.source": store, "out": path}, quiet=True).metrics

    files = [*copy.glob("[!.]*.*"), *copy.glob("checkpoints/*")]
    check_damage(copy, [file.relative_to(copy) for file in files], predict, evaluate, resume)


def test_other_causes_make_another_run(copy, tmp_path):
    before, keys = contents(copy), {"data.source": with_cause("mode", tmp_path), "out": copy}
    with pytest.raises(frnn.InputError, match=r"another run: the cause of shot \d+ was '', and"):
        frnn.fit(synthetic.TINY, keys)
    assert contents(copy) == before


@pytest.mark.slow
def test_another_scale_for_a_joined_source_makes_another_run(shots_csv, tmp_path):
    """The stored shots are the same, but the predictor would misread that source's new ones."""

    def fit(scale):
        table = synthetic.table(20, seed=1)
        table.assign(ip=table.ip * scale).to_parquet(tmp_path / "b.parquet")
        recipe = f"{{source: b.parquet, machine: b, adjust: {{ip: {{scale: {scale}}}}}}}"
        (tmp_path / "b.yaml").write_text(recipe)
        keys = {"data.source": shots_csv, "data.others": [tmp_path / "b.yaml"]}
        keys |= {"model": {"type": "threshold"}, "out": tmp_path / "run"}
        return frnn.fit(synthetic.TINY, keys, quiet=True)

    assert fit(1).metrics == fit(1).metrics
    with pytest.raises(frnn.InputError, match="the scale or latency of ip on b differs"):
        fit(-1)
