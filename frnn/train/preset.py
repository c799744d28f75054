"""`preset: auto`: the rules that choose every key that the user left unset.

The rules know only the training shots' lengths, labels and time step, and the warning that
mitigation needs. Each rule reads the keys before it, whoever set them, so that a key of the user's
gets a rest that suits it. docs/preset.md gives the evidence for the numbers.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from frnn.config import Config, unused_keys
from frnn.evaluate import AlarmSettings
from frnn.models.settings import BASELINES, NETWORKS, BaselineSettings
from frnn.preprocess.derive import MAX_LOOK_BACK
from frnn.preprocess.layers import expand
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.splits import Splits, names_validation_shots, split_shots
from frnn.preprocess.store import STORE, Entry, Store
from frnn.primitives.formatting import listed, milliseconds
from frnn.primitives.settings import Settings
from frnn.train.window_search import precursor_window

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

_USUAL = AlarmSettings()
_ENOUGH_CLEAN_SHOTS = 100  # to tune a threshold on: a budget of 5% is then five false alarms
_SPANS = (1, 4, 12)  # in sixths of alarm.min_warning
_LONGEST_WHOLE_SHOT = 256  # time steps
_MOST_STEPS_FOR_CHANGES = 20_000_000
_EPOCHS = 6


class Choices(NamedTuple):
    """A configuration that the preset is filling in."""

    config: Config
    reasons: Mapping[str, str]
    """Why each dotted key was chosen, in the order in which they were."""

    def choose(self, reason: str, values: Mapping[str, Any]) -> "Choices":
        """Take those of the values that are neither set yet nor useless to the chosen types."""
        config, reasons = self.config, dict(self.reasons)
        for key, value in values.items():
            changed = _with_key(config, key, value)
            if not is_set(config, key) and key not in unused_keys(changed):
                config, reasons[key] = changed, reason
        return Choices(config, reasons)


def is_set(config: Config, key: str) -> bool:
    """Whether a dotted key was given, even with its default value. A null warning is no value."""
    section, _, name = key.rpartition(".")
    given = name in attrgetter(section)(config).model_fields_set
    return given and (key != "target.warning" or config.target.warning is not None)


def _with_key(settings: S, key: str, value: Any) -> S:
    name, _, rest = key.partition(".")
    return settings.but(
        **{name: _with_key(getattr(settings, name), rest, value) if rest else value}
    )


def chosen_before(config: Config, earlier: Config, reasons: Mapping[str, str]) -> Choices:
    """Repeat the choices of a job that has begun, even if the rules have changed since."""
    for key in reasons:
        if not is_set(config, key):
            config = _with_key(config, key, attrgetter(key)(earlier))
    return Choices(config, reasons)


def choose_reading(choices: Choices) -> Choices:
    """Choose what is needed before any shot is read."""
    recipe, needed = expand(choices.config.data), choices.config.alarm.min_warning
    is_store = recipe.source and STORE.describes(recipe.source)
    if is_store or "min_duration" in recipe.model_fields_set or needed >= Recipe().min_duration:
        return choices
    reason = "A shot is of use if it lasts as long as the warning that is needed."
    return choices.choose(reason, {"data.min_duration": needed})


def choose(choices: Choices, store: Store, workers: int) -> tuple[Choices, Splits]:
    """Split the shots, and choose all other keys. `workers` counts the devices of all ranks."""
    config, dt = choices.config, store.recipe.dt
    splits = split_shots(store.entries, config.data.split.but(cross_fit=True), config.seed)
    choices = _choose_validation(choices, splits["train"])
    if not choices.config.data.split.cross_fit:
        splits = split_shots(store.entries, config.data.split, config.seed)
    shots = splits["train"]
    choices = choose_alarm(choices, shots, dt)
    choices = _choose_time_scales(choices, shots, dt)
    if config.model.type not in BASELINES:
        choices = _choose_network(choices, shots, store)
        choices = _choose_patches(choices, shots, workers)
        choices = _choose_budget(choices, shots, workers)
    return _choose_target(choices, shots, store), splits


def choose_alarm(choices: Choices, shots: Sequence[Entry], dt: float) -> Choices:
    """Choose the time before which an alarm is early. Runs that are compared must share it."""
    length = _typical_seconds(filter(_disrupts, shots), dt)
    longest = min(_rounded(length / 2), _USUAL.max_warning)
    return choices.choose(
        f"A typical disruptive shot lasts {milliseconds(_rounded(length))}. An alarm is early "
        "from half of that ahead, kept between three times alarm.min_warning and a second.",
        {"alarm.max_warning": max(longest, _rounded(3 * choices.config.alarm.min_warning))},
    )


def inherit(choices: Choices, parent: Config) -> Choices:
    """Take from the run that is fine-tuned all that its weights depend on."""
    keys = [f"model.{key}" for key in type(parent.model).model_fields if key != "encoder"]
    keys += [f"model.encoder.{key}" for key in type(parent.model.encoder).model_fields]
    keys += [f"data.normaliser.{key}" for key in type(parent.data.normaliser).model_fields]
    keys += ["data.profiles", "target.type", "target.horizons", "target.cause_weight"]
    reason = "The weights of training.start_from depend on it."
    return choices.choose(reason, {key: attrgetter(key)(parent) for key in keys})


def _choose_validation(choices: Choices, shots: Sequence[Entry]) -> Choices:
    """Choose the ensemble, and whether to cross-fit it. `shots` are all but the test shots."""
    config, split = choices.config, choices.config.data.split
    if config.model.type in BASELINES:
        return choices
    clean = round(split.validation * sum(not _disrupts(shot) for shot in shots))
    wants_held_out = (
        split.validation != type(split)().validation
        or names_validation_shots(split)
        or config.alarm.tune == "guaranteed"
        or (is_set(config, "model.ensemble") and config.model.ensemble < 3)
    )
    if clean < _ENOUGH_CLEAN_SHOTS and not wants_held_out:
        choices = choices.choose(
            f"A validation split would hold about {clean} clean shots, too few to tune a threshold "
            "on. Instead, each training shot is scored by the networks that left it out.",
            {"data.split.cross_fit": True},
        )
    few = clean < _ENOUGH_CLEAN_SHOTS or choices.config.data.split.cross_fit
    reason = "The mean of several networks is steadier than one, and the more so on few shots."
    return choices.choose(reason, {"model.ensemble": 9 if few else 4})


def _choose_time_scales(choices: Choices, shots: Sequence[Entry], dt: float) -> Choices:
    """What is worth a warning develops over about that time, so it sets the spans and memory."""
    needed = choices.config.alarm.min_warning or _USUAL.min_warning
    longest = min(_typical_seconds(shots, dt) / dt / 2, MAX_LOOK_BACK)
    steps = max(1, min(round(needed / 6 / dt), int(longest / _SPANS[-1])))
    spans = tuple(steps * span for span in _SPANS)
    if choices.config.model.type not in BASELINES:
        choices = choices.choose(
            "The network sees each signal's rank among the training values, whatever its unit and "
            "outliers.",
            {"data.normaliser.type": "quantile"},
        )
        if sum(shot.steps for shot in shots) <= _MOST_STEPS_FOR_CHANGES:
            times = listed([milliseconds(dt * span) for span in spans])
            choices = choices.choose(
                f"It also sees each signal's change over {times}, which is hard to learn to form.",
                {"data.normaliser.changes": spans},
            )
        choices = choices.choose(
            f"Its memory starts at about {milliseconds(dt * steps)}, since a long one learns to "
            "recognise experiments.",
            {"model.forget_bias": round(math.log(max(steps - 1, 0.125)), 1)},
        )
        reason = "Trees on the same shots show whether the network is worth having."
        choices = choices.choose(reason, {"report.baseline": "forest"})
    scale, usual = needed / _USUAL.min_warning, BaselineSettings()
    if scale >= 1:
        return choices
    return choices.choose(
        "The baseline looks back less far, in proportion to the warning needed.",
        {
            "model.baseline.differences": tuple(_rounded(scale * s) for s in usual.differences),
            "model.baseline.window": _rounded(scale * usual.window),
        },
    )


def _choose_network(choices: Choices, shots: Sequence[Entry], store: Store) -> Choices:
    kind = choices.config.model.type
    if kind in NETWORKS:
        choices = choices.choose(
            f"{sum(map(_disrupts, shots)):,} disruptions can teach only a small network.",
            {"model.layers": 1, "model.width": 32, "model.dropout": 0.0},
        )
    if any(signal.channels > 1 for signal in store.recipe.layout):
        choices = choices.choose(
            "Profiles get a small encoder, or they would outweigh the other signals.",
            {"model.encoder.blocks": 2, "model.encoder.filters": 8, "model.encoder.width": 8},
        )
    return choices.choose(
        "Decay, random offsets and withheld signals keep it from learning shots by heart.",
        {"optimiser.weight_decay": 0.4, "training.offset": 0.15, "training.signal_dropout": 0.05},
    )


def _choose_patches(choices: Choices, shots: Sequence[Entry], workers: int) -> Choices:
    """Short shots are trained on whole, which lets a loss rank them as the ROC does."""
    config, lengths = choices.config, [shot.steps for shot in shots]
    whole = max(lengths) <= _LONGEST_WHOLE_SHOT or config.target.ranking_weight > 0
    if whole:
        choices = choices.choose("A patch holds whole shots.", {"training.length": max(lengths)})
    choices = choices.choose(
        "Patches drawn at random make each update a fair sample of the shots.",
        {"training.sampler": "random", "training.length": 128},
    )
    length = choices.config.training.length
    if max(lengths) <= length:
        rows = math.ceil(48 * np.mean(lengths) / length)
        choices = choices.choose(
            "With whole shots in view, a second loss ranks their peaks as the ROC curve does.",
            {"target.ranking_weight": 1.0, "target.early_weight": 0.25},
        )
    else:
        rows = math.ceil(4096 / length)
        reason = "The approaches to disruptions are few time steps, so they are drawn more often."
        choices = choices.choose(reason, {"training.oversample": 0.25})
    return choices.choose(
        "Each update sees a few thousand time steps, over all devices together.",
        {"training.batch": max(math.ceil(rows / workers), 8), "optimiser.scaling": "none"},
    )


def _choose_budget(choices: Choices, shots: Sequence[Entry], workers: int) -> Choices:
    """Networks overfit after so many updates for each shot, however many time steps that is."""
    config = choices.config
    whole = max(shot.steps for shot in shots) <= config.training.length
    updates = int(np.clip(0.6 * len(shots), 150, 2400) if whole else np.clip(len(shots), 600, 2400))
    choices = choices.choose(
        f"{len(shots):,} training shots are worth about {updates:,} updates.",
        {"training.epochs": _EPOCHS, "training.updates": math.ceil(updates / _EPOCHS)},
    )
    epochs = choices.config.training.epochs
    rate = 0.02 * min(1, 32 / config.model.width)
    choices = choices.choose(
        "The rate starts high and anneals to nothing, so that the weights settle.",
        {"optimiser.learning_rate": rate, "optimiser.decay": 1.0, "optimiser.anneal": epochs},
    )
    if epochs > _EPOCHS:  # They may overfit, so validation picks among them as usual.
        return choices
    reason = "The last epoch is kept, since picking one by its score would flatter the threshold."
    return choices.choose(reason, {"training.monitor": "last"})


def _choose_target(choices: Choices, shots: Sequence[Entry], store: Store) -> Choices:
    config, alarm = choices.config, choices.config.alarm
    if not is_set(config, "target.warning"):
        late = max(alarm.min_warning, config.target.ignore_last)
        windows = [_rounded(0.75 * alarm.max_warning * 2 ** (-k / 2)) for k in range(12)]
        windows = [window for window in windows if window >= 2 * late + store.recipe.dt]
        if len(windows) > 1:
            log.info("preset: searching for the length of the precursors")
            reason = (
                f"Of {len(windows)} windows from {milliseconds(windows[-1])} to "
                f"{milliseconds(windows[0])}, it let trees warn best on training shots left out."
            )
            window = precursor_window(windows[::-1], config, store, shots)
        else:
            reason = "There is no room for a shorter window."
            window = max(alarm.max_warning, 2 * config.target.ignore_last)
        choices = choices.choose(reason, {"target.warning": window})
    if (choices.config.target.warning or 0) < 1.5 * alarm.min_warning:
        return choices
    reason = "An alarm later than this is of no use, so those time steps are not learnt from."
    return choices.choose(reason, {"target.ignore_last": alarm.min_warning})


def hint(config: Config, shots: Sequence[Entry], dt: float) -> str | None:
    """Say how the defaults suit these training shots badly, if a run without the preset has any."""
    usual, length = Config(), _typical_seconds(filter(_disrupts, shots), dt)
    is_network, warning = config.model.type in NETWORKS, config.target.warning or 0
    if config.alarm.max_warning == _USUAL.max_warning and length <= _USUAL.max_warning:
        problem = "alarm.max_warning is longer than most disruptive shots"
    elif is_network and warning == config.alarm.max_warning and length <= 2 * warning:
        problem = "target.warning covers most of a disruptive shot"
    elif is_network and config.model == usual.model and len(shots) < 1000:
        problem = f"the default network is large for {len(shots):,} training shots"
    elif is_network and config.training.sampler == "sequential" and length / dt > 4000:
        problem = "shots this long train better on patches drawn at random"
    else:
        return None
    return f"{problem}; preset=auto would choose the unset keys to suit these shots"


def _disrupts(shot: Entry) -> bool:
    return bool(shot.label and shot.label.disruptive)


def _typical_seconds(shots: Iterable[Entry], dt: float) -> float:
    return float(np.median([shot.steps for shot in shots])) * dt


def _rounded(seconds: float) -> float:
    """Keep two significant digits."""
    return float(f"{seconds:.2g}")
