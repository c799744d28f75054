"""The nodes of a program, and the builder that makes them and folds constants.

Each element of each node has an address, and an array is a NumPy array of addresses. Slicing,
transposing, joining and the like then merely rearrange addresses, however many follow each other,
and leave at most one `take` where something is computed from the result.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import special


@dataclass(frozen=True, eq=False)
class Node:
    """One operation, whose result is a flat array of `size` elements.

    | op                     | operands       | detail |
    | input, state           |                | its name |
    | constant               |                | its values |
    | take                   | sources        | places in the sources laid end to end |
    | lookup                 | table, places  | (the places are within the table) |
    | product                | left, right    | (batch, rows, inner, columns) |
    | reduce                 | values         | (add, mul, min or max; outer, reduced, inner) |
    | any of `ELEMENTWISE`   | of this size, or of size 1 | |
    """

    op: str
    dtype: np.dtype
    size: int
    operands: tuple["Node", ...] = field(default=(), repr=False)
    detail: Any = None
    scope: str = ""
    """The `jax.named_scope` that the node came from, which becomes a comment in C."""


class Memory(NamedTuple):
    """One array of state, as rows of `width`, and how a step changes it.

    If it `slides`, every row first moves one place towards the front, as in a delay line.
    """

    node: Node
    initial: np.ndarray
    update: Node
    """The new content of `rows`, end to end."""
    rows: tuple[int, ...]
    width: int
    slides: bool
    fades: bool


class Program(NamedTuple):
    nodes: list[Node]
    """Only the nodes that are needed, each after its operands."""
    outputs: dict[str, Node]
    memories: list[Memory]


class Run(NamedTuple):
    """Neighbouring elements that a `take` copies together."""

    source: Node
    start: int
    to: int
    length: int


def runs_of(sources: Sequence[Node], places: np.ndarray) -> list[Run]:
    offsets = np.cumsum([0, *(source.size for source in sources)])
    which = offsets.searchsorted(places, side="right") - 1
    breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(which) != 0)) + 1
    return [
        Run(sources[which[first]], int(places[first] - offsets[which[first]]), first, end - first)
        for first, end in zip([0, *breaks.tolist()], [*breaks.tolist(), len(places)], strict=True)
    ]


Addresses = np.ndarray

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "pow", "sqrt", "exp", "expm1", "log", "log1p")},
    **{op: getattr(np, op) for op in ("sin", "cos", "atan", "asinh", "tanh")},
    **{op: getattr(np, op) for op in ("abs", "floor", "ceil", "rint", "isnan")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # folding truncates that of integers, as JAX, C and ONNX do
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "logistic": special.expit,
    "erf": special.erf,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "convert": np.asarray,
}
_TESTS = ("eq", "lt", "le", "isnan")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}
_TYPES = ("bool", "int32", "int64", "float32", "float64")


class Unsupported(Exception):
    """Its message names what a program cannot do."""


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.scope = ""
        self._starts = [0]
        self._made: dict[object, Addresses] = {}

    def add(
        self, op: str, dtype: DTypeLike, shape: Sequence[int], *operands: Node, detail: Any = None
    ) -> Addresses:
        """Add a node, unless the same has been computed before, and give its addresses."""
        dtype, size = np.dtype(dtype), math.prod(shape)
        if op != "constant" and dtype.name not in _TYPES:
            raise Unsupported(f"numbers of type {dtype.name}")
        content = detail.tobytes() if isinstance(detail, np.ndarray) else detail
        key = (op, dtype, size, operands, content)
        if key not in self._made:
            self.nodes.append(Node(op, dtype, size, operands, detail, self.scope))
            self._made[key] = np.arange(self._starts[-1], self._starts[-1] + size)
            self._starts.append(self._starts[-1] + size)
        return self._made[key].reshape(shape)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Addresses:
        values = np.asarray(values, dtype)
        return self.add("constant", values.dtype, values.shape, detail=values.ravel())

    def like(self, x: Addresses, values: ArrayLike) -> Addresses:
        return self.constant(values, self.dtype(x))

    def dtype(self, x: Addresses) -> np.dtype:
        return self.nodes[self._owner(x)].dtype

    def known(self, x: Addresses) -> np.ndarray | None:
        """The values at these addresses, or None unless all of them are constant."""
        if not x.size or self.nodes[self._owner(x)].op != "constant":
            return None
        owners = self._owners(x)
        values = np.empty(x.shape, self.dtype(x))
        for owner in np.flatnonzero(np.bincount(owners.ravel())):
            if self.nodes[owner].op != "constant":
                return None
            own = owners == owner
            values[own] = self.nodes[owner].detail[x[own] - self._starts[owner]]
        return values

    def node(self, x: Addresses) -> Node:
        """A node that holds just these elements, in this order."""
        x = x.ravel()
        if (values := self.known(x)) is not None:
            x = self.constant(values)
        owners = self._owners(x)
        first = self.nodes[owners[0]]
        if np.array_equal(x, self._starts[owners[0]] + np.arange(first.size)):
            return first
        used = np.unique(owners)
        sources = [self.nodes[owner] for owner in used]
        offsets = np.cumsum([0, *(source.size for source in sources)])[:-1]
        places = x + (offsets - np.take(self._starts, used))[used.searchsorted(owners)]
        return self.node(self.add("take", first.dtype, x.shape, *sources, detail=places))

    def apply(self, op: str, *operands: Addresses, dtype: DTypeLike | None = None) -> Addresses:
        """Apply an elementwise operation. The operands are broadcast."""
        arrays = [np.asarray(array) for array in np.broadcast_arrays(*operands)]
        dtype = bool if op in _TESTS else self.dtype(arrays[-1]) if dtype is None else dtype
        values = [self.known(array) for array in arrays]
        if all(value is not None for value in values):
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(ELEMENTWISE[op](*values)).astype(dtype))
        if op == "select" and values[0] is not None:
            return np.where(values[0], *arrays[1:])
        if op == "convert" and self.dtype(arrays[0]) == dtype:
            return arrays[0]
        if op in _NEUTRAL:
            for side in (1,) if op in ("sub", "div") else (0, 1):
                if np.all(values[side] == _NEUTRAL[op]):
                    return arrays[1 - side]
        nodes = [self.node(_collapsed(*pair)) for pair in zip(arrays, values, strict=True)]
        shape = arrays[0].shape
        if all(node.size == 1 for node in nodes):
            return np.broadcast_to(self.add(op, dtype, (), *nodes), shape)
        return self.add(op, dtype, shape, *nodes)

    def product(self, left: Addresses, right: Addresses) -> Addresses:
        """Multiply (batch, rows, inner) by (batch, inner, columns). Constants move to the right."""
        if (values := self.known(left)) is not None:
            if (others := self.known(right)) is not None:
                return self.constant(values @ others)
            return self.product(right.mT, left.mT).mT
        sizes = (*left.shape, right.shape[2])
        shape, operands = (*sizes[:2], sizes[3]), (self.node(left), self.node(right))
        return self.add("product", self.dtype(left), shape, *operands, detail=sizes)

    def reduce(self, op: str, x: Addresses, axes: Sequence[int]) -> Addresses:
        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
        if math.prod(shape) == x.size:
            return x.reshape(shape)
        if (values := self.known(x)) is not None:
            return self.like(x, ELEMENTWISE[op].reduce(values, tuple(axes)))  # type: ignore[attr-defined]
        first = min(axes)
        x = np.moveaxis(x, sorted(axes), range(first, first + len(axes)))
        sizes = math.prod(shape[:first]), x.size // math.prod(shape), math.prod(shape[first:])
        return self.add("reduce", self.dtype(x), shape, self.node(x), detail=(op, *sizes))

    def lookup(self, table: Addresses, places: Addresses) -> Addresses:
        """`places` count along the flattened table, and must lie within it."""
        if table.size == 1:
            return np.broadcast_to(table.flat[0], places.shape)
        if (values := self.known(places)) is not None:
            return np.asarray(table.ravel()[values])
        operands = self.node(table), self.node(places)
        return self.add("lookup", self.dtype(table), places.shape, *operands)

    def _owner(self, x: Addresses) -> int:
        return bisect.bisect_right(self._starts, x.flat[0]) - 1

    def _owners(self, x: Addresses) -> np.ndarray:
        return np.asarray(np.searchsorted(self._starts, x, side="right") - 1)


def _collapsed(x: Addresses, values: np.ndarray | None) -> Addresses:
    """Reduce an array to a single element, if all its elements are the same."""
    compared = x if values is None else values
    same = np.array_equal(compared, np.full_like(compared, compared.flat[0]), equal_nan=True)
    return x.ravel()[:1] if same else x
