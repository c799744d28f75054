"""Starting from the weights of an earlier run."""

from pathlib import Path

from frnn.preprocess.splits import Splits
from frnn.primitives.errors import InputError
from frnn.run.design import Design
from frnn.run.folder import RunFolder
from frnn.run.predictor import Predictor


def load_start(path: Path, splits: Splits) -> Predictor:
    """Refuses a run that has learnt from shots on which this one is to be tested."""
    folder = RunFolder(path)
    folder.read_record()
    predictor, earlier = Predictor.load(folder.predictor), folder.read_splits()
    test = (entry.id for entry in splits.get("test", ()))
    if seen := [shot for shot in test if shot in earlier and earlier[shot][0] != "test"]:
        raise InputError(
            f"{path}: was trained or tuned on {len(seen):,} of this run's test shots, such as "
            f"{seen[0]}; keep its splits with data.split.file={folder.splits}"
        )
    return predictor


def inherit(design: Design, start: Design, path: Path) -> Design:
    """Machines that the earlier run knew keep their statistics, which its weights expect."""
    ours, theirs = _shape(design), _shape(start)
    if design.model.is_baseline:
        raise InputError("training.start_from is for networks; a baseline is fitted afresh")
    if different := [key for key in ours if ours[key] != theirs[key]]:
        key = different[0]
        raise InputError(
            f"{path}: cannot be started from: its {key} is {theirs[key]}, not {ours[key]}"
        )
    machines = design.normaliser.machines | start.normaliser.machines
    normaliser = start.normaliser.model_copy(update={"machines": machines})
    return design.model_copy(update={"normaliser": normaliser})


def _shape(design: Design) -> dict[str, object]:
    """What the weights rest on."""
    return {
        **{f"model.{key}": value for key, value in design.model if key != "dropout"},
        "data.signals": design.recipe.kept,
        "number of channels": design.normaliser.channels,
        "data.dt": design.recipe.dt,
        "data.normaliser": design.normaliser.settings,
        "number of horizons": len(design.objective.horizons),
        "list of causes": design.causes,
    }
