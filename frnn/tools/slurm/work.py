"""The training or sweep that a job runs. It is checked now, before the job waits in the queue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from frnn.config import Config, load_config
from frnn.preprocess.layers import expand
from frnn.preprocess.store import STORE, Store
from frnn.preprocess.store_source import held_as_wanted
from frnn.primitives.errors import InputError
from frnn.primitives.yaml_file import read_yaml
from frnn.studies.sweep.checks import checked
from frnn.studies.sweep.settings import load_sweep
from frnn.tools.slurm.site import Site

_KEYS_THAT_KEEP_THE_STORE = ("data.normaliser", "data.profiles")


@dataclass(frozen=True)
class Work:
    conf: Path
    overrides: tuple[str, ...]
    out: Path
    trials: int | None
    """The number of trials of a sweep; None for training."""
    store: Path | None = None
    """The store to copy to each node, if any."""

    @property
    def is_sweep(self) -> bool:
        return self.trials is not None

    @property
    def program(self) -> list[str]:
        """Python's arguments, up to the overrides."""
        module = ["frnn", "sweep"] if self.is_sweep else ["frnn.train"]
        return ["-m", *module, str(self.conf.absolute())]

    def key(self, dotted: str) -> str:
        """Spell a training key as this command's overrides need it."""
        return f"set.{dotted}" if self.is_sweep else dotted


def plan_work(conf: Path, overrides: Sequence[str], site: Site) -> Work:
    if "=" in str(conf) and not conf.exists():
        raise InputError(f"'{conf}' is an override; name a configuration file first")
    keys = set(read_yaml(conf).values)
    if keys and keys <= Site.model_fields.keys():
        raise InputError(f"{conf}: is a site's profile; name a configuration, and this with --site")
    trials, swept = None, []
    if "space" in keys or any(o.startswith("space.") for o in overrides):
        sweep = checked(load_sweep(conf, overrides))
        config, trials, swept = sweep.base_config(), sweep.trials, list(sweep.search.space)
    else:
        config = load_config(conf, overrides)
    work = Work(conf, tuple(overrides), config.out, trials)
    _check_inputs(config, conf)

    if config.training.device == "gpu" and not site.gpus:
        raise InputError(f"{conf}: training.device is gpu, and the job asks for none")
    # Otherwise a rank that found no GPU would spend the whole allocation on its CPUs.
    if site.gpus and "device" not in config.training.model_fields_set:
        work = replace(work, overrides=(*overrides, work.key("training.device=gpu")))
    if site.stage:
        work = replace(work, store=_store_to_stage(config, swept))
        _check_memory(work, site.for_one_trial() if work.is_sweep else site)
    return work


def _check_inputs(config: Config, conf: Path) -> None:
    recipe = expand(config.data)
    if recipe.source is None:
        raise InputError(f"{conf}: names no source of shots; set data.source")
    for path in recipe.source, *recipe.labels, *config.data.others, config.data.split.file:
        if path and not path.exists():
            raise InputError(f"{path}: does not exist")
    if config.out.exists() and not config.out.is_dir():
        raise InputError(f"{config.out}: is a file, where out should be a folder")


def _store_to_stage(config: Config, swept: Sequence[str]) -> Path:
    """Return the store, if training reads it unchanged. From other sources it makes its own."""
    recipe, otherwise = expand(config.data), "or set site.stage=null"
    if config.data.staged:
        raise InputError(f"data.staged names a copy already; leave it out, {otherwise}")
    for key in swept:
        if key.partition(".")[0] == "data" and not key.startswith(_KEYS_THAT_KEEP_THE_STORE):
            raise InputError(
                f"{key}: is swept, so trials share no store to stage; fix it, {otherwise}"
            )
    if not recipe.source or not STORE.describes(recipe.source):
        raise InputError(
            f"{recipe.source}: is not a store, and only a store can be staged; "
            f"make one with `frnn preprocess`, {otherwise}"
        )
    with Store(recipe.source) as store:
        if config.data.others or not held_as_wanted(store, recipe):
            raise InputError(
                f"{recipe.source}: the keys under data ask for other shots or signals than it "
                "holds, so training would not read a staged copy; make a store of those with "
                f"`frnn preprocess`, {otherwise}"
            )
    return recipe.source


def _check_memory(work: Work, site: Site) -> None:
    """Slurm counts files in /dev/shm as the job's memory, and kills a job that takes too much."""
    if work.store and site.megabytes and Path(site.stage or "").is_relative_to("/dev/shm"):
        megabytes = work.store.stat().st_size / 2**20
        if megabytes >= site.megabytes:
            raise InputError(
                f"{work.store}: its {megabytes:,.0f} MB in /dev/shm would use up the job's "
                f"{site.megabytes:,} MB of memory; raise site.memory, or stage to a disk"
            )
