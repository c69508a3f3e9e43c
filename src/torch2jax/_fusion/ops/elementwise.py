"""Arithmetic, comparisons, logic and casts."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import (
    cast,
    common_dtype,
    conj,
    is_bool,
    is_complex,
    is_float,
    is_integer,
    widened,
)
from .table import Op, pointwise, rule


def _complex_sqrt(x: Array) -> Array:
    """On the negative axis, the sign of a zero says which side of the cut is meant."""
    root = lax.sqrt(x)
    return lax.complex(root.real, jnp.copysign(root.imag, x.imag))


_FOR_ANY_NUMBERS: dict[str, Callable[..., Any]] = {
    "neg": lax.neg,
    "sqrt": lambda x: _complex_sqrt(x) if is_complex(x) else lax.sqrt(x),
    "rsqrt": lax.rsqrt,
    "exp": lax.exp,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "sinh": lax.sinh,
    "cosh": lax.cosh,
    "tanh": lax.tanh,
    "mul.Tensor mul.Scalar": jnp.multiply,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "_conj _conj_physical conj_physical": conj,
    "_neg_view": lax.neg,
}
# The complex forms of the inverse functions are left to torch, whose branch cuts differ.
_FOR_REAL_NUMBERS: dict[str, Callable[..., Any]] = {
    "asin": lax.asin,
    "acos": lax.acos,
    "atan": lax.atan,
    "asinh": lax.asinh,
    "acosh": lax.acosh,
    "atanh": lax.atanh,
    "atan2": jnp.arctan2,
    "exp2": lambda x: jnp.power(2, x),  # lax.exp2 is not exact for whole numbers.
    "hypot": jnp.hypot,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "fmax": lambda a, b: jnp.where((a > b) | (b != b), a, b),
    "fmin": lambda a, b: jnp.where((a < b) | (b != b), a, b),
    "clamp_min clamp_min.Tensor": jnp.maximum,
    "clamp_max clamp_max.Tensor": jnp.minimum,
    "copysign.Tensor copysign.Scalar": jnp.copysign,
    "logaddexp": jnp.logaddexp,
    "logaddexp2": jnp.logaddexp2,
    "frac": lambda x: x - jnp.trunc(x),
    "floor": lambda x: lax.floor(x) if is_float(x) else x,
    "ceil": lambda x: lax.ceil(x) if is_float(x) else x,
    "trunc": lambda x: jnp.trunc(x) if is_float(x) else x,
    "round": lambda x: jnp.rint(x) if is_float(x) else x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "gcd": jnp.gcd,
    "lcm": jnp.lcm,
    "bitwise_not": jnp.invert,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": jnp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": jnp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": jnp.bitwise_xor,
}
for _name, _formula in (_FOR_ANY_NUMBERS | _FOR_REAL_NUMBERS).items():
    pointwise(_name, _formula, complex_too=_name in _FOR_ANY_NUMBERS)

for _side, _formula in (("left", jnp.left_shift), ("right", jnp.right_shift)):
    for _overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"):
        pointwise(f"bitwise_{_side}_shift.{_overload}", _formula)
    pointwise(f"__{_side[0]}shift__.Tensor __{_side[0]}shift__.Scalar", _formula)


def _scaled(op: Op, x: Any, alpha: Any) -> Array:
    return op.promote(x) if alpha == 1 else op.promote(x) * op.promote(alpha)


@rule("add.Tensor add.Scalar", complex_too=True)
def _add(op: Op, a: Any, b: Any, alpha: Any) -> Array:
    return op.promote(a) + _scaled(op, b, alpha)


@rule("sub.Tensor sub.Scalar", complex_too=True)
def _sub(op: Op, a: Any, b: Any, alpha: Any) -> Array:
    return op.promote(a) - _scaled(op, b, alpha)


@rule("rsub.Tensor rsub.Scalar", complex_too=True)
def _rsub(op: Op, a: Any, b: Any, alpha: Any) -> Array:
    return _sub(op, b, a, alpha)


@rule("div.Tensor div.Scalar", complex_too=True)
def _divide(op: Op, a: Any, b: Any) -> Array:
    return op.divide(op.promote(a), op.promote(b) if isinstance(b, Array) else b)


rule("reciprocal", complex_too=True)(lambda op, x: _divide(op, 1, x))


@rule("addcdiv", complex_too=True)
def _add_quotient(op: Op, x: Array, a: Array, b: Array, value: Any) -> Array:
    return op.promote(x) + op.divide(_scaled(op, a, value), op.promote(b))


def _division_operands(op: Op, a: Any, b: Any) -> tuple[Array, Array]:
    a, b = op.promote(a), op.promote(b)
    if is_integer(b) and 0 not in op.shape:
        op.require(b != 0)
    return jnp.broadcast_to(a, op.shape), jnp.broadcast_to(b, op.shape)


@rule("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def _rounded_division(op: Op, a: Any, b: Any, mode: str | None = "floor") -> Array:
    a, b = _division_operands(op, a, b)
    if mode is None:
        return op.divide(a, b)
    if is_integer(a):
        return lax.div(a, b) if mode == "trunc" else jnp.floor_divide(a, b)
    if mode == "trunc":
        return jnp.trunc(cast(op.divide(a, b), op.dtype))
    rest = lax.rem(a, b)
    quotient = jnp.rint(op.divide(a - rest, b)) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return jnp.where(b == 0, a / b, jnp.where(quotient == 0, jnp.copysign(0, a / b), quotient))


@rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(op: Op, a: Any, b: Any) -> Array:
    a, b = _division_operands(op, a, b)
    rest = lax.rem(a, b)
    return jnp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@rule("fmod.Tensor fmod.Scalar")
def _fmod(op: Op, a: Any, b: Any) -> Array:
    return lax.rem(*_division_operands(op, a, b))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", complex_too=True)
def _pow(op: Op, base: Any, exponent: Any) -> Array:
    base = op.promote(base)
    if isinstance(exponent, int | float):
        if is_bool(base):
            return base | (exponent == 0)
        if exponent in (0.5, -0.5):
            return lax.sqrt(base) if exponent > 0 else lax.rsqrt(base)
        if exponent in range(-2, 9):
            return lax.integer_pow(base, int(exponent))
    exponent = op.promote(exponent)
    if not is_integer(base):
        return jnp.power(base, exponent)
    result, square = jnp.ones(op.shape, base.dtype), base
    for bit in range(7):  # The power of an odd number can wrap around, and needs the later bits.
        result = jnp.where((exponent >> bit) & 1, result * square, result)
        square = square * square

    def next_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    state = result, square, jnp.maximum(exponent, 0) >> 7
    result = lax.while_loop(lambda state: jnp.any(state[2]), next_bit, state)[0]
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


@rule("clamp clamp.Tensor")
def _clamp(op: Op, x: Array, low: Any, high: Any) -> Array:
    x = op.promote(x)
    x = x if low is None else jnp.maximum(x, op.promote(low))
    return x if high is None else jnp.minimum(x, op.promote(high))


@rule("lerp.Scalar lerp.Tensor")
def _lerp(op: Op, start: Array, end: Array, weight: Any) -> Array:
    """It starts from the nearer end, so that both ends are exact."""
    start, end, weight = op.promote(start), op.promote(end), op.promote(weight)
    step = end - start
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * step, end - step * (1 - weight))


@rule("round.decimals", widen=True)
def _round_decimals(op: Op, x: Array, decimals: int) -> Array:
    scale = lax.optimization_barrier(cast(10.0 ** abs(decimals), x.dtype))
    if decimals >= 0:
        return op.divide(jnp.rint(x * scale), scale)
    return jnp.rint(op.divide(x, scale)) * scale


@rule("abs", complex_too=True)
def _abs(op: Op, x: Array) -> Array:
    return jnp.abs(x)


@rule("sign sgn", complex_too=True)
def _sign(op: Op, x: Array) -> Array:
    if is_complex(x):
        return jnp.where(x == 0, 0, x / jnp.abs(x))
    return x if is_bool(x) else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)  # 0 for NaN.


@rule("angle", complex_too=True)
def _angle(op: Op, x: Array) -> Array:
    if is_complex(x):
        return lax.atan2(lax.imag(x), lax.real(x))
    x = op.promote(x)
    return jnp.where(x != x, x, cast(x < 0, x.dtype) * math.pi)


@rule("complex", complex_too=True)
def _complex(op: Op, real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


@rule("polar", complex_too=True)
def _polar(op: Op, radius: Array, angle: Array) -> Array:
    return lax.complex(radius * lax.cos(angle), radius * lax.sin(angle))


@rule("nextafter")
def _nextafter(op: Op, a: Array, b: Array) -> Array:
    return jnp.nextafter(cast(a, op.dtype), cast(b, op.dtype))


@rule("frexp.Tensor", widen=True)
def _frexp(op: Op, x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


@rule("nan_to_num")
def _nan_to_num(op: Op, x: Array, nan: Any, above: Any, below: Any) -> Array:
    if not is_float(x):
        return x
    limit = jnp.finfo(x.dtype).max
    result = jnp.where(x != x, cast(0 if nan is None else nan, x.dtype), x)
    result = jnp.where(x == np.inf, cast(limit if above is None else above, x.dtype), result)
    return jnp.where(x == -np.inf, cast(-limit if below is None else below, x.dtype), result)


@rule("where.self", complex_too=True)
def _where(op: Op, condition: Array, a: Any, b: Any) -> Array:
    return jnp.where(condition, cast(a, op.dtype), cast(b, op.dtype))


@rule("masked_fill.Scalar masked_fill.Tensor", complex_too=True)
def _masked_fill(op: Op, x: Array, mask: Array, value: Any) -> Array:
    return _where(op, mask, value, x)


rule("_to_copy prims::convert_element_type", complex_too=True)(lambda op, x, *_: cast(x, op.dtype))


def _comparison(compare: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def compared(op: Op, a: Any, b: Any) -> Array:
        dtype = common_dtype(a, b)
        return compare(cast(a, dtype), cast(b, dtype))

    return compared


def _logic(combine: Callable[..., Array]) -> Callable[..., Array]:
    return lambda op, *operands: combine(*(cast(x, np.bool_) for x in operands))


for _name, _formula in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    rule(f"{_name}.Tensor {_name}.Scalar", complex_too=True)(_comparison(_formula))

for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    rule(_name, complex_too=True)(_logic(getattr(jnp, _name)))

rule("isnan", complex_too=True)(lambda op, x: jnp.isnan(x))
rule("isinf", complex_too=True)(lambda op, x: jnp.isinf(x))
rule("isposinf")(lambda op, x: jnp.isinf(x) & (x > 0))
rule("isneginf")(lambda op, x: jnp.isinf(x) & (x < 0))
rule("signbit")(lambda op, x: jnp.signbit(widened(x)) if is_float(x) else x < 0)


@rule("_assert_async _assert_async.msg", complex_too=True)
def _assert(op: Op, condition: Array, *_: Any) -> None:
    op.require(condition != 0)


# It compares shapes and dtypes, and the fake kernel has done that.
rule("_assert_tensor_metadata", complex_too=True)(lambda op, *_: None)
