"""The Tensor class: its attributes, its conversions and Python's protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, overload

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood._core import DType, TensorBase
from budwood.errors import DTypeError, ShapeError, UnsupportedError
from budwood.tensors import creation, dtypes, interop, linalg, pointwise, shapes
from budwood.tensors.arguments import Sizes, axis_of, integers
from budwood.tensors.methods import Methods
from budwood.tensors.size import Size

_sizes_of: Callable[[TensorBase], tuple[int, ...]] = vars(TensorBase)["shape"].fget


def _restore(cls: type[Tensor], bits: NDArray[Any], dtype: str, requires_grad: bool) -> Tensor:
    restored = TensorBase.__new__(cls, _core.clone(_core.from_buffer(bits, DType[dtype])))
    restored.requires_grad = requires_grad
    return restored


class Tensor(Methods, TensorBase):
    """An n-dimensional array that can record its history for `backward`, with PyTorch's methods.

    Build one with `budwood.tensor`. `Tensor(data)` and `Tensor(2, 3)` make float32, as in PyTorch.
    """

    __slots__ = ("__weakref__", "_origin")
    _origin: tuple[Tensor, Any]  # set on a view `base[key]`; see `indexing.overwrite`

    __array_priority__ = 1000  # makes `array * tensor` a tensor
    device = dtypes.CPU
    is_cuda = False

    def __new__(cls, *data: Any) -> Self:
        """Wrap a tensor, copy data as float32, or allocate a shape."""
        if len(data) == 1 and isinstance(data[0], TensorBase):
            return super().__new__(cls, data[0])
        if len(data) == 1 and not isinstance(data[0], int):
            return super().__new__(cls, creation.tensor(data[0], dtypes.float32))
        return super().__new__(cls, creation.empty(data or 0))

    # Layout

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(_sizes_of(self))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(_sizes_of(self))

    @property
    def nbytes(self) -> int:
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

    def dim(self) -> int:
        """The number of dimensions."""
        return len(_sizes_of(self))

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[axis_of("size", dim, self.ndim)]

    def stride(self, dim: int | None = None) -> Any:
        """The steps between neighbours, in elements: of every dimension, or of one."""
        return self._strides if dim is None else self._strides[axis_of("stride", dim, self.ndim)]

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self._address

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        return self._is_contiguous

    def is_floating_point(self) -> bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def view(self, *shape: Sizes | DType) -> Tensor:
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
    def _layout(self) -> tuple[tuple[int, ...], ...]:
        return self.shape, self._strides

    @property
    def grad_fn(self) -> str | None:
        """The name of the operation that `backward` will differentiate; None for a leaf."""
        return self._producer

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add this tensor's gradients to the leaves' `grad`. All but a single element need a `gradient`."""
        if create_graph:
            raise UnsupportedError("backward: Budwood has first derivatives only, so no create_graph")
        _core.backward((self,), (gradient,), retain_graph or False)

    def retain_grad(self) -> None:
        """Only a leaf keeps its gradient. For any other tensor, use `autograd.grad`."""
        if not (self.is_leaf and self.requires_grad):
            raise UnsupportedError(
                "retain_grad: only a leaf that requires a gradient keeps one; "
                "use budwood.autograd.grad(loss, tensor, retain_graph=True)"
            )

    def register_hook(self, hook: object) -> NoReturn:
        """There are no backward hooks. Use `autograd.grad` or an `autograd.Function`."""
        raise UnsupportedError(
            "register_hook: Budwood has no backward hooks; read a gradient with budwood.autograd.grad, "
            "or change it by passing the tensor through a budwood.autograd.Function"
        )

    def detach(self) -> Tensor:
        """A view of the same memory with no history."""
        return _core.detach(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    # Conversion

    def to(
        self,
        *targets: object,
        dtype: DType | None = None,
        device: object = None,
        copy: bool = False,
        non_blocking: bool = False,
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

    def type(self, dtype: DType) -> Tensor:
        """This tensor in another type."""
        return self.to(dtype)

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in `other`'s type."""
        return self.to(other.dtype)

    def cpu(self) -> Self:
        """This tensor, which is always on the CPU."""
        return self

    def item(self) -> Any:
        """The only element, as a Python number."""
        value = _core.item(self)
        return value % 2**64 if value < 0 and self.dtype is DType.uint64 else value  # the core's are int64

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return interop.readable_array(self).tolist()

    def where(self, condition: Tensor, other: pointwise.Operand) -> Tensor:
        """This tensor where the condition holds, else `other`."""
        return pointwise.where(condition, self, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(interop.to_numpy(self), dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.DLPACK_CPU

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise ShapeError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return bool(_core.item(self))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.numel() != 1:
            raise DTypeError(f"only one integer can be an index, not {self.dtype.name} of shape {self.shape}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor of shape () has no length; use item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: pointwise.Operand) -> bool:
        return bool(self.eq(value).any())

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


_core.set_tensor_class(Tensor)
