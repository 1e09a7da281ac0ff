"""Element-wise arithmetic, maths, comparisons and logic. Operands broadcast and promote as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np

from budwood import _core
from budwood._core import Binary, TensorBase, Unary
from budwood.checks import one_of
from budwood.errors import DTypeError, InvalidArgumentError
from budwood.tensors import dtypes
from budwood.tensors.arguments import check_expands
from budwood.tensors.creation import as_tensor
from budwood.tensors.grad_mode import is_tracked

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor

Operand: TypeAlias = "Tensor | float"
UnaryFunction: TypeAlias = "Callable[[Tensor], Tensor]"
BinaryFunction: TypeAlias = "Callable[[Operand, Operand], Tensor]"

_NATIVE = (TensorBase, float, int)
_FOREIGN = (np.ndarray, np.generic)


def operand(name: str, value: Any) -> Any:
    """`value` as the core takes it: a tensor or a Python number."""
    if isinstance(value, _NATIVE):
        return value
    if isinstance(value, _FOREIGN):
        return value.item() if isinstance(value, np.generic) else as_tensor(value)
    raise DTypeError(f"{name}: expected a tensor or a number, got {type(value).__name__}")


def _unary(op: Unary, doc: str) -> UnaryFunction:
    def function(input: Tensor) -> Tensor:
        return _core.unary(op, input)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return function


def _binary(op: Binary, doc: str) -> BinaryFunction:
    name = op.name

    def function(input: Operand, other: Operand) -> Tensor:
        return _core.binary(op, operand(name, input), operand(name, other))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def operator_method(op: Binary, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """The method behind an operator, which leaves operands of unknown types to their own class."""

    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _NATIVE):
            if not isinstance(other, _FOREIGN):
                return NotImplemented
            other = operand(op.name, other)
        return _core.binary(op, other, self) if reflected else _core.binary(op, self, other)

    return method


neg: UnaryFunction = _unary(Unary.neg, "The negative of each element.")
abs: UnaryFunction = _unary(Unary.abs, "The absolute value of each element.")
sign: UnaryFunction = _unary(Unary.sign, "-1, 0 or 1 for each element.")
floor: UnaryFunction = _unary(Unary.floor, "Each element rounded down.")
ceil: UnaryFunction = _unary(Unary.ceil, "Each element rounded up.")
trunc: UnaryFunction = _unary(Unary.trunc, "Each element rounded towards zero.")
exp: UnaryFunction = _unary(Unary.exp, "e to the power of each element.")
expm1: UnaryFunction = _unary(Unary.expm1, "exp(x) - 1, accurate near zero.")
log: UnaryFunction = _unary(Unary.log, "The natural logarithm of each element.")
log1p: UnaryFunction = _unary(Unary.log1p, "log(1 + x), accurate near zero.")
sqrt: UnaryFunction = _unary(Unary.sqrt, "The square root of each element.")
rsqrt: UnaryFunction = _unary(Unary.rsqrt, "1 / sqrt(x).")
sin: UnaryFunction = _unary(Unary.sin, "The sine of each element.")
cos: UnaryFunction = _unary(Unary.cos, "The cosine of each element.")
tanh: UnaryFunction = _unary(Unary.tanh, "The hyperbolic tangent of each element.")
erf: UnaryFunction = _unary(Unary.erf, "The error function of each element.")
sigmoid: UnaryFunction = _unary(Unary.sigmoid, "1 / (1 + exp(-x)).")
relu: UnaryFunction = _unary(Unary.relu, "max(x, 0).")

_add: BinaryFunction = _binary(Binary.add, "input + other.")
_sub: BinaryFunction = _binary(Binary.sub, "input - other.")
_div: BinaryFunction = _binary(Binary.div, "input / other.")
_pow: BinaryFunction = _binary(Binary.pow, "input ** other.")
mul: BinaryFunction = _binary(Binary.mul, "input * other.")
floor_divide: BinaryFunction = _binary(Binary.floor_divide, "input // other.")
remainder: BinaryFunction = _binary(Binary.remainder, "input % other, with the sign of `other`.")
maximum: BinaryFunction = _binary(Binary.maximum, "The larger of each pair, or NaN if either is.")
minimum: BinaryFunction = _binary(Binary.minimum, "The smaller of each pair, or NaN if either is.")
bitwise_and: BinaryFunction = _binary(Binary.bitwise_and, "input & other.")
bitwise_or: BinaryFunction = _binary(Binary.bitwise_or, "input | other.")
bitwise_xor: BinaryFunction = _binary(Binary.bitwise_xor, "input ^ other.")
eq: BinaryFunction = _binary(Binary.eq, "input == other.")
ne: BinaryFunction = _binary(Binary.ne, "input != other.")
lt: BinaryFunction = _binary(Binary.lt, "input < other.")
le: BinaryFunction = _binary(Binary.le, "input <= other.")
gt: BinaryFunction = _binary(Binary.gt, "input > other.")
ge: BinaryFunction = _binary(Binary.ge, "input >= other.")


def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """input + alpha * other."""
    return _add(input, other if alpha == 1 else other * alpha)


def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """input - alpha * other."""
    return _sub(input, other if alpha == 1 else other * alpha)


def div(input: Operand, other: Operand, *, rounding_mode: Literal["floor", "trunc"] | None = None) -> Tensor:
    """input / other, optionally rounded to a whole number."""
    if one_of("rounding_mode", rounding_mode, (None, "floor", "trunc")) is None:
        return _div(input, other)
    floored = floor_divide(input, other)
    if rounding_mode == "floor":
        return floored
    if floored.dtype.is_floating_point:
        return trunc(_div(input, other))
    return floored + ((floored < 0) & (remainder(input, other) != 0))


def pow(input: Operand, exponent: Operand) -> Tensor:
    """input ** exponent."""
    return _pow(input, exponent)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Each element rounded to the nearest, with halves going to even."""
    if decimals == 0:
        return _core.unary(Unary.round, input)
    return round(input * 10.0**decimals) / 10.0**decimals


