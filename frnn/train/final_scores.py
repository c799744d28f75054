"""Scores a run's shots with the weights that it keeps, and writes the scores."""

import logging
import math
from collections import deque
from collections.abc import Callable, Container, Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import jax

from frnn.hardware.devices import Devices
from frnn.hardware.world import World
from frnn.models.model import NetworkModel, Weights, make_model
from frnn.predictor import scoring
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import Predictor
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import ScoredShot
from frnn.primitives.threads import in_groups, in_threads
from frnn.train.background import Background
from frnn.train.memory import scratch_for_scoring, steps_beside_training
from frnn.train.reference import Scores
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)

_GROUPS_AT_ONCE = 2  # so that one is read while the other is scored

_Scorer = Callable[[Weights], list[ScoredShot]]


class _Group(NamedTuple):
    split: str
    entries: list[Entry]
    """This rank's share of the group's shots."""


class FinalScores(NamedTuple):
    held_out: Scores
    """The shots by split. Only the root has any."""
    wait_for_file: Callable[[], None]
    """This returns when the file of scores is complete, which a thread may still be writing."""


class FinalScorer:
    """Scores shots a group at a time. All ranks make one, before training."""

    def __init__(self, job: JobSpec, store: Store, world: World, devices: Devices) -> None:
        self._job, self._store, self._world, self._devices = job, store, world, devices
        self._model, self._groups = make_model(job.spec), list(_groups(job, world))
        self._scratch = scratch_for_scoring(job, world, devices)
        self._prepared: Callable[[], dict[int, _Scorer]] = dict

    def prepare(self, background: Background) -> None:
        """Begin to pack and compile for the groups that the device has room for while it trains."""
        model = self._model
        if not (background.may_use_device and isinstance(model, NetworkModel)):
            return
        room = steps_beside_training(self._job, self._world, self._devices)
        steps = accumulate(sum(one.steps for one in group.entries) for group in self._groups)
        fitting = [number for number, total in enumerate(steps) if total <= room]

        def prepare_all() -> dict[int, _Scorer]:
            try:
                return {number: self._prepare(model, number) for number in fitting}
            except jax.errors.JaxRuntimeError:  # Out of memory, which training will give back.
                return {}

        self._prepared = background.start(prepare_all)

    def score_and_write(self, weights: Weights, background: Background) -> FinalScores:
        """Score on all ranks and write on the root, in the background where that can be done."""
        job, folder = self._job, RunFolder(self._job.config.out)
        everything = job.config.saves_scores_of("train")
        log.info("scoring every shot" if everything else "scoring the held-out shots")
        names = [name for name in job.splits if name != "train"]
        out_of_fold = self._score_out_of_fold(weights)
        held_out = {"validation": out_of_fold}
        held_out |= {name: [] for name in names}
        for name, shot in self._score(weights, names):
            held_out[name].append(shot)

        def score_the_rest_and_write() -> None:
            others = ((name, shot) for name in names for shot in held_out[name])
            shots = chain(self._score(weights, ["train"]), others)
            if self._world.is_root:
                folder.write_scores(shots, out_of_fold)
            else:
                deque(shots)

        if folder.metrics.exists():  # An earlier result stays whole until new scores replace it.
            score_the_rest_and_write()
            return FinalScores(held_out, lambda: None)
        return FinalScores(held_out, background.start(score_the_rest_and_write, uses_device=True))

    def _score(self, weights: Weights, splits: Container[str]) -> Iterator[tuple[str, ScoredShot]]:
        """Yield the root each shot of these splits, with its split."""
        prepared = self._prepared()

        def score(number: int) -> list[ScoredShot]:
            if number in prepared:
                return prepared.pop(number)(weights)
            entries = self._groups[number].entries
            shots = scoring.StoredShots(self._job.spec, self._store, entries, self._scratch)
            return shots.scored(self._model.score(weights, shots.inputs, self._devices))

        numbers = [number for number, group in enumerate(self._groups) if group.split in splits]
        for number, own in zip(numbers, in_threads(score, numbers, _GROUPS_AT_ONCE), strict=True):
            yield from ((self._groups[number].split, shot) for shot in self._gather(own))

    def _prepare(self, model: NetworkModel, number: int) -> _Scorer:
        entries = self._groups[number].entries
        shots = scoring.StoredShots(self._job.spec, self._store, entries, scratch=None)
        scorer = model.exact_scorer(shots.inputs, self._devices)
        scorer.compile()

        def score(weights: Weights) -> list[ScoredShot]:
            model.check_weights(weights)
            return shots.scored(scorer(weights)[0])

        return score

    def _score_out_of_fold(self, weights: Weights) -> list[ScoredShot]:
        """Under cross-fitting, score each training shot by the members that left it out."""
        job, mine = self._job, slice(self._world.rank, None, self._world.size)
        if job.left_out is None:
            return []
        whole, entries = Predictor(job.spec, weights, math.inf), job.splits["train"][mine]
        own = whole.scores_out_of_fold(self._store, entries, job.left_out[mine], self._devices)
        return self._gather(own)

    def _gather(self, own: list[ScoredShot]) -> list[ScoredShot]:
        """Give the root every rank's shots, in order."""
        shots = (shot for share in self._world.gather(own) for shot in share)
        return sorted(shots, key=lambda shot: shot.id)


def _groups(job: JobSpec, world: World) -> Iterator[_Group]:
    """Part each split whose scores are saved into groups that fit in memory.

    A split's groups are alike in size, so that they mostly share one compiled program. The
    held-out splits come first, since the report waits for them.
    """
    most = scoring.VALUES_AT_ONCE * world.size / sum(job.spec.normaliser.channels)
    saved = filter(job.config.saves_scores_of, job.splits)
    for split in sorted(saved, key=lambda split: split == "train"):
        entries = sorted(job.splits[split], key=lambda entry: entry.id)
        steps = sum(entry.steps for entry in entries)
        size = math.ceil(steps / max(math.ceil(steps / most), 1))
        for group in in_groups(entries, lambda entry: entry.steps, size):
            yield _Group(split, group[world.rank :: world.size])
