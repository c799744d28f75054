"""Complex arrays as pairs of real ones, since neither exporter has complex numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frnn.export.program.arithmetic import ARITHMETIC
from frnn.export.program.builder import Addresses, Builder, Unsupported
from frnn.export.program.movement import Rule

_LINEAR = ("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "scatter")
_LOOKUPS = ("gather", "dynamic_slice", "dynamic_update_slice")


class Pair(NamedTuple):
    real: Addresses
    imag: Addresses


def on_parts(rule: Rule, operands: Sequence[Any], given: dict[str, Any]) -> Any:
    """Apply a rule to the real and the imaginary part. Real operands, as indices, serve both."""
    real, imag = (
        rule(*(x[part] if isinstance(x, Pair) else x for x in operands), **given) for part in (0, 1)
    )
    return list(map(Pair, real, imag)) if isinstance(real, list) else Pair(real, imag)


def with_complex(b: Builder, name: str, rule: Rule | None, operands: Any, given: Any) -> Any:
    """Translate a primitive that takes or gives a complex array. `rule` is its real form."""
    x, y = operands[0], operands[-1]
    if rule and name in (*_LINEAR, *_LOOKUPS):
        return on_parts(rule, [b, *operands], given)
    match name:
        case "complex":
            return Pair(*np.broadcast_arrays(x, y))
        case "real" | "imag":
            return getattr(x, name)
        case "conj":
            return Pair(x.real, b.apply("neg", x.imag))
        case "convert_element_type":
            dtype = np.zeros((), given["new_dtype"]).real.dtype
            parts = x if isinstance(x, Pair) else (x, b.like(x, np.zeros(x.shape)))
            pair = Pair(*(b.apply("convert", part, dtype=dtype) for part in parts))
            return pair if np.dtype(given["new_dtype"]).kind == "c" else pair.real
        case "mul" | "dot_general" if isinstance(x, Pair) and isinstance(y, Pair):
            rr, ri, ir, ii = (ARITHMETIC[name](b, one, other, **given) for one in x for other in y)
            return Pair(b.apply("sub", rr, ii), b.apply("add", ri, ir))
        case "div":
            above = with_complex(b, "mul", None, [x, with_complex(b, "conj", None, [y], {})], {})
            return Pair(*(b.apply("div", part, _norm(b, y)) for part in above))
        case "abs":
            return b.apply("sqrt", _norm(b, x))
        case "exp":
            size = b.apply("exp", x.real)
            return Pair(*(b.apply("mul", size, b.apply(turn, x.imag)) for turn in ("cos", "sin")))
        case "eq" | "ne":
            equal = b.apply("and", b.apply("eq", x.real, y.real), b.apply("eq", x.imag, y.imag))
            return equal if name == "eq" else b.apply("not", equal)
    raise Unsupported(f"the JAX primitive '{name}' of complex numbers")


def _norm(b: Builder, x: Pair) -> Addresses:
    return b.apply("add", b.apply("mul", x.real, x.real), b.apply("mul", x.imag, x.imag))
