"""The names that FRNN gives to machines, signals and shot lists."""

import functools
from pathlib import Path

from pydantic import Field

from frnn.primitives.settings import Settings, load_settings
from frnn.sources.tables.headers import bare


class Entry(Settings):
    path: str
    unit: str = ""


class MachineCatalogue(Settings):
    aliases: tuple[str, ...] = ()
    signals: dict[str, Entry] = Field(default_factory=dict)
    lists: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Campaigns, each with the names of its shot lists."""


class Catalogue(Settings):
    machines: dict[str, MachineCatalogue]
    unlike: tuple[str, ...]

    def key(self, machine: str) -> str:
        """The same for every spelling of a machine's name, whether or not it is catalogued."""
        for name, known in self.machines.items():
            if bare(machine) in map(bare, known.aliases):
                return name
        return bare(machine)

    def of(self, machine: str) -> MachineCatalogue:
        return self.machines.get(self.key(machine), MachineCatalogue())

    def owner(self, list_name: str) -> str | None:
        """The machine of one of FRNN's own shot lists."""
        for machine, known in self.machines.items():
            if any(bare(list_name) in map(bare, names) for names in known.lists.values()):
                return machine
        return None


@functools.cache
def catalogue() -> Catalogue:
    return load_settings(Catalogue, Path(__file__).with_suffix(".yaml"))
