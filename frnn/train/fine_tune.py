"""Starting from the weights of an earlier run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from frnn.preprocess.splits import Splits
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId, among
from frnn.run.design import Design
from frnn.run.folder import Ancestry, RunFolder
from frnn.run.predictor import Predictor


@dataclass(frozen=True)
class Start:
    path: Path
    predictor: Predictor
    seen: set[ShotId]

    @classmethod
    def load(cls, path: Path) -> "Start":
        folder = RunFolder(path)
        seen = folder.read_seen()
        return cls(path, Predictor.load(folder.predictor), seen)

    @property
    def ancestry(self) -> Ancestry:
        content = b"".join(weight.tobytes() for _, weight in sorted(self.predictor.weights.items()))
        return Ancestry(weights=hashlib.sha256(content).hexdigest(), seen=tuple(sorted(self.seen)))

    def inherit(self, design: Design, splits: Splits) -> Design:
        """Machines that the earlier run knew keep their statistics, which its weights expect."""
        earlier = self.predictor.design
        if design.model.is_baseline:
            raise InputError("training.start_from is for networks; a baseline is fitted afresh")
        shared = bool(design.normaliser.machines.keys() & earlier.normaliser.machines.keys())
        ours, theirs = _shape(design, shared), _shape(earlier, shared)
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            cause = f"its {key} is {theirs[key]}, not {ours[key]}"
            raise InputError(f"{self.path}: cannot be started from: {cause}")
        if earlier.simulated == design.simulated:  # else equal numbers are mere chance
            self._check_overlap(splits)
        machines = design.normaliser.machines | earlier.normaliser.machines
        return design.but(normaliser=earlier.normaliser.but(machines=machines))

    def _check_overlap(self, splits: Splits) -> None:
        folder = RunFolder(self.path)
        cure = f"keep its splits with data.split.file={folder.splits}"
        if seen := among((entry.id for entry in splits.get("test", ())), self.seen):
            raise InputError(
                f"{self.path}: has learnt from {len(seen):,} of this run's test shots, "
                f"such as {seen[0]}; {cure}"
            )
        tuned = {shot for shot, (split, _) in folder.read_splits().items() if split == "validation"}
        if seen := among((entry.id for entry in splits["validation"]), self.seen - tuned):
            raise InputError(
                f"{self.path}: was trained on {len(seen):,} of this run's validation shots, "
                f"which would flatter its threshold; {cure}"
            )


def _shape(design: Design, same_machine: bool) -> dict[str, object]:
    """What the weights rest on, and for a machine that keeps its statistics, what those do."""
    signals = {name: design.recipe.signals[name] for name in design.recipe.kept}
    keys = ("derive", "channels", *(("unit", "scale", "absolute") if same_machine else ()))
    return {
        **{f"model.{key}": value for key, value in design.model if key != "dropout"},
        "data.signals": list(signals),
        **{f"{name}.{key}": getattr(how, key) for name, how in signals.items() for key in keys},
        "data.dt": design.recipe.dt,
        "data.normaliser": design.normaliser.settings,
        "number of horizons": len(design.objective.horizons),
        "list of causes": design.causes,
    }
