"""Trees that are fitted beside a network, so that its report can say whether it beats them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from frnn.evaluate import AlarmSettings, paired_difference
from frnn.evaluate.intervals import curve_metrics
from frnn.models.baseline import Example
from frnn.models.lookup import built_in_class
from frnn.models.settings import BASELINES
from frnn.predictor.scoring import StoredShots
from frnn.preprocess.normalise import Normaliser, Scaling
from frnn.preprocess.store import Entry, Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot, Shot, lead_of
from frnn.primitives.threads import in_threads, reading_threads
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)

MOST_STEPS = 5_000_000
"""Of shots with more time steps than this in all, the trees see only every so many."""
_FEWEST_IN_WINDOW = 50
"""They still see this many between `target.warning` and `alarm.min_warning` before a disruption."""

Scores = Mapping[str, Sequence[ScoredShot]]


@dataclass(frozen=True)
class TreeScores:
    """What the trees say of the held-out shots. By default no trees were asked for."""

    baseline: Mapping[str, Any] = field(default_factory=dict)
    """The `baseline` of metrics.json, as far as it does not depend on the network."""
    shots: Sequence[ScoredShot] = ()
    """The shots of `baseline["split"]`. There are none if the trees were skipped."""

    def compare(self, held_out: Scores, alarm: AlarmSettings) -> tuple[dict[str, Any], Scores]:
        """Give what metrics.json gains from the network's scores, and the trees' scores by name."""
        baseline = dict(self.baseline)
        if not self.shots:
            return {"baseline": baseline} if baseline else {}, {}
        baseline |= against_trees(held_out[baseline["split"]], self.shots, alarm)
        return {"baseline": baseline}, {baseline["type"]: self.shots}


def score_with_trees(job: JobSpec, store: Store) -> TreeScores:
    """Fit `report.baseline` on the training shots, and score the shots to compare on.

    One rank calls this. It uses neither the network nor a device, so it can run beside training.
    """
    kind = job.config.report.baseline
    if kind is None or job.spec.model.type in BASELINES:
        return TreeScores()
    split = next((name for name in ("test", "validation") if name in job.splits), None)
    if split is None:
        reason = "every shot was trained on, so there is nothing to compare on"
        return TreeScores({"type": kind, "skipped": reason})
    log.info("fitting the %s baseline, to compare on the %s shots", kind, split)
    stride = _stride(job, split)
    try:
        scored = _fit_and_score(job, kind, store, job.splits[split], stride)
    except InputError as error:  # The training shots' time steps are all of one class.
        return TreeScores({"type": kind, "skipped": str(error)})
    return TreeScores({"type": kind, "split": split, "dt": stride * job.spec.recipe.dt}, scored)


def against_trees(
    ours: Sequence[ScoredShot], theirs: Sequence[ScoredShot], alarm: AlarmSettings
) -> dict[str, Any]:
    """Give the trees' curve metrics, and the network's `difference` from them."""
    return curve_metrics(theirs, alarm) | {"difference": paired_difference([ours], [theirs], alarm)}


def _stride(job: JobSpec, split: str) -> int:
    """How many time steps lie from one that the trees see to the next."""
    task = job.spec.task
    steps = sum(entry.steps for name in ("train", split) for entry in job.splits[name])
    longest = int((task.warning - task.min_warning) / task.dt / _FEWEST_IN_WINDOW)
    return max(1, min(math.ceil(steps / MOST_STEPS), longest))


def _fit_and_score(
    job: JobSpec, kind: str, store: Store, entries: Sequence[Entry], stride: int
) -> list[ScoredShot]:
    spec, seed = job.spec.but(model=job.spec.model.but(type=kind, options={})), job.config.seed
    trees = built_in_class("baselines", kind)(replace(spec.task, dt=stride * spec.recipe.dt))

    normaliser = _of_signals_alone(spec.normaliser)

    def example(shot: Shot) -> Example:
        time, values, missing = (rows[::stride] for rows in (shot.time, shot.values, shot.missing))
        inputs = normaliser(replace(shot, time=time, values=values, missing=missing))
        return Example(shot.id, time, inputs, lead_of(time, shot.label))

    weights = trees.fit(store.map(example, job.splits["train"]), seed)
    shots = StoredShots(spec, store, entries, scratch=None)
    examples = in_threads(
        lambda k: example(shots.inputs.read(k)), range(len(entries)), reading_threads()
    )
    scores = zip(trees.score(weights, (one.inputs for one in examples), ()), entries, strict=True)
    # Each score is held until the next, and then goes through the run's alarm rules.
    return shots.scored([own.repeat(stride, axis=0)[: entry.steps] for own, entry in scores])


def _of_signals_alone(normaliser: Normaliser) -> Normaliser:
    """Leave out the changes and the flags for gaps, which the trees do not read."""

    def shortened(scaling: Scaling) -> Scaling:
        return Scaling(**{key: values[: len(normaliser.channels)] for key, values in scaling})

    return normaliser.but(
        settings=normaliser.settings.but(changes=(), mark_missing=False),
        machines={name: shortened(scaling) for name, scaling in normaliser.machines.items()},
        pooled=shortened(normaliser.pooled),
    )
