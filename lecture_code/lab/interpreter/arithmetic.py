"""The operations of Triton's IR that work on one element at a time.

As in the IR, an integer has no sign of its own: it is kept as a signed one, and each operation says how it reads it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from lecture_code.lab.interpreter import floats
from lecture_code.lab.interpreter.floats import Array, bits, flushed

Binary = Callable[[Array, Array], Array]


def _on_masks(operation: Binary, on_masks: Binary) -> Binary:
    """A mask is an integer of one bit, so that true + true is false."""
    return lambda a, b: (on_masks if a.dtype == np.bool_ else operation)(a, b)


def _unsigned(operation: Binary) -> Binary:
    return lambda a, b: operation(bits(a), bits(b)).view(a.dtype)


def _compare_unsigned(comparison: Binary) -> Binary:
    return lambda a, b: comparison(bits(a), bits(b))


def _shift(operation: Binary) -> Binary:
    """The card reads 32 bits of the distance. Like NumPy, it shifts all bits out if that is the width or more."""
    return _on_masks(lambda a, b: operation(a, b & 0xFFFFFFFF if b.itemsize == 8 else b), lambda a, _: a)


def quotient(a: Array, b: Array) -> Array:
    """C's division, which rounds towards zero."""
    return (a - np.fmod(a, b)) // b


def high_half(a: Array, b: Array) -> Array:
    """The upper half of the product's bits."""
    wide: Any = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    product = np.asarray(a).astype(wide) * np.asarray(b).astype(wide)
    return np.asarray(product >> 8 * a.itemsize).astype(a.dtype)


def _extreme(choose: Binary, merge_signs: Binary) -> Binary:
    """NumPy's choice between -0 and +0 depends on the processor. For a GPU, +0 is the larger."""
    return lambda a, b: np.where(a == b, merge_signs(bits(a), bits(b)).view(a.dtype), choose(a, b))


maximum, minimum = _extreme(np.fmax, np.bitwise_and), _extreme(np.fmin, np.bitwise_or)
_maximum_or_nan, _minimum_or_nan = _extreme(np.maximum, np.bitwise_and), _extreme(np.minimum, np.bitwise_or)


def _clamp(x: Array, low: Array, high: Array, rule: Any) -> Array:
    if rule == tl.PropagateNan.ALL:
        return _minimum_or_nan(_maximum_or_nan(x, low), high)
    if np.all(low == -high):  # Then it is one instruction, which keeps the sign even of a NaN.
        return np.copysign(minimum(np.abs(x), np.abs(high)), floats.with_a_gpus_nans(x))
    return minimum(maximum(x, low), high)


def exp(x: Array) -> Array:
    """For float32 the card has only 2ˣ, and the rounding of this product is most of its error."""
    return np.exp2(x * np.float32(np.log2(np.e))) if x.dtype == np.float32 else np.exp(x)


def from_torch(function: Callable[..., Any]) -> Callable[[Array], Array]:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


def _without_subnormals(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: flushed(function(flushed(x)))


# By the builder's names for them, less "create_".
OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": _on_masks(np.add, np.bitwise_xor),
    "sub": _on_masks(np.subtract, np.bitwise_xor),
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": _shift(np.left_shift),
    "lshr": _shift(_unsigned(np.right_shift)),
    "ashr": _shift(np.right_shift),
    "umulhi": _unsigned(high_half),
    "iabs": np.abs,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": _unsigned(np.minimum),
    "maxui": _unsigned(np.maximum),
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "precise_divf": np.divide,
    "approx_divf": np.divide,
    "frem": floats.remainder,
    "fneg": np.negative,
    "fabs": np.abs,
    "fma": floats.fma,
    "minnumf": minimum,
    "maxnumf": maximum,
    "minimumf": _minimum_or_nan,
    "maximumf": _maximum_or_nan,
    "clampf": _clamp,
    "exp": exp,
    "erf": _without_subnormals(from_torch(torch.erf)),
    "sin": _without_subnormals(np.sin),
    "cos": np.cos,
    "exp2": _without_subnormals(np.exp2),
    "log": np.log,
    "log2": np.log2,
    "sqrt": _without_subnormals(np.sqrt),
    "precise_sqrt": np.sqrt,
    "rsqrt": _without_subnormals(lambda x: 1 / np.sqrt(x)),
    "floor": _without_subnormals(np.floor),
    "ceil": _without_subnormals(np.ceil),
    "icmpEQ": np.equal,
    "icmpNE": np.not_equal,
    "fcmpOEQ": np.equal,
    "fcmpUNE": np.not_equal,
}
for _name, _comparison in {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}.items():
    OPERATIONS |= {
        f"fcmpO{_name}": _comparison,
        f"icmpS{_name}": _comparison,
        f"icmpU{_name}": _compare_unsigned(_comparison),
    }
# Their result is undefined where the divisor is 0.
DIVISIONS: dict[str, Binary] = {
    "sdiv": quotient,
    "srem": np.fmod,
    "udiv": _unsigned(np.floor_divide),
    "urem": _unsigned(np.fmod),
}
