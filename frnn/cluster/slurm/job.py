"""From a configuration, a profile and overrides of both to a batch script."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from frnn.cluster.slurm.delivery import sealed
from frnn.cluster.slurm.script import log_pattern, render
from frnn.cluster.slurm.site import Site
from frnn.cluster.slurm.work import plan_work
from frnn.primitives.errors import InputError
from frnn.primitives.settings import load_settings

_SITE = "site."


@dataclass(frozen=True)
class Job:
    script: str
    log: str
    """With sbatch's patterns still in it."""


def make_job(conf: Path, overrides: Sequence[str] = (), profile: Path | None = None) -> Job:
    """Overrides that start with `site.` change the profile. Nothing is written."""
    if misplaced := next((o for o in overrides if o.startswith("site=")), None):
        raise InputError(f"'{misplaced}': name a profile with --site, or write site.KEY=value")
    for override in overrides:
        if override.partition("=")[0].partition(".")[0] in Site.model_fields:
            raise InputError(f"'{override}' is a key of the profile; write {_SITE}{override}")
    of_site = [o.removeprefix(_SITE) for o in overrides if o.startswith(_SITE)]
    site = load_settings(Site, profile, of_site)
    work = plan_work(conf, [o for o in overrides if not o.startswith(_SITE)], site)
    _check_logs(site)
    return Job(sealed(render(work, site)), log_pattern(work, site))


def _check_logs(site: Site) -> None:
    """A job whose log cannot be opened fails, with nowhere to say why."""
    for option in ("output", "error"):
        folder = Path(site.sbatch.get(option) or ".").parent
        if "%" not in str(folder) and not folder.is_dir():
            raise InputError(f"{folder}: no such folder for the job's log (sbatch.{option})")
