"""A step as one ONNX file, which is tested in ONNX Runtime before it is written."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from frnn.export.program import trace
from frnn.primitives.errors import InputError
from frnn.primitives.step import TOLERANCE, Episode, Step

log = logging.getLogger(__name__)

VERSION = 1
_IR_VERSION = 8
"""The oldest version that has our operators, so that old runtimes load the file."""


def require_onnx() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError(f"ONNX needs the onnx extra: pip install 'frnn[onnx]' ({error})") from None


def onnx_files(step: Step, episodes: Sequence[Episode], name: str) -> dict[str, bytes]:
    """Raises InputError unless ONNX Runtime reproduces the episodes."""
    require_onnx()
    import onnx

    from frnn.export.onnx_graph import OPSET, Graph

    model = onnx.helper.make_model(
        Graph(trace(step), step, name).proto,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="frnn",
        doc_string="\n\n".join(step.about),
    )
    constants = {"version": VERSION, **step.constants}
    labels = {port.name: port.labels for port in (*step.inputs, *step.outputs) if port.labels}
    onnx.helper.set_model_props(
        model, {key: json.dumps(value) for key, value in (constants | labels).items()}
    )
    onnx.checker.check_model(model, full_check=True)
    content = model.SerializeToString()
    difference = _largest_difference(session_for(content), step, episodes)
    if not difference <= TOLERANCE:
        raise InputError(
            f"ONNX Runtime differs from the reference by {difference:.2g}, where {TOLERANCE:g} is "
            "allowed, so nothing was written"
        )
    log.info("ONNX Runtime is within %.2g of the reference", difference)
    return {f"{name}.onnx": content}


def session_for(model: bytes) -> Any:
    """An ONNX Runtime session that uses one thread of the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def play(session: Any, inputs: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Give the outputs of each time step after a reset. Each input has one row for each step."""
    names = [output.name for output in session.get_outputs()]
    state = np.zeros(session.get_inputs()[-1].shape)
    for row in zip(*inputs.values(), strict=True):
        given = dict(zip(inputs, map(np.asarray, row), strict=True))
        *outputs, state = session.run(names, given | {"state": state})
        yield dict(zip(names, outputs, strict=False))


def _largest_difference(session: Any, step: Step, episodes: Sequence[Episode]) -> float:
    differences = [np.zeros(1)]
    for inputs, expected in episodes:
        typed = {port.name: inputs[port.name].astype(port.dtype) for port in step.inputs}
        steps = list(play(session, typed))
        for name, wanted in expected.items():
            found = np.array([outputs[name] for outputs in steps], np.float64)
            compared = ~np.isnan(wanted) & (found != wanted)
            found, wanted = found[compared], wanted[compared].astype(np.float64)
            differences.append(np.abs(found - wanted) / np.maximum(1, np.abs(wanted)))
    return float(np.concatenate(differences).max())
