"""Which of a source's shots the rows of a list speak of."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.primitives.shot import UNNAMED_MACHINE, ShotId
from frnn.sources.labels.lists import Row, ShotList
from frnn.sources.tree.catalogue import catalogue


class Matcher:
    def __init__(self, shots: Sequence[ShotId]) -> None:
        self._numbers: dict[str, set[int]] = {}
        for shot in shots:
            self._numbers.setdefault(shot.machine, set()).add(shot.number)
        self._by_key = {catalogue().key(machine): machine for machine in self._numbers}

    def is_foreign(self, path: Path) -> bool:
        """Whether the list's name gives it to a machine that the source lacks."""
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
