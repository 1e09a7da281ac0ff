"""The one representation that every convention is read into and written from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from budwood.errors import FormatError, InvalidArgumentError, ShapeError, UnsupportedError
from budwood.lora.algebra.changes import Array, Change, Dense
from budwood.lora.algebra.kinds import COMPUTED_KINDS, Shape, build_change, matrix_shape
from budwood.lora.targets.names import Target


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor that is read, or computed, each time it is needed, and never kept."""

    dtype: str
    shape: Shape
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array, dtype: str = "F32") -> Self:
        """Wrap an f32 array that is already in memory."""
        return cls(dtype, array.shape, lambda: array)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> "LazyTensor":
        """The same elements in another shape."""
        return LazyTensor(self.dtype, shape, lambda: self.read().reshape(shape))

    def transposed(self) -> "LazyTensor":
        """The axes reversed."""
        return LazyTensor(self.dtype, self.shape[::-1], lambda: self.read().T)

    def rows(self, index: np.ndarray) -> "LazyTensor":
        """A selection along the first axis."""
        return LazyTensor(self.dtype, (len(index), *self.shape[1:]), lambda: self.read()[index])

    def scaled(self, factor: float) -> "LazyTensor":
        """Multiplied by a number. The result is f32, since a narrower type would round it."""
        return (
            self if factor == 1 else LazyTensor("F32", self.shape, lambda: self.read() * np.float32(factor))
        )


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with an adapter. An error fails `check`; a warning does not."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.message}: {some(self.modules)}" if self.modules else self.message

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {
            "severity": self.severity,
            "code": self.code,
            "message": str(self),
            "modules": list(self.modules),
        }


