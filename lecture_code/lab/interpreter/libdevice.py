"""libdevice, which is CUDA's maths library, and the few instructions of inline PTX that kernels commonly use.

Where the card's function is approximate, this one works in float64 and rounds once.
"""

import functools
import operator
import re
from collections.abc import Callable

import numpy as np
import torch

from lecture_code.hardware import CpuCannotRun
from lecture_code.lab.interpreter import dots, floats
from lecture_code.lab.interpreter.arithmetic import exp, from_torch, high_half
from lecture_code.lab.interpreter.floats import Array, bits, flushed

Function = Callable[..., Array]


def _special(name: str) -> Function:
    def function(*args: Array) -> Array:
        import scipy.special  # It takes a third of a second.

        return getattr(scipy.special, name)(*args)

    return function


def _norm(*parts: Array) -> Array:
    """Infinity wins over NaN, but an overflow does not."""
    total = sum(np.minimum(np.abs(part), 1) for part in parts)
    infinite = functools.reduce(np.logical_or, map(np.isinf, parts))
    return np.where(np.isnan(total) & ~infinite, np.nan, functools.reduce(np.hypot, parts))


def _reciprocal_norm(*parts: Array) -> Array:
    size = _norm(*parts)
    return np.where(np.isinf(size), 0.5 / _norm(*(part / 2 for part in parts)), 1 / size)


def _sin_pi(x: Array) -> Array:
    nearest = np.rint(x)
    return np.where(x == nearest, 0 * x, np.sin(np.pi * (x - nearest)) * (1 - 2 * np.mod(nearest, 2)))


def _cos_pi(x: Array) -> Array:
    return _sin_pi(0.5 - np.abs(x - 2 * np.rint(x / 2))) + 0.0


def _round(x: Array) -> Array:
    """Ties go away from zero."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _remainder(x: Array, y: Array) -> Array:
    """x - n y, for the nearest whole n."""
    size, step = np.fmod(np.abs(x), 2 * np.abs(y)), np.abs(y)
    once = 2 * size > step
    size = np.where(once, size - step, size)
    return np.where(once & (2 * size >= step), size - step, size) * np.copysign(1, x)


def _upper_half(x: Array) -> Array:
    return (bits(np.where(np.abs(x) < 2.0**-1022, 0 * x, x)) >> 32 << 32).view(np.float64)


def _logb(x: Array) -> Array:
    return np.where(x == 0, -np.inf, np.where(np.isfinite(x), np.frexp(x)[1] - 1, np.abs(x)))


def _bessel(kind: str, order: Array, x: Array) -> Array:
    """`kind` is "j" or "y". For a huge argument SciPy loses the phase, and the function is just a fading wave."""
    size, phase = np.abs(x), (2 * order + (1 if kind == "j" else 3)) * np.pi / 4
    wave = (np.cos(size) * np.cos(phase) + np.sin(size) * np.sin(phase)) * np.sqrt(2 / np.pi / size)
    values = 0, wave, _special(f"{kind}0")(size), _special(f"{kind}1")(size)
    value = np.select(
        [np.isinf(x), size > 1e9, order == 0, order == 1], values, _special(f"{kind}v")(order, size)
    )
    return np.where(order < 0, np.nan, np.where(x < 0, (-1.0) ** order if kind == "j" else np.nan, 1) * value)


def _modified_bessel(order: int, x: Array) -> Array:
    half = np.exp(np.abs(x) / 2)  # The whole of it would overflow too early.
    return np.where(np.isinf(x), x if order else np.inf, _special(f"i{order}e")(x) * half * half)


def _next_after(x: Array, y: Array) -> Array:
    """In float32 it skips the subnormal numbers."""
    step = np.nextafter(x, y)
    return np.where((x == 0) & (bits(step) != bits(flushed(step))), np.copysign(2.0**-126, step), step)


def _whole_power(x: Array, n: Array) -> Array:
    """By squaring, with a rounding at each step."""
    power, size = np.ones_like(x), bits(np.abs(n))
    for place in range(int(size.max()).bit_length()):
        power, x = np.where(size >> place & 1, power * x, power), x * x
    return np.where(n < 0, 1 / power, power)


def _cube_root(x: Array) -> Array:
    """In float64, NumPy's is off by several ulps on processors without AVX-512."""
    return np.cbrt(x.astype(np.longdouble))


