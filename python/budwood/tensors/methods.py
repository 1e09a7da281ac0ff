"""The functions that double as Tensor's methods and operators. Each is written once, in its own module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from budwood import _core
from budwood._core import Binary, DType
from budwood.tensors import (
    creation,
    in_place,
    indexing,
    interop,
    linalg,
    pointwise,
    random,
    reductions,
    shapes,
)
from budwood.tensors.pointwise import operator_method

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor

_in_place = in_place.in_place


def _cast_to(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self if self.dtype is dtype else _core.cast(self, dtype)

    method.__doc__ = f"This tensor as {dtype.name}."
    return method


class Methods:
    """A base of Tensor, and of nothing else."""

    __slots__ = ()

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __dlpack__ = interop.to_dlpack
    __add__ = operator_method(Binary.add)
    __radd__ = operator_method(Binary.add, reflected=True)
    __sub__ = operator_method(Binary.sub)
    __rsub__ = operator_method(Binary.sub, reflected=True)
    __mul__ = operator_method(Binary.mul)
    __rmul__ = operator_method(Binary.mul, reflected=True)
    __truediv__ = operator_method(Binary.div)
    __rtruediv__ = operator_method(Binary.div, reflected=True)
    __floordiv__ = operator_method(Binary.floor_divide)
    __rfloordiv__ = operator_method(Binary.floor_divide, reflected=True)
    __mod__ = operator_method(Binary.remainder)
    __rmod__ = operator_method(Binary.remainder, reflected=True)
    __pow__ = operator_method(Binary.pow)
    __rpow__ = operator_method(Binary.pow, reflected=True)
    __and__ = operator_method(Binary.bitwise_and)
    __rand__ = operator_method(Binary.bitwise_and, reflected=True)
    __or__ = operator_method(Binary.bitwise_or)
    __ror__ = operator_method(Binary.bitwise_or, reflected=True)
    __xor__ = operator_method(Binary.bitwise_xor)
    __rxor__ = operator_method(Binary.bitwise_xor, reflected=True)
    __eq__ = operator_method(Binary.eq)  # type: ignore[assignment]
    __ne__ = operator_method(Binary.ne)  # type: ignore[assignment]
    __lt__ = operator_method(Binary.lt)
    __le__ = operator_method(Binary.le)
    __gt__ = operator_method(Binary.gt)
    __ge__ = operator_method(Binary.ge)

    # Methods that are also functions

    abs = __abs__ = pointwise.abs
    add = pointwise.add
    addcdiv = pointwise.addcdiv
    addcmul = pointwise.addcmul
    bitwise_and = pointwise.bitwise_and
    bitwise_not = __invert__ = pointwise.bitwise_not
    bitwise_or = pointwise.bitwise_or
    bitwise_xor = pointwise.bitwise_xor
    ceil = pointwise.ceil
    clamp = clip = pointwise.clamp
    clamp_max = pointwise.clamp_max
    clamp_min = pointwise.clamp_min
    cos = pointwise.cos
    div = pointwise.div
    eq = pointwise.eq
    erf = pointwise.erf
    exp = pointwise.exp
    expm1 = pointwise.expm1
    floor = pointwise.floor
    floor_divide = pointwise.floor_divide
    ge = pointwise.ge
    gt = pointwise.gt
    isclose = pointwise.isclose
    isfinite = pointwise.isfinite
    isinf = pointwise.isinf
    isnan = pointwise.isnan
    le = pointwise.le
    lerp = pointwise.lerp
    log = pointwise.log
    log1p = pointwise.log1p
    log2 = pointwise.log2
    log10 = pointwise.log10
    logical_and = pointwise.logical_and
    logical_not = pointwise.logical_not
    logical_or = pointwise.logical_or
    logical_xor = pointwise.logical_xor
    lt = pointwise.lt
    masked_fill = pointwise.masked_fill
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul = pointwise.mul
    nan_to_num = pointwise.nan_to_num
    ne = pointwise.ne
    neg = __neg__ = pointwise.neg
    pow = pointwise.pow
    reciprocal = pointwise.reciprocal
    relu = pointwise.relu
    remainder = pointwise.remainder
    round = pointwise.round
    rsqrt = pointwise.rsqrt
    sigmoid = pointwise.sigmoid
    sign = pointwise.sign
    sin = pointwise.sin
    sqrt = pointwise.sqrt
    square = pointwise.square
    sub = pointwise.sub
    tan = pointwise.tan
    tanh = pointwise.tanh
    trunc = pointwise.trunc

    all = reductions.all
    allclose = reductions.allclose
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = reductions.argsort
    count_nonzero = reductions.count_nonzero
    cumsum = reductions.cumsum
    equal = reductions.equal
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    median = reductions.median
    min = reductions.min
    norm = reductions.norm
    prod = reductions.prod
    softmax = reductions.softmax
    sort = reductions.sort
    std = reductions.std
    sum = reductions.sum
    topk = reductions.topk
    unique = reductions.unique
    var = reductions.var

    chunk = shapes.chunk
    clone = shapes.clone
    contiguous = shapes.contiguous
    expand = broadcast_to = shapes.expand
    expand_as = shapes.expand_as
    flatten = shapes.flatten
    flip = shapes.flip
    movedim = shapes.movedim
    narrow = shapes.narrow
    numel = nelement = shapes.numel
    permute = shapes.permute
    repeat = shapes.repeat
    repeat_interleave = shapes.repeat_interleave
    reshape = shapes.reshape
    reshape_as = shapes.reshape_as
    roll = shapes.roll
    select = shapes.select
    split = shapes.split
    squeeze = shapes.squeeze
    t = shapes.t
    tile = shapes.tile
    transpose = swapaxes = shapes.transpose
    unbind = shapes.unbind
    unflatten = shapes.unflatten
    unsqueeze = shapes.unsqueeze

    bincount = indexing.bincount
    gather = indexing.gather
    index_add = indexing.index_add
    index_select = indexing.index_select
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    unfold = indexing.unfold

    bmm = linalg.bmm
    diag = linalg.diag
    diagonal = linalg.diagonal
    dot = linalg.dot
    matmul = __matmul__ = linalg.matmul
    mm = linalg.mm
    mv = linalg.mv
    outer = linalg.outer
    trace = linalg.trace
    tril = linalg.tril
    triu = linalg.triu

    bernoulli = random.bernoulli
    multinomial = random.multinomial
    new_empty = creation.new_empty
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros

    # In place

    add_ = __iadd__ = _in_place(pointwise.add)
    sub_ = __isub__ = _in_place(pointwise.sub)
    mul_ = __imul__ = _in_place(pointwise.mul)
    div_ = __itruediv__ = _in_place(pointwise.div)
    floor_divide_ = __ifloordiv__ = _in_place(pointwise.floor_divide)
    remainder_ = __imod__ = _in_place(pointwise.remainder)
    pow_ = __ipow__ = _in_place(pointwise.pow)
    bitwise_and_ = __iand__ = _in_place(pointwise.bitwise_and)
    bitwise_or_ = __ior__ = _in_place(pointwise.bitwise_or)
    bitwise_xor_ = __ixor__ = _in_place(pointwise.bitwise_xor)
    abs_ = _in_place(pointwise.abs)
    addcdiv_ = _in_place(pointwise.addcdiv)
    addcmul_ = _in_place(pointwise.addcmul)
    clamp_ = _in_place(pointwise.clamp)
    clamp_max_ = _in_place(pointwise.clamp_max)
    clamp_min_ = _in_place(pointwise.clamp_min)
    exp_ = _in_place(pointwise.exp)
    index_add_ = _in_place(indexing.index_add)
    lerp_ = _in_place(pointwise.lerp)
    log_ = _in_place(pointwise.log)
    masked_fill_ = _in_place(pointwise.masked_fill)
    neg_ = _in_place(pointwise.neg)
    relu_ = _in_place(pointwise.relu)
    scatter_ = _in_place(indexing.scatter)
    scatter_add_ = _in_place(indexing.scatter_add)
    sigmoid_ = _in_place(pointwise.sigmoid)
    sqrt_ = _in_place(pointwise.sqrt)
    tanh_ = _in_place(pointwise.tanh)
    tril_ = _in_place(linalg.tril)
    triu_ = _in_place(linalg.triu)
    bernoulli_ = in_place.bernoulli_
    copy_ = in_place.copy_
    fill_ = in_place.fill_
    normal_ = in_place.normal_
    uniform_ = in_place.uniform_
    zero_ = in_place.zero_

    # Conversions

    numpy = interop.to_numpy
    bfloat16 = _cast_to(DType.bfloat16)
    bool = _cast_to(DType.bool)
    byte = _cast_to(DType.uint8)
    double = _cast_to(DType.float64)
    float = _cast_to(DType.float32)
    half = _cast_to(DType.float16)
    int = _cast_to(DType.int32)
    long = _cast_to(DType.int64)