def square(input: Tensor) -> Tensor:
    """x * x."""
    return input * input


def reciprocal(input: Tensor) -> Tensor:
    """1 / x."""
    return 1.0 / input


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return log(input) / math.log(2)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return log(input) / math.log(10)


def tan(input: Tensor) -> Tensor:
    """The tangent of each element."""
    return sin(input) / cos(input)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """input + weight * (end - input)."""
    if isinstance(weight, float | int) and weight > 0.5:  # from the nearer end, so that 1 gives `end` exactly
        return end - (end - input) * (1 - weight)
    return input + (end - input) * weight


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    return add(input, tensor1 * tensor2, alpha=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    return add(input, tensor1 / tensor2, alpha=value)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Tensor | tuple[Tensor, ...]:
    """`input` where the condition holds, else `other`. With neither, the indices at which it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _core.where(condition, operand("where", input), operand("where", other))


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input`, with `value` where the bool mask is set."""
    if mask.dtype is not dtypes.bool:
        raise DTypeError(f"masked_fill: the mask must be bool, not {mask.dtype.name}")
    check_expands("masked_fill", mask.shape, input.shape)
    return where(mask, as_tensor(value, input.dtype), input)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element held between two bounds. An element that equals a bound keeps its whole gradient."""
    if min is None and max is None:
        raise InvalidArgumentError("clamp: give min, max or both")
    tracked = is_tracked(input, min, max)  # `maximum` is faster, but would halve the gradient at a tie
    if min is not None:
        input = where(input < min, min, input) if tracked else maximum(input, min)
    if max is not None:
        input = where(input > max, max, input) if tracked else minimum(input, max)
    return input


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return clamp(input, max=max)


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return (input == math.inf) | (input == -math.inf)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return (input > -math.inf) & (input < math.inf)


def nan_to_num(
    input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities; the latter by default with the type's extremes."""
    if not input.dtype.is_floating_point:
        return _core.clone(input)
    limits = dtypes.finfo(input.dtype)
    result = where(isnan(input), nan, input)
    result = where(input == math.inf, limits.max if posinf is None else posinf, result)
    return where(input == -math.inf, limits.min if neginf is None else neginf, result)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, for each element."""
    a, b = input.detach().float(), other.detach().float()
    if not (input.dtype.is_floating_point or other.dtype.is_floating_point):
        difference = (input.long() - other.long()).float()  # as floats, large integers would round together
        return abs(difference) <= abs(b) * rtol + atol
    distance = abs(a - b)
    close = (a == b) | (isfinite(distance) & (distance <= abs(b) * rtol + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def bitwise_not(input: Tensor) -> Tensor:
    """~x, for bools and integers."""
    if input.dtype.is_floating_point:
        raise DTypeError(f"bitwise_not: expected bools or integers, got {input.dtype.name}")
    return bitwise_xor(input, _core.full((), -1, dtypes.int64).to(input.dtype))


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return input == 0


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both elements are non-zero."""
    return input.bool() & other.bool()


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either element is non-zero."""
    return input.bool() | other.bool()


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of the elements is non-zero."""
    return input.bool() ^ other.bool()
