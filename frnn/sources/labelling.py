"""Gives a source's shots their labels from lists.

Lists must agree with each other, and with the labels that the source has of its own.
"""

import logging
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted, listed
from frnn.primitives.shot import UNLABELLED, Label, RawShot, ShotId
from frnn.sources.label_lists import MachineMatcher, Row, ShotList, read_list
from frnn.sources.source import ReadOptions, Source, Wanted, position
from frnn.sources.tables.bookkeeping import check_agreement
from frnn.sources.tree import catalogue

log = logging.getLogger(__name__)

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

    def read(self, shot: ShotId, wanted: Wanted = None) -> RawShot:
        raw, at = self._source.read(shot, wanted), position(self.shots, shot)
        if at is None or self._list[at] < 0:
            return raw
        label = Label() if np.isnan(self._disruption[at]) else Label(float(self._disruption[at]))
        if raw.label is None:
            return replace(raw, label=label)
        place = f"{self._lists[self._list[at]]}:"
        check_agreement(shot, [(place, label), (f"the {self.format}", raw.label)])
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
        # FRNN reads only the lists of a data set, and older ones that contradict them lie beside.
        own = [path for path in paths if catalogue().owner(path.stem)]
        if not own or own == paths:
            raise InputError(f"{error} (labels=[...] chooses the lists)") from error
        labelled = label_from_lists(source, options, own)
        note = f"Only the lists of FRNN's data sets were used, since {error}."
        log.warning("%s labels=[...] chooses the lists.", note)
        labelled.notes = [*labelled.notes, note]
        return labelled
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
            if earlier is not row:
                labels = [(earlier.place, earlier.label), (row.place, row.label)]
                check_agreement(shot, labels, _SAME_TIME)
    return {shot: (row.label, origin) for shot, (row, origin) in rows.items()}, absent
