"""The two kinds of weight: trainable parameters, and frozen matrices packed for the kernels."""

import copyreg
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, get_args

from budwood import _core
from budwood._core import PackedWeight
from budwood.checks import one_of
from budwood.errors import DTypeError
from budwood.tensors import Tensor

PackedFormat: TypeAlias = Literal["f32", "bf16", "f16", "int8", "int4"]
Compute: TypeAlias = Literal["precise", "fast"]


class Parameter(Tensor):
    """A tensor that a module lists among its parameters. It shares the memory of `data`."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Self:
        """Start a new history on `data`'s memory."""
        if not isinstance(data, Tensor):
            raise DTypeError(f"a Parameter wraps a tensor, not {type(data).__name__}; use budwood.tensor")
        return super().__new__(cls, _core.detach(data)).requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


Weight: TypeAlias = Parameter | PackedWeight


def dense(weight: Tensor | PackedWeight) -> Tensor:
    """A weight's values with no history: its own memory, or an unpacked copy."""
    return weight.unpack() if isinstance(weight, PackedWeight) else weight.detach()


def pack(
    values: Tensor, format: Any, compute: Compute = "precise", large_inputs: Sequence[int] = ()
) -> PackedWeight:
    """A frozen copy of a matrix in the kernels' layout."""
    packed = PackedWeight(values, one_of("the format", format, get_args(PackedFormat)))
    return packed.with_compute(compute).with_screen(large_inputs)


def pack_like(values: Tensor, format: Any, old: PackedWeight) -> PackedWeight:
    """New values for a frozen weight, which are multiplied as the old ones were."""
    return pack(values, format, old.compute, old.large_inputs)


def writable_format(weight: PackedWeight) -> str:
    """The format in which to pack a weight's values again: its own, unless only a GGUF file gives that."""
    return weight.format if weight.format in get_args(PackedFormat) else "f32"


def _from_panels(
    panels: Tensor, shape: Any, format: Any, width: int, compute: Compute, large_inputs: Sequence[int] = ()
) -> PackedWeight:
    packed = PackedWeight.from_panels(panels, shape, format, width)
    return packed.with_compute(compute).with_screen(large_inputs)


def _reduce(weight: PackedWeight) -> tuple[Any, ...]:
    """The layout belongs to one instruction set. Integers keep their codes, which may be calibrated."""
    if weight.format in ("int8", "int4"):
        layout = (tuple(weight.shape), weight.format, weight.panel_width)
        return _from_panels, (weight.panels().clone(), *layout, weight.compute, weight.large_inputs)
    return pack, (weight.unpack(), writable_format(weight), weight.compute)


copyreg.pickle(PackedWeight, _reduce)
