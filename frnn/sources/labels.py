"""A source with labels from lists, which must agree with each other and with its own."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted, listed
from frnn.primitives.shot import UNLABELLED, UNNAMED_MACHINE, Label, RawShot, ShotId
from frnn.sources.label_lists import Row, ShotList, read_list
from frnn.sources.source import ReadOptions, Source, position
from frnn.sources.tables.bookkeeping import LABEL_ROUNDING
from frnn.sources.tree import catalogue


class MachineMatcher:
    """Decides which of a source's machines the rows of a label list belong to."""

    def __init__(self, shots: Sequence[ShotId]) -> None:
        self._numbers: dict[str, set[int]] = {}
        for shot in shots:
            self._numbers.setdefault(shot.machine, set()).add(shot.number)
        self._by_key = {catalogue().key(machine): machine for machine in self._numbers}

    def is_foreign(self, path: Path) -> bool:
        """Whether the list's name assigns it to a machine that the source lacks."""
        named = self._named_in(path)
        return named is not None and self._ours(named) is None

    def match(self, listed: ShotList) -> Iterator[tuple[ShotId, Row]]:
        """The rows that are of the source's machines, whether or not it has those shots."""
        written = {row.machine for row in listed.rows}
        if len(written) > 1 and list(self._numbers) == [UNNAMED_MACHINE]:
            raise InputError(
                f"{listed.path}: lists several machines; say which the shots are from "
                "with machine=NAME"
            )
        machines = {name: self._machine(name, listed) for name in written}
        for row in listed.rows:
            if machine := machines[row.machine]:
                yield ShotId(machine, row.number), row

    def _machine(self, written: str | None, listed: ShotList) -> str | None:
        named = written or self._named_in(listed.path)
        return self._ours(named) if named else self._sole_holder(listed)

    def _ours(self, machine: str) -> str | None:
        if list(self._numbers) == [UNNAMED_MACHINE]:
            return UNNAMED_MACHINE
        return self._by_key.get(catalogue().key(machine))

    def _named_in(self, path: Path) -> str | None:
        """The machine of one of FRNN's lists, else the one in the list's name or its folder's."""
        known = catalogue()
        words = [*re.split(r"[_ .]", path.stem), *re.split(r"[-_ .]", path.stem)]
        for names in (words, [path.absolute().parent.name]):
            keys = set(map(known.key, names)) & {*self._by_key, *known.machines}
            if len(keys) == 1:
                return known.owner(path.stem) or keys.pop()
        return known.owner(path.stem)

    def _sole_holder(self, listed: ShotList) -> str | None:
        numbers = {row.number for row in listed.rows}
        holders = [machine for machine, held in self._numbers.items() if held & numbers]
        if len(holders) > 1:
            raise InputError(
                f"{listed.path}: could list shots of {' or '.join(holders)}; give it a machine "
                f"column, or put the machine in its name, as in {holders[0]}_{listed.path.name}"
            )
        return next(iter(holders or self._numbers), None)


_SAME_TIME = 6e-4
"""Two lists agree within so many seconds, so that one may be rounded to three decimals."""


class ListLabelled:
    """A source with labels from lists. They are kept in arrays, for quick pickling."""

    def __init__(
        self,
        source: Source,
        labels: Mapping[ShotId, tuple[Label, int]],
        lists: Sequence[Path],
        notes: Iterable[str],
    ) -> None:
        self._source, self._lists = source, lists
        self.format, self.shots = source.format, source.shots
        self.per_shot = getattr(source, "per_shot", False)
        kept = (note for note in source.notes if not note.startswith(UNLABELLED))
        self.notes: Sequence[str] = [*kept, *notes]
        found = [labels.get(shot, (Label(), -1)) for shot in self.shots]
        self._disruption = np.array([label.disruption for label, _ in found], np.float64)
        self._list = np.array([origin for _, origin in found], np.int32)

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        raw, at = self._source.read(shot, wanted), position(self.shots, shot)
        if at is None or self._list[at] < 0:
            return raw
        label = Label() if np.isnan(self._disruption[at]) else Label(float(self._disruption[at]))
        if raw.label is None:
            return replace(raw, label=label)
        if not agree(label, raw.label, LABEL_ROUNDING):
            raise InputError(
                f"{self._lists[self._list[at]]}: says that {shot} {describe(label)}, "
                f"but the {self.format} says that it {describe(raw.label)}"
            )
        return raw


def label_from_lists(source: Source, options: ReadOptions, found: Sequence[Path] = ()) -> Source:
    """The source labelled by `options.labels`, or else by the lists that were `found` with it."""
    if not (options.labels or found):
        return source
    matcher, held = MachineMatcher(source.shots), set(source.shots)
    paths = options.labels or [path for path in found if not matcher.is_foreign(path)]
    try:
        lists = [read_list(path, options) for path in paths]
        labels, absent = _gather(lists, matcher, held)
    except InputError as error:
        if options.labels:
            raise
        raise InputError(f"{error} (labels=[...] chooses the lists)") from error
    if options.labels and held and not labels:
        raise InputError(
            f"{listed(paths)}: no shot of the source, such as {source.shots[0]}, is labelled "
            "there; check the shot numbers and the machine"
        )
    notes = [note for one in lists for note in one.notes]
    if labels:
        used = [paths[origin].name for origin in sorted({at for _, at in labels.values()})]
        notes.insert(0, f"Labels of {counted(len(labels), 'shot')} come from {listed(used, 8)}.")
    if absent:
        kinds = Counter(label.disruptive for label in absent.values())
        notes.append(
            f"The source lacks {counted(len(absent), 'listed shot')} "
            f"({kinds[True]:,} disruptive, {kinds[False]:,} clean), such as {min(absent)}."
        )
    return ListLabelled(source, labels, paths, notes)


def _gather(
    lists: Sequence[ShotList], matcher: MachineMatcher, held: Container[ShotId]
) -> tuple[dict[ShotId, tuple[Label, int]], dict[ShotId, Label]]:
    """The labels of the source's shots, each with its list's index, and those of absent shots."""
    rows: dict[ShotId, tuple[Row, int]] = {}
    absent = {}
    for origin, one in enumerate(lists):
        for shot, row in matcher.match(one):
            if shot not in held:
                absent[shot] = row.label
                continue
            earlier, _ = rows.setdefault(shot, (row, origin))
            if not agree(earlier.label, row.label, _SAME_TIME):
                raise InputError(
                    f"{earlier.place} says that {shot} {describe(earlier.label)}, "
                    f"but {row.place} says that it {describe(row.label)}"
                )
    return {shot: (row.label, origin) for shot, (row, origin) in rows.items()}, absent


def agree(one: Label, other: Label, tolerance: float) -> bool:
    if one.disruption is None or other.disruption is None:
        return one.disruptive == other.disruptive
    return abs(one.disruption - other.disruption) <= tolerance


def describe(label: Label) -> str:
    return f"disrupts at {label.disruption:.7g} s" if label.disruptive else "is clean"
