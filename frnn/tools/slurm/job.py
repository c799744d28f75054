"""Renders a Slurm job's batch script from `job.sh.jinja`, and saves or submits it."""

import logging
import os
import re
import shlex
import subprocess
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

import jinja2

from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.interruption import STOPPED
from frnn.primitives.settings import load_settings
from frnn.tools.slurm.site import Site
from frnn.tools.slurm.work import Work, plan_work

log = logging.getLogger(__name__)

_CHECKSUM_LINE = "# Written by frnn slurm, which replaces it only while this checksum holds: "
_LONGEST_SCRIPT = 2**22


@dataclass(frozen=True)
class Job:
    script: str
    log: str
    """The log's path, with sbatch's patterns such as %j still in it."""


def make_job(conf: Path, overrides: Sequence[str] = (), profile: Path | None = None) -> Job:
    """Check the job and make its script. Overrides that start with `site.` change the profile."""
    site_overrides, work_overrides = [], []
    for override in overrides:
        if override.startswith("site="):
            raise InputError(f"'{override}': name a profile with --site, or write site.KEY=value")
        if override.partition("=")[0].partition(".")[0] in Site.model_fields:
            raise InputError(f"'{override}' is a key of the profile; write site.{override}")
        if override.startswith("site."):
            site_overrides.append(override.removeprefix("site."))
        else:
            work_overrides.append(override)
    site = load_settings(Site, profile, site_overrides)
    work = plan_work(conf, work_overrides, site)
    _check_logs(site)
    return Job(_with_checksum(_render(work, site)), _log_pattern(work, site))


def save_script(script: str, path: Path) -> None:
    """Write the script. An existing file is replaced only if it is an unedited script of ours."""
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8", errors="replace") as file:
            earlier = file.read(_LONGEST_SCRIPT)
        if earlier != _with_checksum(earlier.rpartition(f"\n{_CHECKSUM_LINE}")[0]):
            raise InputError(
                f"{path}: exists, and is not an unedited frnn slurm script; it was left alone"
            )
    elif os.path.lexists(path) and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: is not a file; without --out the script is printed")
    write_text(path, script)


def submit_script(script: str) -> str:
    """Hand the script to sbatch, and return the job's number."""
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


def _with_checksum(script: str) -> str:
    return f"{script}\n{_CHECKSUM_LINE}{zlib.crc32(script.encode()):08x}\n"


def _check_logs(site: Site) -> None:
    """Check the log's folder now, because a job that cannot open its log fails with no message."""
    for option in ("output", "error"):
        folder = Path(site.sbatch.get(option) or ".").parent
        if "%" not in str(folder) and not folder.is_dir():
            raise InputError(f"{folder}: no such folder for the job's log (sbatch.{option})")


def _render(work: Work, site: Site) -> str:
    """Fill in the template. The job runs in the current folder, so relative paths still work."""
    if work.is_sweep:
        site = site.for_one_trial()
    templates = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["bash"] = _quote_for_bash
    template = (resources.files(__package__) / "job.sh.jinja").read_text(encoding="utf-8")
    python = site.python or Path(sys.executable)
    return templates.from_string(template).render(
        site=site,
        options=_options(work, site),
        array=work.is_sweep,
        stopped=STOPPED,
        stop_timeout=f"{site.warning_seconds - min(30, site.warning_seconds / 4):g}",
        folder=Path.cwd(),
        command=[
            _launcher(site, python),
            " ".join(map(_quote_for_bash, [python, *work.program])),
            *map(_quote_for_bash, work.overrides),
        ],
        store=work.store,
        stage=_stage_folder(site),
        staged_key=work.key("data.staged"),
    )


def _options(work: Work, site: Site) -> list[str]:
    ours = {
        "job-name": _job_name(work),
        "partition": site.partition,
        "account": site.account,
        "array": _array(work, site) if work.is_sweep else None,
        "nodes": site.nodes,
        "ntasks-per-node": site.ranks,
        "cpus-per-task": site.cpus,
        "gres": site.generic_resources,
        "constraint": site.constraint,
        "mem": _memory(site),
        "time": site.time,
        "signal": f"B:USR1@{site.warning_seconds}",
        "requeue" if site.restarts else "no-requeue": "true",
        "output": _log_pattern(work, site),
        "open-mode": "append",
    }
    return [
        f"--{name}" if str(value).lower() == "true" else f"--{name}={_quote_for_sbatch(str(value))}"
        for name, value in (ours | site.sbatch).items()
        if value and str(value).lower() != "false"
    ]


def _job_name(work: Work) -> str:
    return "frnn-" + re.sub(r"[^\w.-]+", "_", work.out.name, flags=re.ASCII)[:64]


def _log_pattern(work: Work, site: Site) -> str:
    """Name the log for sbatch, to which %j is the job's number and %A_%a an array task's."""
    return (
        site.sbatch.get("output") or f"{_job_name(work)}-{'%A_%a' if work.is_sweep else '%j'}.log"
    )


def _memory(site: Site) -> str | None:
    if not (megabytes := site.megabytes):
        return site.memory
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def _array(work: Work, site: Site) -> str:
    tasks = min(site.array.tasks, work.trials or site.array.tasks)
    return f"0-{tasks - 1}" + (f"%{site.array.at_once}" if site.array.at_once else "")


def _launcher(site: Site, python: Path) -> str:
    """Write the command that starts the ranks.

    The MPICH of the `mpi` extra starts only under Slurm's PMI-2 or under its own mpirun.
    """
    has_mpich = any(metadata.distributions(name="mpich"))
    bundled = has_mpich and not site.python and "MPI4PY_LIBMPI" not in site.environment
    needs_pmi2 = bundled and site.nodes * site.ranks > 1
    program, *options = site.launcher or (["srun", "--mpi=pmi2"] if needs_pmi2 else ["srun"])
    if Path(program).name == "srun":
        # srun does not inherit the job's CPU count, and by default lets ranks outlive a dead one.
        ours = [f"--cpus-per-task={site.cpus}", "--kill-on-bad-exit=1", "--export=ALL"]
        return " ".join(map(_quote_for_bash, [program, *ours, *options]))
    if bundled and "/" not in program and python.with_name(program).exists():
        program = str(python.with_name(program))
    words = " ".join(map(_quote_for_bash, [program, *options]))
    return f'{words} -n "$((SLURM_JOB_NUM_NODES * {site.ranks}))"'


def _stage_folder(site: Site) -> str:
    """Write the staging folder. Its variable is read inside the job, since it may differ by job."""
    variable, rest = site.stage_parts
    rest = rest.rstrip("/")
    return (f"${{{variable}:-/tmp}}" if variable else "") + (_quote_for_bash(rest) if rest else "")


def _quote_for_bash(word: object) -> str:
    """Quote a word on one line, because sbatch looks for directives even inside quoted strings."""
    text = str(word)
    if "\0" in text:
        raise InputError(f"{text!r}: holds a null character, which no command can be given")
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(map(_escaped, text)) + "'"


def _quote_for_sbatch(text: str) -> str:
    """Quote the value of an #SBATCH directive.

    sbatch expands nothing, and honours a backslash inside either kind of quotes. It also erases the
    words hetjob and packjob wherever they appear, unless a backslash breaks them up.
    """
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return re.sub("(?i)(het|pack)(?=job)", r"\1\\", text)


def _escaped(character: str) -> str:
    if character in "'\\":
        return "\\" + character
    if character.isprintable():
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
