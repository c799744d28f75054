"""What a source holds, as plain JSON values and in words."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from frnn.preprocess.prepare import Exclusion, class_of
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.store import Provenance, Store
from frnn.primitives.shot import Label, ShotId
from frnn.primitives.wording import counted


def summarise(
    labels: Mapping[ShotId, Label | None],
    excluded: Sequence[Exclusion],
    recipe: ResolvedRecipe,
    provenance: Provenance,
) -> dict[str, Any]:
    """What `frnn inspect --json` prints, so keys may be added but never changed."""
    classes = Counter(map(class_of, labels.values()))
    return {
        "shots": len(labels),
        **{name: classes[name] for name in ("disruptive", "clean", "unlabelled")},
        "machines": dict(Counter(shot.machine for shot in labels)),
        "dt": recipe.dt,
        "signals": [signal.name for signal in recipe.layout],
        "units": {signal.name: signal.unit for signal in recipe.layout if signal.unit},
        "profiles": {
            signal.name: signal.channels for signal in recipe.layout if signal.channels > 1
        },
        "excluded": [
            {"machine": shot.id.machine, "shot": shot.id.number, "class": shot.kind}
            | {"reason": shot.reason, "detail": shot.detail}
            for shot in excluded
        ],
        **asdict(provenance),
    }


def summarise_store(store: Store) -> dict[str, Any]:
    labels = {entry.id: entry.label for entry in store.entries}
    return summarise(labels, store.excluded, store.recipe, store.provenance)


def describe_shots(summary: Mapping[str, Any]) -> str:
    """Such as "661 shots (349 disruptive, 312 clean), 16 signals every 5 ms"."""
    classes = _listed((name, summary[name]) for name in ("disruptive", "clean", "unlabelled"))
    shots = counted(summary["shots"], "simulated shot" if summary["simulated"] else "shot")
    signals = counted(len(summary["signals"]), "signal")
    return f"{shots} ({classes}), {signals} every {summary['dt'] * 1e3:g} ms"


def describe_left_out(store: Store, used: Container[ShotId]) -> str:
    """The shots that a run does not use: those that the store left out, and those in no split."""
    unused = [
        {
            "class": class_of(entry.label),
            "reason": "not in the split file" if entry.label else "no label",
        }
        for entry in store.entries
        if entry.id not in used
    ]
    return describe_exclusions(summarise_store(store)["excluded"] + unused)


def describe_exclusions(excluded: Sequence[Mapping[str, Any]]) -> str:
    """Counted by reason and class, since leaving out one class more than the other is a bias."""
    reasons: dict[str, Counter[str]] = {}
    for shot in excluded:
        reasons.setdefault(shot["reason"], Counter())[shot["class"]] += 1
    return "; ".join(f"{reason} ({_listed(by.items())})" for reason, by in reasons.items())


def _listed(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts if count)