@dataclass(frozen=True, slots=True, eq=False)
class Module:
    """What an adapter does to one layer.

    `shape` is the weight's, `[out, in, *kernel]`, also for GPT-2, which stores it transposed; an
    embedding's is `[vocabulary, width]`. LoHa files fold the kernel into the second axis.
    `tensors` are keyed by role and all lie that way round, however the file had them.
    """

    name: str
    target: Target
    algorithm: str
    tensors: Mapping[str, LazyTensor] = field(repr=False)
    shape: Shape | None = None
    rank: int | None = None
    scale: float | None = 1.0
    scale_source: str = "none needed"
    alpha: float | None = None
    embedding: bool = False
    fault: str | None = None

    @property
    def kind(self) -> str:
        """`lora`, `locon`, `tucker`, `loha`, `lokr`, `dora`, `full`, `replacement`, or another's name."""
        if self.is_dora:
            return "dora" if self.is_product else f"dora-{self.algorithm}"
        return self.algorithm

    @property
    def is_computed(self) -> bool:
        """Whether Budwood can work out this kind's weight change."""
        return self.algorithm in COMPUTED_KINDS

    @property
    def is_product(self) -> bool:
        """Whether it is an up factor times a down factor."""
        return self.algorithm in ("lora", "locon", "tucker")

    @property
    def is_dora(self) -> bool:
        """Whether a magnitude rescales the changed weight."""
        return self.is_computed and "magnitude" in self.tensors

    @property
    def magnitude_axis(self) -> int:
        """The weight's axis along which DoRA's magnitude runs: 0 for outputs, 1 for inputs."""
        shape = self.tensors["magnitude"].shape
        return int(len(shape) > 1 and shape[0] == 1 and shape[1] > 1)

    @property
    def needs_base(self) -> bool:
        """Whether the weight change depends on the weight."""
        return self.is_dora or self.algorithm == "replacement"

    @property
    def rows(self) -> int:
        """The weight's first axis, which a module that changes only a bias tells by the bias."""
        return matrix_shape(self.shape or next((t.shape for t in self.tensors.values()), ()))[0]

    @property
    def parameters(self) -> int:
        """The number of trained values, which leaves out alpha and copies of the base."""
        return sum(tensor.size for role, tensor in self.tensors.items() if role not in ("base", "on_input"))

    def delta(self, base: ArrayLike | None = None) -> Array:
        """The weight change as an f32 array of shape `[out, in, *kernel]`.

        `base` is the layer's weight, laid out the same way. DoRA and replaced weights need it.
        """
        weight = None if base is None else np.asarray(base, dtype=np.float32)
        change = self.change(weight).dense()
        return change.reshape(self.shape or () if weight is None else weight.shape)

    def change(self, base: Array | None = None) -> Change:
        """The weight change as a matrix, factored where the kind allows."""
        self.require_computed()
        if self.shape is None:
            raise InvalidArgumentError(f"{self.name} changes only a bias; use `bias_delta`")
        if base is not None and not self.fits(base.shape):
            raise ShapeError(f"{self.name} changes a weight {list(self.shape)}, not one {list(base.shape)}")
        if not self.needs_base:
            return self.stored_change()
        if base is None:
            raise InvalidArgumentError(
                f"{self.name} is of kind {self.kind}, whose change depends on the base weight; give the base"
            )
        changed = self.stored_change().dense().reshape(base.shape)
        if self.algorithm != "replacement":
            changed = changed + base
        if self.is_dora:
            changed = self._with_magnitude(changed)
        return Dense((changed - base).reshape(matrix_shape(base.shape)))

    def stored_change(self) -> Change:
        """What the factors multiply out to, before DoRA's rescaling."""
        assert self.scale is not None
        return build_change(self.algorithm, lambda role: self.tensors[role].read(), self.tensors, self.scale)

    @property
    def changes_bias(self) -> bool:
        """Whether it touches the layer's bias."""
        return not self.tensors.keys().isdisjoint(("up_bias", "diff_b", "set_bias"))

    def bias_delta(self, base: Array | None = None) -> Array | None:
        """The change of the layer's bias, if there is one. A replaced bias needs `base`, the old one."""
        parts = []
        if "up_bias" in self.tensors:
            parts.append(self.tensors["up_bias"].read() * np.float32(self.scale or 0))
        if "diff_b" in self.tensors:
            parts.append(self.tensors["diff_b"].read())
        if "set_bias" in self.tensors:
            if base is None:
                raise InvalidArgumentError(f"{self.name} replaces a bias, so its change needs the base")
            parts.append(self.tensors["set_bias"].read() - base)
        return np.sum([part.ravel() for part in parts], axis=0) if parts else None

    def fits(self, shape: Shape) -> bool:
        """Whether a weight has this module's shape, allowing for a kernel that one of them folds away."""
        if self.shape is None or self.shape == shape:
            return True
        folded = len(self.shape) <= 2 or len(shape) <= 2
        return folded and matrix_shape(self.shape) == matrix_shape(shape)

    def require_computed(self) -> None:
        """Raise unless the weight change can be worked out."""
        if self.fault:
            raise FormatError(f"{self.name} is damaged: {self.fault}")
        if not self.is_computed:
            raise UnsupportedError(
                f"{self.name} is of kind {self.kind}, which is recognised but not computed"
            )

    def renamed(self, target: Target) -> "Module":
        """The same change, aimed at another layer."""
        return replace(self, name=target.name, target=target)

    def _with_magnitude(self, weight: Array) -> Array:
        magnitude = self.tensors["magnitude"].read()
        if self.magnitude_axis and weight.shape[1] != magnitude.size:  # a kernel folded into the inputs
            return self._with_magnitude(weight.reshape(len(weight), magnitude.size, -1)).reshape(weight.shape)
        others = tuple(axis for axis in range(weight.ndim) if axis != self.magnitude_axis)
        norms = np.sqrt(np.square(weight).sum(axis=others, keepdims=True, dtype=np.float64))
        gain = np.divide(magnitude.reshape(norms.shape), norms, out=np.zeros_like(norms), where=norms != 0)
        rescaled: Array = weight * gain.astype(np.float32)
        return rescaled


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter in any convention. Only headers and alphas have been read; the rest is read on demand.

    `tensors` is the file's whole content by key, and `unrecognised` lists the keys that no module took.
    `obstacles` are settings under which the modules' weight changes are not the whole story.
    """

    path: Path
    container: str
    convention: str
    modules: dict[str, Module] = field(repr=False)
    tensors: Mapping[str, LazyTensor] = field(default_factory=dict, repr=False)
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    unrecognised: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    obstacles: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        """The number of trained values in the whole file."""
        loose = sum(self.tensors[key].size for key in self.unrecognised)
        return loose + sum(module.parameters for module in self.modules.values())

    @property
    def base_model(self) -> str | None:
        """The base model that the config names."""
        name = self.config.get("base_model_name_or_path") or self.config.get("model")
        return name if isinstance(name, str) else None

    def require_usable(self, action: str) -> None:
        """Raise unless the adapter is sound and every module's change is all that it does."""
        for problem in self.problems:
            if problem.severity == "error":
                raise FormatError(f"cannot {action} {self.path}: {problem}")
        if self.obstacles:
            raise UnsupportedError(f"cannot {action} {self.path}: {'; '.join(self.obstacles)}")
        others = [module for module in self.modules.values() if not module.is_computed]
        if others:
            raise UnsupportedError(
                f"cannot {action} {self.path}: {', '.join(sorted({module.kind for module in others}))} is "
                f"recognised but not computed ({some([module.name for module in others])})"
            )


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    """`1 module`, `2 modules`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
