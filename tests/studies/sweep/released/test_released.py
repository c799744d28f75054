"""A sweep that an earlier release left, with one trial unfinished, still opens and carries on.

Never regenerate a sample: raise the folder's version and add another. All of it is made-up data.
"""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

import frnn
from frnn.config import load_config
from frnn.studies.sweep.checks import checked
from frnn.studies.sweep.journal import Journal
from frnn.studies.sweep.results import write_results
from frnn.studies.sweep.settings import load_sweep
from frnn.studies.sweep.setup import joined
from tests.damage import check_damage

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def before(request, tmp_path, monkeypatch):
    """The sample's table, in a working folder that holds the sample."""
    with tarfile.open(request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return pd.read_csv("sweep/trials.csv")


def test_a_sweep_opens_where_it_has_moved_to(before, tmp_path):
    with joined(checked(load_sweep("sweep.yaml"))) as spec:
        write_results(spec, Journal(spec.folder, spec.sweep.search))
    assert set(before.state) == {"complete", "failed", "unfinished"}
    pd.testing.assert_frame_equal(pd.read_csv("sweep/trials.csv")[before.columns], before)
    assert load_config("sweep/best.yaml").data.source == tmp_path / "shots.h5"


@pytest.mark.slow
def test_a_sweep_carries_on(before):
    after = frnn.run_sweep("sweep.yaml", quiet=True).table.set_index("trial")
    assert sorted(after.state) == ["complete"] * 3 + ["failed"]
    assert after.value[before.trial[0]] == pytest.approx(before.value[0])


def test_a_damaged_file_is_named(before, tmp_path):
    """test_journal.py has the journal, whose lost trials are trained again."""
    sweep = checked(load_sweep("sweep.yaml"))

    def join(path):
        with joined(sweep) as spec:
            table = write_results(spec, Journal(spec.folder, sweep.search))
        return table.to_csv(), (path / "splits.csv").read_text(), (path / "best.yaml").read_text()

    files = ["sweep.json", "splits.csv", "trials.csv", "best.yaml"]
    assert check_damage(tmp_path / "sweep", files, join) == {"sweep.json", "splits.csv"}
