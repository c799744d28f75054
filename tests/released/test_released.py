"""What earlier releases stored still opens, and predicts what it did. All of it is made-up data."""

import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import frnn

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
MODELS = [
    "lstm",
    "gru",
    "tcn",
    "lru",
    "threshold",
    "svm",
    "forest",
    "boosting",
    "mlp",
    "neighbours",
]


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def test_a_store_opens(released):
    summary = frnn.inspect(released / "shots.h5")
    assert (summary["shots"], summary["disruptive"], summary["profiles"]) == (24, 12, {"te": 6})


@pytest.mark.parametrize("model", MODELS)
def test_a_run_predicts_what_it_did(released, model):
    expected = pd.read_parquet(released / model / "expected.parquet")
    shots = pd.read_parquet(released / "shots.parquet")
    run = frnn.load_run(released / model)
    predicted = run.predict(shots[shots.shot.isin(expected.shot)])
    pd.testing.assert_frame_equal(
        predicted.drop(columns="alarm"), expected.drop(columns="alarm"), atol=1e-4
    )
    assert run.evaluate()["test"]["auc"] == pytest.approx(run.metrics["test"]["auc"])


def test_a_run_trains_on_from_its_checkpoint(released):
    before = frnn.load_run(released / "lstm").history
    keys = {"data.source": released / "shots.h5", "training.epochs": 2}
    copy = shutil.copytree(released / "lstm", released / "resumed")
    after = frnn.fit(copy / "config.yaml", keys, quiet=True).history
    assert after.train_loss.tolist()[:-1] == before.train_loss.tolist()


def test_a_cross_validation_opens(released):
    table = frnn.compare(
        released / "crossval", shutil.copytree(released / "crossval", released / "twin")
    )
    assert table.runs.tolist() == [2, 2]
