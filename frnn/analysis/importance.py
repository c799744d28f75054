"""Which signals matter overall: what the areas lose when one is borrowed from a clean shot.

Zeros or a mean would show the predictor a plasma that never was. A clean shot of the same machine,
at the same time on its clock, gives a trace that really occurred and says nothing of this shot.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from frnn.analysis.outputs import flattened
from frnn.analysis.probe import Family, families, raw_scores, ruled
from frnn.evaluate import paired_difference
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot, Shot
from frnn.run.predictor import Predictor

AREAS = ("auc", "strict_auc")
_DRAWS = 3
_FEWEST_LENDERS = 5


def importance(predictor: Predictor, shots: Sequence[Shot]) -> pd.DataFrame:
    """A row for each measured signal, the greatest loss of both areas first."""

    def scored(variants: Sequence[Shot]) -> list[ScoredShot]:
        # The true signal still arms the alarm: that is the rule's need of it, not the model's.
        pairs = zip(raw_scores(predictor, variants), shots, strict=True)
        return [ruled(predictor, raw, shot) for raw, shot in pairs]

    draws, whole, rows = choose_lenders(shots), [scored(shots)], []
    for family in families(predictor):
        without = [
            scored([borrowing(*pair, family) for pair in zip(shots, lenders, strict=True)])
            for lenders in draws
        ]
        loss = paired_difference(whole, without, predictor.design.alarm)
        rows.append({"signal": family.name, **flattened(loss, AREAS, "_loss")})
    rows.sort(key=lambda row: -sum(row[f"{area}_loss"] for area in AREAS))
    return pd.DataFrame(rows)


def choose_lenders(shots: Sequence[Shot]) -> list[tuple[Shot, ...]]:
    """For each draw, a lender for each shot: one that spans it, or one of the nearest to that."""
    rng = np.random.default_rng(0)
    clean = np.array([not (shot.label and shot.label.disruptive) for shot in shots])
    machines = np.array([shot.id.machine for shot in shots])
    starts, ends = np.transpose([shot.time[[0, -1]] for shot in shots])
    chosen = []
    for index, shot in enumerate(shots):
        others = np.flatnonzero(clean & (machines == shot.id.machine))
        others = others[others != index]
        if not len(others):
            raise InputError(
                f"{shot.id}: has no other clean shot of its machine to borrow signals from"
            )
        covered = np.minimum(ends[others], ends[index]) - np.maximum(starts[others], starts[index])
        pool = others[covered >= np.sort(covered)[-_FEWEST_LENDERS:][0]]
        chosen.append([shots[lender] for lender in np.resize(rng.permutation(pool), _DRAWS)])
    return list(zip(*chosen, strict=True))


def borrowing(shot: Shot, lender: Shot, family: Family) -> Shot:
    """The shot with the lender's values and gaps; beyond the lender's ends, its first or last."""
    rows = lender.time.searchsorted(shot.time).clip(max=len(lender.time) - 1)
    values, missing = shot.values.copy(), shot.missing.copy()
    values[:, family.channels] = lender.values[:, family.channels][rows]
    missing[:, family.signals] = lender.missing[:, family.signals][rows]
    return replace(shot, values=values, missing=missing)