def _fast_divide(x: Array, y: Array) -> Array:
    """It multiplies by the reciprocal, which for a divisor over 2¹²⁶ is too small to keep."""
    return np.where(np.abs(y) > 2.0**126, x * np.copysign(0, y), x / y)


# They take float64, for float32 too, whose symbols end in "f".
_REAL: dict[str, Function] = {
    name: getattr(np, name)
    for name in """fabs floor ceil trunc rint sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    atan2 sinh cosh tanh asinh acosh atanh hypot pow fmod ldexp copysign isnan isinf signbit""".split()  # noqa: SIM905
}
_REAL |= {name: _special(name) for name in ("erf", "erfcx", "erfinv", "erfcinv")}
_REAL |= {
    "nearbyint": np.rint,
    "llrint": np.rint,
    "round": _round,
    "llround": _round,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1) + 0.0,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "remainder": _remainder,
    "logb": _logb,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _logb(x)),
    "scalbn": np.ldexp,
    "erfc": from_torch(torch.erfc),
    "exp10": lambda x: 10.0**x,
    "sinpi": _sin_pi,
    "cospi": _cos_pi,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frsqrt_rn": lambda x: 1 / np.sqrt(x),
    "cbrt": _cube_root,
    "rcbrt": lambda x: 1 / _cube_root(x),
    "rcp64h": lambda x: _upper_half(1 / _upper_half(x)),
    "norm3d": _norm,
    "norm4d": _norm,
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _reciprocal_norm),
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "lgamma": from_torch(torch.lgamma),
    "tgamma": _special("gamma"),
    "cyl_bessel_i0": functools.partial(_modified_bessel, 0),
    "cyl_bessel_i1": functools.partial(_modified_bessel, 1),
    **{f"{kind}n": functools.partial(_bessel, kind) for kind in "jy"},
    **{f"{kind}{n}": functools.partial(_bessel, kind, np.int32(n)) for kind in "jy" for n in (0, 1)},
    "fast_fdivide": _fast_divide,
    "fast_exp": lambda x: exp(x.astype(np.float32)),
    "fast_exp10": lambda x: np.exp2(x.astype(np.float32) * np.float32(np.log2(10))),
    "fast_pow": lambda x, y: np.exp2(y.astype(np.float32) * np.log2(x).astype(np.float32)),
}
# Triton builds the library so that float32's subnormal numbers count as zero. These have steps that keep them.
_KEEP_SUBNORMALS = {"exp", "exp10", "log", "log2", "log10", "copysign", "fdim", "tgamma", "erfinv"}
_KEEP_SUBNORMALS |= {"rhypot", "rnorm3d", "rnorm4d", "ldexp", "scalbn"}


def _byte_perm(x: Array, y: Array, selector: Array) -> Array:
    both = bits(y).astype(np.uint64) << 32 | bits(x)
    return sum((both >> 8 * (bits(selector) >> 4 * place & 7) & 255) << 8 * place for place in range(4))


def _reversed_bits(x: Array) -> Array:
    width = 8 * x.itemsize
    return sum((bits(x) >> place & 1) << width - 1 - place for place in range(width))


def _first_set(x: Array) -> Array:
    return np.where(x == 0, 0, np.bitwise_count(bits(x ^ x - 1)))


def _leading_zeros(x: Array) -> Array:
    return np.where(x == 0, 8 * x.itemsize, _first_set(_reversed_bits(x).view(x.dtype)) - 1)


