"""The text of a job: its directives, its command, and the template around them."""

import os
import re
import shlex
import sys
from importlib import metadata, resources
from pathlib import Path

import jinja2

from frnn.primitives.errors import InputError
from frnn.primitives.interruption import STOPPED
from frnn.tools.slurm.site import Site
from frnn.tools.slurm.work import Work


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
