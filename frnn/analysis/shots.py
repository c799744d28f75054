"""Finding the signals of a run's own shots, and one shot among many."""

from collections.abc import Iterable

from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId
from frnn.run.folder import RunFolder
from frnn.run.identity import digest


def own_store(folder: RunFolder) -> Store:
    """The store that the run was trained on: its own, its cross-validation's, or the user's."""
    record = folder.read_record()
    places = (folder.store, record.config.data.source, folder.path.parent / folder.store.name)
    path = next((place for place in places if place and place.is_file()), None)
    if path is None:
        raise InputError(
            f"{record.config.data.source}: held the shots of {folder.path} and is gone"
        )
    store, splits = Store(path, record.design.recipe.kept), folder.read_splits()
    members: dict[str, list] = {split: [] for split, _ in splits.values()}
    for entry in store.entries:
        if entry.id in splits:
            members[splits[entry.id][0]].append(entry)
    if digest(members) != record.data:
        store.close()
        raise InputError(f"{path}: no longer holds the shots that {folder.path} was trained on")
    return store


def choose_shot(shot: int | str, among: Iterable[ShotId], place: str) -> ShotId:
    """By its number, or as MACHINE:NUMBER where machines share numbers."""
    machine, _, number = str(shot).rpartition(":")
    if not number.removeprefix("-").isdecimal():
        raise InputError(f"'{shot}' is not a shot; write its number, or MACHINE:NUMBER")
    found = [one for one in among if one.number == int(number) and machine in ("", one.machine)]
    if not found:
        raise InputError(f"{place}: has no shot {shot}")
    if len(found) > 1:
        names = " or ".join(f"{one.machine}:{one.number}" for one in found)
        raise InputError(f"{place}: several machines have that shot; write {names}")
    return found[0]
