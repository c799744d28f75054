"""The step that training calls, made ready to be timed."""

import jax
import numpy as np

from frnn.hardware.devices import first_replica, replicate
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel
from frnn.models.settings import TargetSettings
from frnn.models.targets import Objective
from frnn.tools.bench.workload import WARNING, Workload, milliseconds
from frnn.train.augment import Augmentation, SampleWeights
from frnn.train.step import (
    BatchIndices,
    Epoch,
    LossScale,
    Progress,
    TrainState,
    descent_direction,
    make_step,
)


class ProductStep:
    """Called as an epoch does: with the tape and the rows to play already on the device.

    Creating this compiles, which threads can do side by side.
    """

    def __init__(self, work: Workload, loop: RnnBackend, device: jax.Device) -> None:
        blueprint = NetworkModel(work.model, work.channels, 1, loop)
        direction = descent_direction(work.optimiser)
        objective = Objective(TargetSettings(warning=WARNING))
        self._train = make_step(blueprint, objective, direction, [device], Augmentation())
        weights = blueprint.initial_weights(seed=0)
        moments, lanes = jax.jit(
            lambda: (direction.init(weights), blueprint.init_state(weights, work.rows.shape[1]))
        )()
        reel = BatchIndices(
            work.tape._replace(inputs=work.tape.inputs.astype(loop.dtype)),
            work.rows.T[:, None],  # the one patch, which is played again and again
            seed=np.array(0, np.uint32),
        )
        epoch = Epoch(
            SampleWeights.plain(work.tape.shot[-1] + 1, sum(work.channels)),
            rates=np.array([work.optimiser.learning_rate], np.float32),
            weight=np.array(1 / work.rows.size, np.float32),
        )
        self._carried = replicate(
            (TrainState(weights, moments, LossScale()), Progress(lanes)), [device]
        )
        self._fixed = replicate((reel, epoch), [device])
        self.parameters = sum(weight.size for weight in weights.values())
        self.peak_bytes = self._compile()
        """Of the device's memory that the step holds: its arguments, results and scratch."""

    def _compile(self) -> int:
        lowered = self._train.lower(*self._carried, *self._fixed)  # type: ignore[attr-defined]
        plan = lowered.compile().memory_analysis()
        given = plan.argument_size_in_bytes - plan.alias_size_in_bytes
        return given + plan.output_size_in_bytes + plan.temp_size_in_bytes

    def __call__(self) -> None:
        self._carried = self._train(*self._carried, *self._fixed)

    def wait(self) -> None:
        jax.block_until_ready(self._carried)

    def milliseconds(self) -> float:
        elapsed = milliseconds(self, self.wait)
        done = first_replica(self._carried[1])
        if not np.isfinite(done.loss) or done.skipped == done.steps:
            raise RuntimeError("the step that was timed does not train")
        return elapsed
