"""A program as an ONNX graph, whose whole state is one float64 vector that begins as zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from frnn.export.program import Memory, Node, Program, runs_of
from frnn.primitives.step import Port, Step

OPSET = 17
STATE, NEXT_STATE = "state", "next_state"

_RENAMED = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "isnan": "IsNaN", "rint": "Round"}
_RENAMED |= {"logistic": "Sigmoid", "select": "Where", "lookup": "Gather"}
_REDUCTIONS = {"mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}
_MOST_SLICES = 8


class Graph:
    """Making one translates the program. The result is `proto`."""

    def __init__(self, program: Program, step: Step, name: str) -> None:
        self._operations: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._names: dict[Node, str] = {}

        # The first element says that a step has been taken. Until then the rest is ignored.
        begun, size = self._cast(self._slice(STATE, 0, 1), bool), 1
        for memory in program.memories:
            node = memory.node
            value = self._cast(self._slice(STATE, size, node.size), node.dtype)
            if memory.initial.any():
                value = self._select(node.dtype, begun, value, self._constant(memory.initial))
            self._names[node], size = value, size + node.size
        for node in program.nodes:
            if node.op not in ("state", "constant"):
                self._names[node] = self._translate(node)
        for port in step.outputs:
            value = self._shaped(self._name(program.outputs[port.name]), port.shape)
            self._add("Identity", value, name=port.name)
        following = [self._cast(self._next(memory), np.float64) for memory in program.memories]
        self._add("Concat", self._constant([1.0]), *following, axis=0, name=NEXT_STATE)

        state = Port(STATE, "All zeros after a reset, then the last next_state.", np.float64)
        after = Port(NEXT_STATE, "The state for the next step.", np.float64)
        inputs = [*map(_declared, step.inputs), _declared(state, (size,))]
        outputs = [*map(_declared, step.outputs), _declared(after, (size,))]
        self.proto = helper.make_graph(self._operations, name, inputs, outputs, self._constants)

    def _translate(self, node: Node) -> str:
        if node.op == "input":
            return self._shaped(node.detail, [node.size])
        if node.op == "take":
            return self._take(node.operands, node.detail)
        if node.op == "product":
            batch, rows, inner, columns = node.detail
            # The runtime packs a constant matrix beforehand only if it has two axes.
            stack = [batch] if batch > 1 else []
            left = self._matrix(node.operands[0], [*stack, rows, inner])
            right = self._matrix(node.operands[1], [*stack, inner, columns])
            return self._shaped(self._add("MatMul", left, right), [node.size])
        x = list(map(self._name, node.operands))
        match node.op:
            case "reduce":
                op, *shape = node.detail
                values = self._shaped(x[0], shape)
                if op == "add":
                    values = self._add("ReduceSum", values, self._constant([1]))
                else:
                    values = self._add(_REDUCTIONS[op], values, axes=[1])
                return self._shaped(values, [node.size])
            case "convert":
                return self._cast(x[0], node.dtype)
            case "select":
                return self._select(node.dtype, *x)
            case "rem":
                return self._add("Mod", *x, fmod=1)
            case "expm1":  # ONNX has neither; in float64 the plain formulas lose nothing of float32
                power = self._add("Exp", self._cast(x[0], np.float64))
                return self._cast(self._add("Sub", power, self._constant([1.0])), node.dtype)
            case "log1p":
                total = self._add("Add", self._cast(x[0], np.float64), self._constant([1.0]))
                return self._cast(self._add("Log", total), node.dtype)
        return self._add(_RENAMED.get(node.op, node.op.capitalize()), *x)

    def _take(self, sources: Sequence[Node], places: np.ndarray) -> str:
        runs = runs_of(sources, places)
        if len(runs) <= _MOST_SLICES:
            return self._joined(
                [
                    self._name(source)
                    if length == source.size
                    else self._slice(self._name(source), start, length)
                    for source, start, _, length in runs
                ]
            )
        joined = self._joined(list(map(self._name, sources)))
        return self._add("Gather", joined, self._constant(places, np.int32))

    def _next(self, memory: Memory) -> str:
        if not memory.slides:
            return self._name(memory.update)
        size, width = memory.node.size, memory.width
        places = np.arange(width, size + width).reshape(-1, width)
        places[list(memory.rows)] = size + np.arange(memory.update.size).reshape(-1, width)
        return self._take((memory.node, memory.update), places.ravel())

    def _select(self, dtype: np.dtype, *x: str) -> str:
        """ONNX Runtime has no Where of booleans."""
        if dtype != np.bool_:
            return self._add("Where", *x)
        cases = (self._cast(case, np.int32) for case in x[1:])
        return self._cast(self._add("Where", x[0], *cases), bool)

    def _name(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._constant(node.detail)
        return self._names[node]

    def _matrix(self, node: Node, shape: list[int]) -> str:
        if node.op == "constant":
            return self._constant(node.detail.reshape(shape))
        return self._shaped(self._name(node), shape)

    def _joined(self, parts: list[str]) -> str:
        return self._add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _slice(self, x: str, start: int, length: int) -> str:
        return self._add("Slice", x, self._constant([start]), self._constant([start + length]))

    def _shaped(self, x: str, shape: Sequence[int]) -> str:
        return self._add("Reshape", x, self._constant(shape, np.int64))

    def _cast(self, x: str, dtype: DTypeLike) -> str:
        return self._add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant.{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def _add(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{op}.{len(self._operations)}"
        self._operations.append(helper.make_node(op, inputs, [name], **attributes))
        return name


def _declared(port: Port, shape: tuple[int, ...] | None = None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, kind, shape or port.shape, port.meaning)
