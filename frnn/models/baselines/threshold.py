"""One signal against a threshold, as in the locked-mode trips that protect most tokamaks."""

import logging
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import roc_auc_score

from frnn.hardware.devices import Devices
from frnn.models.baseline import Arrays, Baseline, Example, Inputs, Layout
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.step import Stage

log = logging.getLogger(__name__)

_SIGNS = {"above": 1, "below": -1}

_Choice = tuple[int, str]
"""A signal's index, and the direction that is dangerous."""


class Threshold(Baseline):
    reads = ("signal", "direction")
    layout: ClassVar[Layout] = {"signal": (np.int32, ""), "sign": (np.float32, "")}

    def fit(self, examples: Iterable[Example], seed: int) -> Arrays:
        """Of the signals and directions left open, choose the pair with the best `auc`."""
        choices = self._choices()
        signal, direction = self._best(examples, choices) if len(choices) > 1 else choices[0]
        log.info("watching for %s %s a threshold", self.task.signals[signal].name, direction)
        return {"signal": np.array(signal, np.int32), "sign": np.array(_SIGNS[direction], "f4")}

    def check(self, weights: Arrays, **lengths: int) -> None:
        super().check(weights, **lengths)
        self.check_indices(weights, "signal", len(self.task.signals))

    def score_steps(self, weights: Arrays, inputs: Inputs, devices: Devices) -> np.ndarray:
        return np.concatenate([self._watch(weights, shot) for shot in inputs])

    def step_stage(self, weights: Arrays) -> Stage:
        return Stage((), lambda state, x, first: (state, self._watch(weights, x)[None]))

    def _watch(self, weights: Arrays, inputs: Any) -> Any:
        return weights["sign"] * self.task.by_signal(inputs)[int(weights["signal"])].mean(axis=-1)

    def _choices(self) -> list[_Choice]:
        names, given = [signal.name for signal in self.task.signals], self.task.settings
        if (wanted := given.signal) is not None and wanted not in names:
            hint = suggest(wanted, names) or f"; they are {', '.join(names)}"
            raise InputError(f"model.baseline.signal: '{wanted}' is not among the signals{hint}")
        return [
            (index, direction)
            for index, name in enumerate(names)
            for direction in _SIGNS
            if wanted in (None, name) and given.direction in (None, direction)
        ]

    def _best(self, examples: Iterable[Example], choices: list[_Choice]) -> _Choice:
        peaks, disruptive, lowest = [], [], np.finfo(np.float16).min
        for example in examples:
            useful = example.inputs[self.task.in_time(example.lead)]
            means = [values.mean(axis=1) for values in self.task.by_signal(useful)]
            peaks.append([(_SIGNS[side] * means[k]).max(initial=lowest) for k, side in choices])
            disruptive.append(bool(np.isfinite(example.lead).any()))
        if len(set(disruptive)) < 2:
            raise InputError(
                "choosing a threshold's signal needs disruptive and clean training shots"
            )
        return choices[np.argmax([roc_auc_score(disruptive, peak) for peak in np.transpose(peaks)])]
