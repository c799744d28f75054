"""Shots that are already in memory."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from frnn.primitives.shot import RawShot, ShotId


class MemorySource:
    def __init__(self, shots: Iterable[RawShot]) -> None:
        self._shots = {shot.id: shot for shot in shots}
        self.format = "arrays"
        self.shots: Sequence[ShotId] = sorted(self._shots)
        self.notes: Sequence[str] = ()

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        raw = self._shots[shot]
        chosen = [name for name in raw.series if wanted is None or name.casefold() in wanted]
        return replace(raw, series={name: raw.series[name] for name in chosen})