# They take their arguments as they are, or as unsigned if the symbol starts with "u". It may end in "ll".
_BITWISE: dict[str, Function] = {
    "abs": np.abs,
    "llabs": np.abs,
    "clz": _leading_zeros,
    "popc": lambda x: np.bitwise_count(bits(x)),
    "brev": _reversed_bits,
    "ffs": _first_set,
    "byte_perm": _byte_perm,
    "mulhi": high_half,
    "mul64hi": high_half,
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "sad": lambda x, y, z: np.maximum(x, y) - np.minimum(x, y) + z,
    "hadd": lambda x, y: x.astype(np.int64) + y >> 1,
    "rhadd": lambda x, y: x.astype(np.int64) + y + 1 >> 1,
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | bits(low)).view(np.float64),
    "double2hiint": lambda x: bits(x) >> 32,
    "double2loint": bits,
    **dict.fromkeys(("nextafter", "nextafterf"), _next_after),
    **dict.fromkeys(("powi", "powif"), _whole_power),
}
_FORMULAS: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "fma": lambda x, y, z: x * y + z,
}
_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _in_mode(name: str, mode: str, dtype: np.dtype, *args: Array) -> Array:
    """An operation that is rounded correctly, in one of the four modes."""
    if name == "sqrt":  # The nearest root is either the answer or its neighbour.
        root = np.sqrt(*args)
        if mode == "rn":
            return root
        excess = floats.exactly(lambda root, x: (root * root - x) / x, "rn", np.float64, root, *args)
        if mode == "ru":
            return np.where(excess < 0, np.nextafter(root, np.inf), root)
        return np.where(excess > 0, np.nextafter(root, 0), root)
    if mode == "rn":
        return (floats.fma if name == "fma" else _FORMULAS[name])(*args)
    if mode == "rd" and name in ("add", "sub", "fma"):  # Rounding down, a sum that cancels is -0.
        turned = [arg if name == "fma" and place == 1 else -arg for place, arg in enumerate(args)]
        return -_in_mode(name, "ru", dtype, *turned)
    return floats.exactly(_FORMULAS[name], mode, dtype, *args)


def _converted(source: str, target: str, mode: str, dtype: np.dtype, x: Array) -> Array:
    if dtype.kind == "f":
        x = bits(x) if source[0] == "u" else x
        return flushed(x.astype(dtype) if mode == "rn" else floats.exactly(lambda x: x, mode, dtype, x))
    sign = "u" if target[0] == "u" else "i"
    return floats.to_integer(_TO_WHOLE[mode](flushed(x)), f"{sign}{dtype.itemsize}").view(dtype)


def call(symbol: str, args: list[Array], dtype: np.dtype) -> Array:
    """A function, by its symbol, such as "__nv_sinf"."""
    name = symbol.removeprefix("__nv_")
    if "_as_" in name:
        return args[0].view(dtype)
    if found := re.fullmatch(r"(\w+)2(\w+)_(r[nzdu])", name):
        return _converted(found[1], found[2], found[3], dtype, *args)
    if name in ("fma", "fmaf"):
        return flushed(floats.fma(*map(flushed, args)))
    if found := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_(r[nzdu])", name):
        return flushed(_in_mode(found[1], found[2], dtype, *map(flushed, args)))
    if function := _BITWISE.get(name.removeprefix("u").removesuffix("ll")):
        return np.asarray(function(*(map(bits, args) if name[0] == "u" else args))).astype(dtype)
    for known in name, name[:-1], name[:-1].removeprefix("fast_"):
        if known in _REAL:
            return _real(_REAL[known], args, dtype, name[:-1] in _KEEP_SUBNORMALS)
    raise CpuCannotRun(f"the external function {symbol}")


def _real(function: Function, args: list[Array], dtype: np.dtype, keeps_subnormals: bool) -> Array:
    flush: Function = np.asarray if keeps_subnormals else flushed
    result = np.asarray(function(*(flush(x).astype(np.float64) if x.dtype.kind == "f" else x for x in args)))
    return flush(result.astype(dtype)) if dtype.kind == "f" else floats.to_integer(result, dtype)


_INSTRUCTIONS: dict[str, Function] = {
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _REAL["rsqrt"],
}


def assembly(text: str, args: list[Array], dtypes: list[np.dtype], pack: int) -> Array:
    """`tl.inline_asm_elementwise`, if it is one of the instructions that we know."""
    text = " ".join(text.split())
    if text.startswith("griddepcontrol."):  # It orders launches, which never overlap here.
        return np.int32(0)
    found = re.fullmatch(r"\{? ?([\w.]+) \$0, ?\$1; ?\}?", text)
    if found and pack == 1 and [each.dtype for each in args] == dtypes == [np.float32]:
        if found[1] == "cvt.rna.tf32.f32":
            return dots.to_tf32(*args)
        if (parts := re.fullmatch(r"(\w+)\.approx(\.ftz)?\.f32", found[1])) and parts[1] in _INSTRUCTIONS:
            flush = flushed if parts[2] else np.asarray
            return flush(_INSTRUCTIONS[parts[1]](flush(*args)))
    raise CpuCannotRun(f"the inline PTX `{text[:60]}{'…' * (len(text) > 60)}`")
