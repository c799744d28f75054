"""A JAX function with named inputs, outputs and state: all that the exporters need to know.

Nothing here, nor in `program`, `c` or `onnx_file`, knows of predictors. To export a function:

    def function(state, inputs):
        hidden = jnp.tanh(inputs["seen"] @ matrix + state["hidden"])
        return {"hidden": hidden}, {"action": jnp.clip(hidden[:3], -1, 1)}

    step = Step(
        function,
        state={"hidden": np.zeros(8, np.float32)},
        inputs=(Port("seen", "the sensors", labels=("ip in A", "q95")),),
        outputs=(Port("action", "rates of change", labels=("current", "gas", "heating")),),
        about=("A paragraph for the header.",),
    )
    episodes = [Episode({"seen": seen}, {"action": expected})]  # by another route than `function`
    write_export(folder, c_files(step, episodes, name="policy"))

`c_files` is in `frnn.export.c`, `onnx_files` in `frnn.export.onnx_file`, and `write_export` in
`frnn.export.folder`. Weights are whatever the function closes over.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-4
"""How far an export may be from its reference: absolute, and relative for values beyond 1."""

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class Port:
    """An input or output: a vector with a label for each element, or without labels a scalar."""

    name: str
    """An identifier in C."""
    meaning: str
    dtype: type[np.generic] = np.float32
    labels: tuple[str, ...] = ()
    optional: bool = False
    """For an input vector: C takes NULL for all zeros."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.labels),) if self.labels else ()

    @property
    def size(self) -> int:
        return len(self.labels) or 1


@dataclass(frozen=True)
class Step:
    function: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    """(state, inputs) to (state, outputs)."""
    state: Arrays
    """After a reset: pytrees of arrays, by name. May be empty."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    about: tuple[str, ...] = ()
    """Paragraphs of any text, for the header and the metadata."""
    constants: Mapping[str, float] = field(default_factory=dict)
    """For the caller, such as the period. In C each is a macro."""
    fading: tuple[str, ...] = ()
    """State that may decay for ever. C zeroes it below 1e-30, since subnormal numbers are slow."""

    @property
    def needs_float64(self) -> bool:
        """Whether to trace and call the function under `jax.enable_x64`."""
        return any(port.dtype == np.float64 for port in self.inputs)


class Episode(NamedTuple):
    """Reference vectors from one reset onwards: for each port, an array with a row a step."""

    inputs: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray]
    """NaN where any output will do."""


class Stage(NamedTuple):
    state: Any
    """Before a shot."""
    advance: Callable[..., tuple[Any, Any]]
    """(state, what it takes) to (state, what it gives)."""


def pushed(history: Any, row: Any) -> Any:
    """A history has its newest row last. The exporters make a ring of one that moves like this."""
    return history.__array_namespace__().concatenate([history[1:], row[None]])
