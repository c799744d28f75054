"""Half-precision products under a dynamic loss scale.

Small gradients underflow in float16, so the loss is multiplied by a scale before differentiation.
The scale feels its way to just under overflow: it halves when a step overflows, and doubles after
a run of steps that did not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = {"fp32": jnp.float32, "fp16": jnp.float16, "bf16": jnp.bfloat16}

_FIRST_SCALE, _LARGEST_SCALE = 2.0**12, 2.0**24
_STEPS_TO_DOUBLE = 500
_FIRST_WITH_TENSOR_CORES = 7.0


def resolve_precision(wanted: str, device: jax.Device) -> str:
    """Turn `auto` into the fastest precision that is safe on the device.

    CPUs and old GPUs only emulate half precision. Tensor cores run fp16 and bf16 equally fast,
    and fp16 keeps three more bits.
    """
    if wanted != "auto":
        return wanted
    if device.platform == "tpu":
        return "bf16"
    try:
        return "fp16" if float(device.compute_capability) >= _FIRST_WITH_TENSOR_CORES else "fp32"
    except (AttributeError, ValueError):  # not an NVIDIA GPU
        return "fp32"


class LossScale(NamedTuple):
    """Always a power of two, so scaling loses no bits and float32 can share the same step."""

    value: jax.Array | np.float32 = np.float32(_FIRST_SCALE)
    good_steps: jax.Array | np.int32 = np.int32(0)

    def adjusted(self, finite: jax.Array) -> "LossScale":
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good_steps == _STEPS_TO_DOUBLE, 2.0, 1.0), 0.5)
        value = jnp.clip(self.value * factor, 1.0, _LARGEST_SCALE)
        return LossScale(value, good_steps % _STEPS_TO_DOUBLE)
