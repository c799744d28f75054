import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from frnn.predictor import score_file
from frnn.primitives.shot import ScoredShot, ShotId


def test_many_row_groups_keep_their_order_and_types_and_can_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(score_file, "_ROWS_AT_ONCE", 10)
    rng, path = np.random.default_rng(0), tmp_path / "scores.parquet"
    shots = [
        ScoredShot(ShotId(machine, number), None, np.arange(5) / 1e3, rng.random(5, np.float32))
        for number in range(20)
        for machine in ("jet", "d3d")
    ]
    splits = ["train"] * 30 + ["test"] * 10
    score_file.write_score_file(path, zip(splits, shots, strict=True), {}, has_rules=False)

    rows = [
        (*shot.id, time, score, split)
        for split, shot in zip(splits, shots, strict=True)
        for time, score in zip(shot.time, shot.score, strict=True)
    ]
    expected = pd.DataFrame(rows, columns=score_file.SCORE_COLUMNS).astype({"score": np.float32})
    pd.testing.assert_frame_equal(pd.read_parquet(path), expected)
    groups = map(pq.read_metadata(path).row_group, range(20))
    assert [group.column(4).statistics.max for group in groups] == splits[::2]
    read = score_file.read_score_file(path, "test", "score", has_rules=False)
    assert [shot.id for shot in read] == [shot.id for shot in shots[30:]]
