"""Trees that are fitted beside a network, so that its report can say whether it beats them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from frnn.evaluate import paired_difference
from frnn.evaluate.intervals import curve_metrics
from frnn.hardware.devices import Devices
from frnn.models.baseline import Baseline, Example
from frnn.models.model import make_model
from frnn.models.settings import BASELINES
from frnn.predictor.scoring import StoredShots
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import ScoredShot, lead_of
from frnn.primitives.threads import in_threads
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)

Scores = Mapping[str, Sequence[ScoredShot]]


def compare_with_trees(
    job: JobSpec, store: Store, held_out: Scores, devices: Devices
) -> tuple[dict[str, Any], Scores]:
    """Fit `report.baseline` on the training shots, and compare the network's `held_out` with it.

    Returns what metrics.json gains, and the trees' scores by name. One rank calls this.
    """
    kind, alarm = job.config.report.baseline, job.config.alarm
    if kind is None or job.spec.model.type in BASELINES:
        return {}, {}
    split = next((name for name in ("test", "validation") if name in job.splits), None)
    if split is None:
        reason = "no shots were held out, so there is nothing to compare on"
        return {"baseline": {"type": kind, "skipped": reason}}, {}
    log.info("fitting the %s baseline, to compare on the %s shots", kind, split)
    try:
        scored = _fit_and_score(job, kind, store, job.splits[split], devices)
    except Exception as error:  # The network is trained, and must not be lost over a comparison.
        return {"baseline": {"type": kind, "skipped": str(error) or repr(error)}}, {}
    difference = paired_difference([held_out[split]], [scored], alarm)
    found = {"type": kind, "split": split, **curve_metrics(scored, alarm), "difference": difference}
    return {"baseline": found}, {kind: scored}


def _fit_and_score(
    job: JobSpec, kind: str, store: Store, entries: Sequence[Entry], devices: Devices
) -> list[ScoredShot]:
    spec = job.spec.but(model=job.spec.model.but(type=kind, options={}))
    model = make_model(spec)
    assert isinstance(model, Baseline)

    def example(entry: Entry) -> Example:
        shot = store.read(entry)
        return Example(shot.id, shot.time, spec.normaliser(shot), lead_of(shot.time, shot.label))

    weights = model.fit(in_threads(example, job.splits["train"]), job.config.seed)
    shots = StoredShots(spec, store, entries, scratch=None)
    return shots.scored(model.score(weights, shots.inputs, devices))
