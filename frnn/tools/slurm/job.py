"""From a configuration, a profile and overrides of both to a batch script."""

import logging
import subprocess
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.settings import load_settings
from frnn.tools.slurm.script import log_pattern, render
from frnn.tools.slurm.site import Site
from frnn.tools.slurm.work import plan_work

log = logging.getLogger(__name__)


_SEAL = "# Written by frnn slurm, which replaces it only while this checksum holds: "
_LONGEST = 2**22


def sealed(script: str) -> str:
    return f"{script}\n{_SEAL}{zlib.crc32(script.encode()):08x}\n"


def save(script: str, path: Path) -> None:
    """Replaces only a script of ours that no one has edited."""
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8", errors="replace") as file:
            earlier = file.read(_LONGEST)
        if earlier != sealed(earlier.rpartition(f"\n{_SEAL}")[0]):
            raise InputError(
                f"{path}: exists, and is not as frnn slurm wrote it; it was left alone"
            )
    elif path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: is not a file; without --out the script is printed")
    write_text(path, script)


def submit(script: str) -> str:
    """Gives the job's number."""
    try:
        done = subprocess.run(
            ["sbatch", "--parsable"], input=script, capture_output=True, encoding="utf-8"
        )
    except FileNotFoundError:
        raise InputError(
            "sbatch: no such command here; submit from a login node, or write the job with --out"
        ) from None
    if done.returncode:
        raise InputError(f"Slurm refused the job:\n{done.stderr.strip()}")
    if remarks := done.stderr.strip():
        log.info("%s", remarks)
    return done.stdout.strip().rpartition("\n")[2].partition(";")[0]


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
