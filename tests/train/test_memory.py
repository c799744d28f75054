"""Shots and networks that do not fit in memory."""

import numpy as np
import pytest

import frnn
from frnn.predictor import folder, scoring
from frnn.primitives import scratch
from frnn.train import loader
from tests.ranks import assert_same_bits


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param(
            {"target.ranking_weight": 1, "training.length": 128, "training.hard_shots": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param({"training.loop": "fused"}, marks=pytest.mark.gpu),
    ],
)
def test_a_run_from_disk_equals_one_in_memory_and_leaves_no_scratch(
    conf, tmp_path, monkeypatch, keys
):
    in_memory = frnn.fit(conf, keys | {"out": tmp_path / "in-memory"}, quiet=True).path
    sent, take = [], loader._take
    monkeypatch.setattr(loader, "_take", lambda *given: sent.append(given) or take(*given))
    monkeypatch.delenv("TMPDIR", raising=False)
    from_disk = frnn.fit(conf, keys | {"training.memory_gb": 4e-5}, quiet=True).path
    assert_same_bits(from_disk, in_memory)
    assert all(indices.size < len(packed.lead) / 3 for packed, indices, _ in sent)
    assert len(sent) > 3 * 3
    assert {path.name for path in from_disk.iterdir()} == {p.name for p in in_memory.iterdir()}


def test_final_scores_do_not_depend_on_how_shots_are_grouped(run, conf, monkeypatch):
    monkeypatch.setattr(scoring, "VALUES_AT_ONCE", 1500)
    monkeypatch.setattr(folder, "_ROWS_AT_ONCE", 300)
    ours = frnn.fit(conf, quiet=True).scores
    assert ours.drop(columns="score").equals(run.scores.drop(columns="score"))
    np.testing.assert_allclose(ours.score, run.scores.score, atol=1e-6)


def resident_mb():
    with open("/proc/self/statm") as counts:  # noqa: PTH123
        return int(counts.read().split()[1]) * 4096 / 1e6


def test_a_scratch_array_keeps_its_content_and_not_its_memory(tmp_path):
    array = scratch.zeros((50, 10**6), np.uint8, tmp_path)
    array[:] = 7
    touched = resident_mb()
    scratch.release(array)
    assert resident_mb() < touched - 40
    assert (array.min(), list(tmp_path.iterdir())) == (7, [])


def test_scratch_that_cannot_be_had_names_its_place(tmp_path):
    with pytest.raises(OSError, match=r"TMPDIR names another place: .*gone"):
        scratch.zeros((10,), np.float32, tmp_path / "gone")
