"""Ways to choose what each update trains on, one file each."""

import logging
import math

from frnn.config import TrainingSettings
from frnn.hardware.world import World
from frnn.models.model import NetworkModel
from frnn.preprocess.batches import BatchLayout
from frnn.preprocess.splits import Splits
from frnn.train.samplers.patches import PatchLayout
from frnn.train.samplers.random import RandomSampler, require_batch_first, state_bytes
from frnn.train.samplers.sampler import Sampler
from frnn.train.samplers.sequential import SequentialSampler
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)

_USUAL_BATCH, _FEWEST_UPDATES = 128, 16
_APPROACH = 2  # in warning times, so that both sides of the label's edge are oversampled


def batch_size(settings: TrainingSettings, splits: Splits, workers: int) -> int:
    """Give each worker's batch rows: as set, or else 128, or fewer if a pass would be too short."""
    lengths = [shot.steps for shot in splits["train"]]
    if settings.sampler == "random":
        patches = PatchLayout(lengths, workers, settings.length).patches
        fillable = patches // (workers * _FEWEST_UPDATES)
    else:
        fillable = sum(lengths) // (workers * max(_FEWEST_UPDATES * settings.length, *lengths))
    return settings.batch or min(_USUAL_BATCH, 1 << max(fillable.bit_length() - 1, 0))


def make_sampler(job: JobSpec, world: World, devices: int) -> Sampler:
    """Make this rank's sampler, for its number of `devices`, and log what an epoch will be."""
    own, workers = range(world.rank * devices, (world.rank + 1) * devices), world.size * devices
    at_random = job.config.training.sampler == "random"
    sampler = _random(job, own, workers) if at_random else _sequential(job, own, workers)
    line = f"epoch: {sampler.updates} updates of {workers * sampler.batch} batch rows"
    line += f" x {sampler.patch_length} time steps, {sampler.filled:.0%} full"
    if isinstance(sampler, RandomSampler):
        line += ", drawn at random"
        if sampler.chain > 1:
            line += f" in chains of {sampler.chain}"
    if sampler.filled < 0.5:
        keys = "training.length" if at_random else "training.batch or training.length"
        line += f"; a smaller {keys} would waste less"
    log.info("%s", line)
    return sampler


def _sequential(job: JobSpec, own: range, workers: int) -> Sampler:
    settings, lengths = job.config.training, [shot.steps for shot in job.splits["train"]]
    batch, whole = batch_size(settings, job.splits, workers), job.config.target.ranking_weight > 0
    layout = BatchLayout.assign(lengths, workers, batch, settings.length, whole)
    return SequentialSampler(layout, own, job.config.seed)


def _random(job: JobSpec, own: range, workers: int) -> Sampler:
    settings, spec, shots = job.config.training, job.spec, job.splits["train"]
    approach = math.ceil(_APPROACH * spec.objective.warning / spec.recipe.dt)
    model = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective)
    require_batch_first(model)
    return RandomSampler(
        PatchLayout([shot.steps for shot in shots], workers, settings.length),
        workers=own,
        seed=job.config.seed,
        batch=batch_size(settings, job.splits, workers),
        state_bytes=state_bytes(model),
        updates=settings.updates,
        oversample=settings.oversample,
        approaches=[approach if shot.label and shot.label.disruptive else 0 for shot in shots],
    )
