"""Scored shots as one long table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from frnn.primitives.shot import ScoredShot


def score_table(shots: Sequence[ScoredShot], **per_shot: Sequence[str]) -> pa.Table:
    """machine, shot, time and score, then any columns of text that hold one value a shot."""
    steps = [len(shot.time) for shot in shots]

    def repeated(texts: Sequence[str]) -> pa.Array:
        words, codes = np.unique(texts, return_inverse=True)
        return pa.DictionaryArray.from_arrays(np.repeat(codes.astype(np.int32), steps), words)

    return pa.table(
        {
            "machine": repeated([shot.id.machine for shot in shots]),
            "shot": np.repeat([shot.id.number for shot in shots], steps),
            "time": np.concatenate([shot.time for shot in shots]),
            "score": np.concatenate([shot.score for shot in shots]),
            **{name: repeated(texts) for name, texts in per_shot.items()},
        }
    )
