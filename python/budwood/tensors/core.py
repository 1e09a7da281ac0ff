"""The Tensor class: its attributes and conversions, and the sibling modules' functions as its methods."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterator
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood._core import Binary, DType, TensorBase
from budwood.errors import DTypeError, ShapeError, UnsupportedError
from budwood.tensors import (
    creation,
    dtypes,
    in_place,
    indexing,
    interop,
    linalg,
    pointwise,
    random,
    reductions,
    shapes,
)
from budwood.tensors.arguments import Size, axis_of, integers
from budwood.tensors.pointwise import operator_method

_in_place = in_place.in_place


def _cast_to(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self if self.dtype is dtype else _core.cast(self, dtype)

    method.__doc__ = f"This tensor as {dtype.name}."
    return method


def _restore(cls: type[Tensor], bits: NDArray[Any], dtype: str, requires_grad: bool) -> Tensor:
    restored = TensorBase.__new__(cls, _core.clone(_core.from_buffer(bits, DType[dtype])))
    restored.requires_grad = requires_grad
    return restored


class Tensor(TensorBase):
    """An n-dimensional array that can record its history for `backward`, with PyTorch's methods.

    Build one with `budwood.tensor`. `Tensor(data)` and `Tensor(2, 3)` make float32, as in PyTorch.
    """

    __slots__ = ("_origin",)
    _origin: tuple[Tensor, Any]  # set on a view `base[key]`; see `indexing.overwrite`

    __array_priority__ = 1000  # makes `array * tensor` a tensor
    device = "cpu"

    def __new__(cls, *data: Any) -> Self:
        """Wrap a tensor, copy data as float32, or allocate a shape."""
        if len(data) == 1 and isinstance(data[0], TensorBase):
            return super().__new__(cls, data[0])
        if len(data) == 1 and not isinstance(data[0], builtins.int):
            return super().__new__(cls, creation.tensor(data[0], dtypes.float32))
        return super().__new__(cls, creation.empty(data or 0))

    # Layout

    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def nbytes(self) -> builtins.int:
        """The size of the elements together."""
        return self.numel() * self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
        return _core.permute(self, list(range(self.ndim))[::-1])

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        return shapes.transpose(self, -2, -1)

    def dim(self) -> builtins.int:
        """The number of dimensions."""
        return len(self.shape)

    def numel(self) -> builtins.int:
        """The number of elements."""
        return math.prod(self.shape)

    @overload
    def size(self, dim: None = None) -> tuple[builtins.int, ...]: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[axis_of("size", dim, self.ndim)]

    def stride(self, dim: builtins.int | None = None) -> Any:
        """The steps between neighbours, in elements: of every dimension, or of one."""
        return self._strides if dim is None else self._strides[axis_of("stride", dim, self.ndim)]

    def element_size(self) -> builtins.int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def data_ptr(self) -> builtins.int:
        """The address of the first element."""
        return self._address

    def is_contiguous(self) -> builtins.bool:
        """Whether the elements lie in row-major order with no gaps."""
        return self._is_contiguous

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def view(self, *shape: Size | DType) -> Tensor:
        """The same memory in another shape, or read as another type of the same size."""
        if shape and isinstance(shape[0], DType):
            return _core.bitcast(self, shape[0])
        result = _core.reshape(self, integers("view", shape))
        if result._address != self._address and self.numel():
            raise ShapeError(
                f"view: shape {self.shape} with strides {self._strides} cannot be viewed as {result.shape}; "
                "use reshape"
            )
        return result

    def view_as(self, other: Tensor) -> Tensor:
        """The same memory in `other`'s shape."""
        return self.view(other.shape)

    # Autograd

    @property
    def data(self) -> Tensor:
        """The values without their history. Assigning makes a leaf use another tensor's memory."""
        return _core.detach(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value._address != self._address or value.dtype is not self.dtype or value._layout != self._layout:
            _core.rebind(self, value)

    @property
    def _layout(self) -> tuple[tuple[builtins.int, ...], ...]:
        return self.shape, self._strides

    @property
    def grad_fn(self) -> str | None:
        """The name of the operation that `backward` will differentiate; None for a leaf."""
        return self._producer

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
    ) -> None:
        """Add this tensor's gradients to the leaves' `grad`. All but a single element need a `gradient`."""
        if create_graph:
            raise UnsupportedError("backward: Budwood has first derivatives only, so no create_graph")
        _core.backward((self,), (gradient,), retain_graph or False)

    def detach(self) -> Tensor:
        """A view of the same memory with no history."""
        return _core.detach(self)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    # Conversion

    def to(
        self,
        *targets: object,
        dtype: DType | None = None,
        device: object = None,
        copy: builtins.bool = False,
        non_blocking: builtins.bool = False,
    ) -> Tensor:
        """This tensor in a given type, or in another tensor's. A device can only be the CPU."""
        for target in targets:
            if isinstance(target, DType):
                dtype = target
            elif isinstance(target, TensorBase):
                dtype = target.dtype
            elif isinstance(target, str):
                device = target
            else:
                dtype = dtypes.as_dtype(target, self.dtype)
        dtypes.check_device(device)
        if dtype is None or dtype is self.dtype:
            return _core.clone(self) if copy else self
        return _core.cast(self, dtypes.as_dtype(dtype, self.dtype))

    def cpu(self) -> Self:
        """This tensor, which is always on the CPU."""
        return self

    def item(self) -> Any:
        """The only element, as a Python number."""
        return _core.item(self)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return interop.readable_array(self).tolist()

    def where(self, condition: Tensor, other: pointwise.Operand) -> Tensor:
        """This tensor where the condition holds, else `other`."""
        return pointwise.where(condition, self, other)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> NDArray[Any]:
        return np.array(interop.to_numpy(self), dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return interop.DLPACK_CPU

    def __bool__(self) -> builtins.bool:
        if self.numel() != 1:
            raise ShapeError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return builtins.bool(_core.item(self))

    def __float__(self) -> builtins.float:
        return builtins.float(_core.item(self))

    def __int__(self) -> builtins.int:
        return builtins.int(_core.item(self))

    def __index__(self) -> builtins.int:
        if self.dtype.is_floating_point or self.numel() != 1:
            raise DTypeError(f"only one integer can be an index, not {self.dtype.name} of shape {self.shape}")
        return builtins.int(_core.item(self))

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise DTypeError("a tensor of shape () has no length; use item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: pointwise.Operand) -> builtins.bool:
        return builtins.bool(self.eq(value).any())

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (type(self), interop.raw_array(self), self.dtype.name, self.requires_grad)
        return _restore, arguments, getattr(self, "__dict__", None) or None

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.shape or spec else repr(self)

    def __repr__(self) -> str:
        values = interop.readable_array(self)
        parts = [np.array2string(values, precision=4, separator=", ", prefix="tensor(")]
        if values.size == 0 and values.ndim > 1:
            parts.append(f"size={self.shape}")
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.bool):
            parts.append(f"dtype={self.dtype.name}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn=<{self._producer}>")
        return f"tensor({', '.join(parts)})"

    # Operators

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return linalg.matmul(other, self)

    def __pos__(self) -> Self:
        return self

    __hash__ = object.__hash__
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
    min = reductions.min
    norm = reductions.norm
    prod = reductions.prod
    softmax = reductions.softmax
    sort = reductions.sort
    std = reductions.std
    sum = reductions.sum
    topk = reductions.topk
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
    transpose = shapes.transpose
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

    # Casts come last, since their names hide the built-in types.

    numpy = interop.to_numpy
    type_as = to
    bfloat16 = _cast_to(dtypes.bfloat16)
    bool = _cast_to(dtypes.bool)
    byte = _cast_to(dtypes.uint8)
    double = _cast_to(dtypes.float64)
    float = _cast_to(dtypes.float32)
    half = _cast_to(dtypes.float16)
    int = _cast_to(dtypes.int32)
    long = _cast_to(dtypes.int64)


_core.set_tensor_class(Tensor)
