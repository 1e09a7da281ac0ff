"""Linear and Embedding: layers of one matrix, which can be packed and can take a LoRA."""

import itertools
from typing import Any, ClassVar, Self

from budwood import _core
from budwood._core import DType, PackedWeight
from budwood.errors import DTypeError, OutOfRangeError, ShapeError, StateError
from budwood.nn import init
from budwood.nn.functional.layers import freeze_padding
from budwood.nn.lora import LoRA
from budwood.nn.module import Module
from budwood.nn.parameter import PackedFormat, Parameter, Weight, dense, pack, pack_like, writable_format
from budwood.tensors import Tensor, empty

_sites = itertools.count()


class MatrixLayer(Module):
    """What Linear and Embedding share. `site` identifies the layer to a batch's frozen adapters."""

    _is_embedding: ClassVar[bool]

    def __init__(self, weight: Tensor | PackedWeight) -> None:
        if len(weight.shape) != 2:
            raise ShapeError(f"{type(self).__name__}: the weight must be a matrix, got shape {weight.shape}")
        self.weight: Weight = weight if isinstance(weight, PackedWeight) else _as_parameter(weight)
        self.site = next(_sites)
        self.lora: LoRA | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, site=next(_sites))

    def pack(self, format: PackedFormat = "f32") -> Self:
        """Freeze the weight in the kernels' layout, which is faster and, below f32, smaller."""
        self.weight = pack(dense(self.weight), format)
        return self

    def add_lora(
        self,
        rank: int = 8,
        alpha: float = 8,
        *,
        dropout: float = 0.0,
        use_rslora: bool = False,
        use_dora: bool = False,
    ) -> LoRA:
        """Freeze this layer and attach a trainable LoRA, which at first changes nothing."""
        if self.lora is not None:
            raise StateError("this layer has a LoRA already; call merge_lora, or set its lora to None")
        lora = LoRA(
            self.weight,
            rank,
            alpha,
            dropout=dropout,
            use_rslora=use_rslora,
            use_dora=use_dora,
            embedding=self._is_embedding,
        )
        self.requires_grad_(False)
        self.lora = lora.train(self.training)
        return lora

    def merge_lora(self) -> Self:
        """Fold the LoRA into a new frozen weight, and detach it. Tied layers keep the old weight."""
        if self.lora is None:
            raise StateError("this layer has no LoRA to merge")
        merged = self.lora.merged(self.weight)
        if isinstance(self.weight, PackedWeight):
            self.weight = pack_like(merged, writable_format(self.weight), self.weight)
        else:
            self.weight = Parameter(merged.to(self.weight.dtype), requires_grad=False)
        self.lora = None
        return self

    def _trainable_weight(self) -> Parameter:
        if isinstance(self.weight, PackedWeight):
            raise StateError("a packed weight is frozen, so it cannot be initialised again")
        return self.weight

    def _packing(self) -> str:
        return f", packed={self.weight.format}" if isinstance(self.weight, PackedWeight) else ""


def _as_parameter(values: Tensor) -> Parameter:
    return values if isinstance(values, Parameter) else Parameter(values, requires_grad=False)


class Linear(MatrixLayer):
    """y = x @ weight.T + bias, with `weight` of shape [out_features, in_features]."""

    _is_embedding = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(Parameter(empty(out_features, in_features, dtype=dtype, device=device)))
        self.bias = Parameter(empty(out_features, dtype=dtype)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_weight(cls, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Self:
        """A layer around existing weights. A Parameter stays the same object; a plain tensor is frozen."""
        layer = cls.__new__(cls)
        MatrixLayer.__init__(layer, weight)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ShapeError(f"Linear: a bias of shape {bias.shape} does not fit a weight of {weight.shape}")
        layer.bias = None if bias is None else _as_parameter(bias)
        return layer

    @property
    def in_features(self) -> int:
        """The width of the input."""
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        """The width of the output."""
        return self.weight.shape[0]

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within 1 / sqrt(in_features)."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        init.uniform_(self._trainable_weight(), -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        try:
            if self.lora is not None and (factors := self.lora.factors()):
                return _core.project(input, [(self.weight, self.bias, self.site, factors)])[0]
            output = _core.linear(input, self.weight, self.bias)
        except TypeError:
            if isinstance(input, Tensor):
                raise
            raise DTypeError(
                f"Linear takes a tensor, not {type(input).__name__}; use budwood.tensor"
            ) from None
        return output if self.lora is None else self.lora.adapt_linear(output, input, self.weight, self.bias)

    def extra_repr(self) -> str:
        """The sizes."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}{self._packing()}"


class Embedding(MatrixLayer):
    """A table of vectors. The row `padding_idx` starts at zero and is not trained."""

    _is_embedding = True
    padding_idx: int | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(Parameter(empty(num_embeddings, embedding_dim, dtype=dtype, device=device)))
        self._set_padding(padding_idx)
        self.reset_parameters()

    @classmethod
    def from_weight(cls, weight: Tensor | PackedWeight) -> Self:
        """A layer around an existing table. A Parameter stays the same object; a plain tensor is frozen."""
        layer = cls.__new__(cls)
        MatrixLayer.__init__(layer, weight)
        return layer

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """A layer over a tensor's memory."""
        layer = cls.from_weight(Parameter(embeddings, requires_grad=not freeze))
        layer._set_padding(padding_idx)
        return layer

    def _set_padding(self, index: int | None) -> None:
        if index is not None:
            if not -self.num_embeddings <= index < self.num_embeddings:
                raise OutOfRangeError(f"padding_idx {index} is not among {self.num_embeddings} embeddings")
            self.padding_idx = index % self.num_embeddings

    @property
    def num_embeddings(self) -> int:
        """The number of rows."""
        return self.weight.shape[0]

    @property
    def embedding_dim(self) -> int:
        """The width of a row."""
        return self.weight.shape[1]

    def reset_parameters(self) -> None:
        """Draw the table from the standard normal distribution."""
        table = init.normal_(self._trainable_weight())
        if self.padding_idx is not None:
            table.data[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        """Map integers [...] to vectors [..., embedding_dim]."""
        return self._adapted(_core.embedding(self.weight, input), input)

    def _adapted(self, rows: Tensor, ids: Tensor) -> Tensor:
        rows = freeze_padding(rows, ids, self.padding_idx)
        return (
            rows if self.lora is None else self.lora.adapt_embedding(rows, ids, self.weight, self.padding_idx)
        )

    def extra_repr(self) -> str:
        """The sizes."""
        return f"{self.num_embeddings}, {self.embedding_dim}{self._packing()}"
