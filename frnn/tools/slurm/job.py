"""From a configuration, a profile and overrides of both to a batch script."""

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


def for_bash(word: object) -> str:
    """Always on one line, since sbatch looks for directives even inside a quoted string."""
    text = str(word)
    if "\0" in text:
        raise InputError(f"{text!r}: holds a null character, which no command can be given")
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(map(_escaped, text)) + "'"


def for_sbatch(text: str) -> str:
    """sbatch expands nothing, and honours a backslash inside quotes of either kind.

    It also blanks the words hetjob and packjob wherever they stand, unless they are broken up.
    """
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return re.sub("(?i)(het|pack)(?=job)", r"\1\\", text)


def _escaped(character: str) -> str:
    if character.isprintable():
        return "\\" * (character in "'\\") + character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def render(work: Work, site: Site) -> str:
    """The job runs in today's working folder, so that relative paths keep their meaning."""
    if work.is_sweep:
        site = site.for_one_trial()
    templates = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["bash"] = for_bash
    template = (resources.files(__package__) / "job.sh.jinja").read_text(encoding="utf-8")
    python = site.python or Path(sys.executable)
    return templates.from_string(template).render(
        site=site,
        options=_options(work, site),
        array=work.is_sweep,
        stopped=STOPPED,
        patience=f"{site.notice - min(30, site.notice / 4):g}",
        folder=Path.cwd(),
        command=[
            _launcher(site, python),
            " ".join(map(for_bash, [python, *work.program])),
            *map(for_bash, work.overrides),
        ],
        store=work.store,
        stage=_stage(site),
        staged_key=work.key("data.staged"),
    )


def log_pattern(work: Work, site: Site) -> str:
    """As sbatch takes it: %j is the job's number, and %A_%a that of an array's task."""
    return site.sbatch.get("output") or f"{_name(work)}-{'%A_%a' if work.is_sweep else '%j'}.log"


def _name(work: Work) -> str:
    return "frnn-" + re.sub(r"[^\w.-]+", "_", work.out.name, flags=re.ASCII)[:64]


def _options(work: Work, site: Site) -> list[str]:
    ours = {
        "job-name": _name(work),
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
        "signal": f"B:USR1@{site.notice}",
        "requeue" if site.restarts else "no-requeue": "true",
        "output": log_pattern(work, site),
        "open-mode": "append",
    }
    return [
        f"--{name}" if str(value).lower() == "true" else f"--{name}={for_sbatch(str(value))}"
        for name, value in (ours | site.sbatch).items()
        if value and str(value).lower() != "false"
    ]


def _memory(site: Site) -> str | None:
    if not (megabytes := site.megabytes):
        return site.memory
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def _array(work: Work, site: Site) -> str:
    tasks = min(site.array.tasks, work.trials or site.array.tasks)
    return f"0-{tasks - 1}" + (f"%{site.array.at_once}" if site.array.at_once else "")


def _launcher(site: Site, python: Path) -> str:
    """The MPICH of the `mpi` extra starts under PMI-2, or under the mpirun that it brings."""
    bundled = _has_own_mpich() and not site.python and "MPI4PY_LIBMPI" not in site.environment
    several = site.nodes * site.ranks > 1
    program, *options = site.launcher or ["srun", *["--mpi=pmi2"] * (bundled and several)]
    if Path(program).name == "srun":
        # srun does not inherit the CPUs, and would wait for ever on the peers of a dead rank.
        ours = [f"--cpus-per-task={site.cpus}", "--kill-on-bad-exit=1", "--export=ALL"]
        return " ".join(map(for_bash, [program, *ours, *options]))
    if bundled and "/" not in program and python.with_name(program).exists():
        program = str(python.with_name(program))
    words = " ".join(map(for_bash, [program, *options]))
    return f'{words} -n "$((SLURM_JOB_NUM_NODES * {site.ranks}))"'


def _has_own_mpich() -> bool:
    return any(metadata.distributions(name="mpich"))


def _stage(site: Site) -> str:
    """Its variable is read in the job, since sites make such a folder for each one."""
    variable, rest = site.stage_parts
    rest = rest.rstrip("/")
    return (f"${{{variable}:-/tmp}}" if variable else "") + (for_bash(rest) if rest else "")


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
