"""Auditing whether a set of shots gives its labels away. docs/audit.md describes each check."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from frnn.evaluate import AlarmSettings
from frnn.preprocess.audit.encoding import check_encoding
from frnn.preprocess.audit.findings import Audit, Finding
from frnn.preprocess.audit.gaps import check_gaps
from frnn.preprocess.audit.sample import CLASSES, Sample, Steps, read_sample
from frnn.preprocess.audit.selection import (
    check_campaigns,
    check_duplicates,
    check_exclusions,
    check_machines,
    count_exclusions,
    disruptive_in,
)
from frnn.preprocess.audit.timing import check_clock, check_sampling, score_clock
from frnn.preprocess.prepare import class_of
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import UNLABELLED

ENOUGH_SHOTS = 10
"""With fewer shots of either class, even a perfect leak may not be significant."""


def audit_store(
    store: Store, entries: Sequence[Entry], alarm: AlarmSettings, limit: int = 24_000_000
) -> Audit:
    """Look for leaks in these shots of the store. The same shots always give the same audit.

    `limit` caps the values (steps times signals) that are held and examined. Exclusions are
    those of the whole store, since a shot that was left out belongs to no split.
    """
    sample = read_sample(store, entries, limit)
    labelled = [entry for entry in entries if entry.label]
    machines = sorted({entry.id.machine for entry in labelled})
    findings = []
    # Machines differ in everything, so classes are compared within each.
    for machine in machines:
        own = [entry for entry in labelled if entry.id.machine == machine]
        prefix = f"On {machine}: " if len(machines) > 1 else ""
        for finding in _check_machine(own, sample, store.recipe.dt, alarm):
            findings.append(replace(finding, message=prefix + finding.message))
    if not labelled:
        findings.append(_no_labels(store.provenance.notes))
    findings += check_machines(labelled)
    findings += check_duplicates(entries)
    findings += check_exclusions(store.entries, store.excluded)

    classes = Counter(class_of(entry.label) for entry in entries)
    read = [shot for shot in sample.shots if shot.entry.label]
    has_both = classes["disruptive"] and classes["clean"]
    return Audit(
        findings=sorted(findings, key=lambda finding: finding.severity != "leak"),
        shots={kind: classes[kind] for kind in CLASSES if classes[kind]},
        shots_read=len(sample.shots),
        coverage=sample.coverage(),
        exclusions=count_exclusions(store.excluded),
        elapsed_time=score_clock(read, alarm) if has_both else None,
    )


def _check_machine(
    entries: Sequence[Entry], sample: Sample, dt: float, alarm: AlarmSettings
) -> Iterator[Finding]:
    machine = entries[0].id.machine
    read = [s for s in sample.shots if s.entry.label and s.entry.id.machine == machine]
    steps = Steps(read, sample.signals, sample.dt, alarm.min_warning)
    disruptive = disruptive_in(entries)
    if min(disruptive.sum(), (~disruptive).sum()) < ENOUGH_SHOTS:
        yield Finding(
            "few_shots",
            "warning",
            f"With {disruptive.sum():,} disruptive and {(~disruptive).sum():,} clean shots, a leak "
            f"could go unseen. Audit at least {ENOUGH_SHOTS} labelled shots of each class.",
        )
    yield from check_encoding(steps)
    if steps.has_both:
        cadence = np.stack([entry.cadence for entry in entries])
        yield from check_sampling(cadence, disruptive, sample.signals, dt, alarm.min_warning)
        yield from check_gaps(steps)
        yield from check_campaigns(entries)
        yield from check_clock(steps, score_clock(read, alarm)["auc"])


def _no_labels(notes: Sequence[str]) -> Finding:
    """Quote the reader's note, which says what it looked for and often what to set."""
    why = next((note for note in notes if note.startswith(UNLABELLED)), f"{UNLABELLED}.")
    return Finding("few_shots", "warning", f"{why} Without labels, no leak can be seen.")
