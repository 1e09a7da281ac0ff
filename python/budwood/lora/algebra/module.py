"""What an adapter does to one layer, whichever convention stored it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from budwood.errors import FormatError, InvalidArgumentError, ShapeError, UnsupportedError
from budwood.lora.algebra.changes import Array, Change, Dense
from budwood.lora.algebra.kinds import COMPUTED_KINDS, Shape, build_change, matrix_shape, spans_inputs
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.names import Target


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
    turned: bool = False  # a replaced weight has been transposed to lie that way round

    @classmethod
    def from_factors(
        cls,
        path: str,
        down: Array,
        up: Array,
        scale: float,
        *,
        alpha: float | None = None,
        magnitude: Array | None = None,
        embedding: bool = False,
    ) -> Self:
        """The LoRA of a model's layer, from what `factors` gives and DoRA's magnitude for each output."""
        down, up = (up.T, down.T) if embedding else (down, up)
        tensors = {"down": LazyTensor.of(down), "up": LazyTensor.of(up)}
        if magnitude is not None:
            tensors["magnitude"] = LazyTensor.of(magnitude[None] if embedding else magnitude)
        shape, target = (len(up), down.shape[1]), Target("", path)
        return cls(path, target, "lora", tensors, shape, len(down), scale, "given", alpha, embedding)

    @classmethod
    def replacing(cls, path: str, weight: LazyTensor) -> Self:
        """A whole new weight for a model's layer."""
        return cls(path, Target("", path), "replacement", {"set_weight": weight}, weight.shape, turned=True)

    def factors(self) -> tuple[Array, Array]:
        """PEFT's A `[rank, in]` and B `[out, rank]`, unscaled. An embedding's inputs are its vocabulary."""
        down, up = self.tensors["down"].read(), self.tensors["up"].read()
        down, up = (up.T, down.T) if self.embedding else (down, up)
        return np.ascontiguousarray(down), np.ascontiguousarray(up)

    def magnitude(self) -> Array | None:
        """DoRA's magnitude, as a vector."""
        return self.tensors["magnitude"].read().ravel() if self.is_dora else None

    def alpha_for(self, *, rslora: bool) -> float:
        """The alpha that gives its scale, under PEFT's plain rule or rsLoRA's."""
        alpha = (self.scale or 0) * (math.sqrt(self.rank or 0) if rslora else self.rank or 0)
        return self.alpha if self.alpha is not None and math.isclose(alpha, self.alpha) else alpha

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
    def is_factored(self) -> bool:
        """Whether it is made of factors of any kind, and so has a scale."""
        return self.is_product or self.algorithm in ("loha", "lokr")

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
        return int(spans_inputs(self.tensors["magnitude"].shape))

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

    def checked_norm(self, change: Change) -> float:
        """The norm of one of its changes, which must be finite."""
        if not math.isfinite(norm := change.norm()):
            raise FormatError(f"{self.name} holds NaN or infinite values; `budwood lora check` lists them")
        return norm

    @property
    def changes_bias(self) -> bool:
        """Whether it touches the layer's bias."""
        return self.adds_bias or "set_bias" in self.tensors

    @property
    def adds_bias(self) -> bool:
        """Whether it adds to the layer's bias, as opposed to replacing it."""
        return "up_bias" in self.tensors or "diff_b" in self.tensors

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

    def scaled(self, factor: float) -> "Module":
        """The same kind with one factor multiplied, which multiplies the weight change."""
        role = next(role for role in ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a") if role in self.tensors)
        return self.with_tensors(**{role: self.tensors[role].scaled(factor)})

    def with_tensors(self, **tensors: LazyTensor) -> "Module":
        """The module with these tensors beside its own, or in their place."""
        return replace(self, tensors={**self.tensors, **tensors})

    def without(self, role: str) -> "Module":
        """The module less one of its tensors, if it has it."""
        return replace(self, tensors={name: tensor for name, tensor in self.tensors.items() if name != role})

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
