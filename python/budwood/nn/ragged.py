"""Layers over ragged batches: the sequences' tokens lie end to end, one row each, with no padding.

These functions make only calls that a recorded step can replay, but for a trainable DoRA or embedding LoRA.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from budwood import _core
from budwood._core import Batch, DType
from budwood.errors import InvalidArgumentError
from budwood.nn.linear import Embedding, Linear
from budwood.tensors import Tensor
from budwood.tensors.random import KeySource, current_source

__all__ = [
    "Batch",
    "KVCache",
    "KVSpec",
    "causal_attention",
    "embed_positions",
    "embed_tokens",
    "project",
    "rope",
    "rotary_table",
    "select_logit_rows",
]

_CACHE_DTYPES = {"f16": DType.float16, "f32": DType.float32}


@dataclass(frozen=True)
class KVSpec:
    """What a model keeps for each token: in each layer, a key and a value for each head."""

    layers: int
    kv_heads: int
    head_dim: int

    def __post_init__(self) -> None:
        if min(self.layers, self.kv_heads, self.head_dim) < 1:
            raise InvalidArgumentError(f"every size must be positive in {self}")

    def page_bytes(self, dtype: Literal["f16", "f32"] = "f16") -> int:
        """The memory of one page. The kernels pad a head to a multiple of 32."""
        head = 2 * KVCache.page_tokens * -(-self.head_dim // 32) * 32 * (2 if dtype == "f16" else 4)
        return self.layers * self.kv_heads * head


class KVCache(_core.KVCache):
    """Paged keys and values for many sequences. `max_bytes` is a limit: pages take memory when first used."""

    def __init__(self, spec: KVSpec, max_bytes: int = 1 << 30, dtype: Literal["f16", "f32"] = "f16") -> None:
        if dtype not in _CACHE_DTYPES:
            raise InvalidArgumentError(f"a KV cache holds 'f16' or 'f32', not {dtype!r}")
        super().__init__(spec.layers, spec.kv_heads, spec.head_dim, _CACHE_DTYPES[dtype], max_bytes)
        self.spec = spec


def project(
    x: Tensor, layers: Sequence[Linear], batch: Batch, residual: Tensor | None = None
) -> list[Tensor]:
    """Each layer's output for `x`, in one launch, with the batch's adapters and the layers' own LoRAs.

    `x` has a row for each token, or for each logit row. `residual` is added to a single layer's output.
    """
    projections = [(layer.weight, layer.bias, layer.site) for layer in layers]
    if all(layer.lora is None for layer in layers):
        return _core.project(x, projections, residual, batch)

    # DoRA rescales its layer's output, which must not hold the residual yet.
    rescaled = any(layer.lora is not None and layer.lora.magnitude is not None for layer in layers)
    outputs = _core.project(x, projections, None if rescaled else residual, batch)
    source = current_source()
    row_keys = source.row_keys
    if row_keys is not None and len(row_keys) == len(batch) != len(x):
        row_keys = row_keys.index_select(0, batch.logit_rows)
    with KeySource(source.next_key, row_keys):
        outputs = [
            y if layer.lora is None else layer.lora.adapt_linear(y, x, layer.weight, layer.bias)
            for layer, y in zip(layers, outputs, strict=True)
        ]
    return [y + residual for y in outputs] if rescaled and residual is not None else outputs


def embed_tokens(layer: Embedding, batch: Batch) -> Tensor:
    """The vector of each token of the batch."""
    return layer._adapted(_core.embed_tokens(layer.weight, batch, layer.site), batch.tokens)


def embed_positions(layer: Embedding, batch: Batch) -> Tensor:
    """The vector of each token's position in its sequence."""
    return layer._adapted(_core.embed_positions(layer.weight, batch, layer.site), batch.positions)


def select_logit_rows(x: Tensor, batch: Batch) -> Tensor:
    """The rows of the tokens whose logits the batch asks for."""
    return _core.select_logit_rows(x, batch)


def rotary_table(frequencies: Tensor, batch: Batch, scale: float = 1.0) -> Tensor:
    """For `rope`: the cosines and sines of each token's position times `frequencies` [head_dim / 2]."""
    return _core.rotary_table(frequencies, batch, scale)


def rope(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions: turn the halves of each head of x [tokens, heads * head_dim] by a table's angles."""
    return _core.rope(x, table)


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    cache: KVCache | None = None,
    *,
    layer: int = 0,
    head_dim: int,
    scale: float | None = None,
    window: int = 0,
) -> Tensor:
    """Each token attends to itself and its sequence's earlier tokens, or to the last `window` of these.

    All are [tokens, heads * head_dim], and k and v may have fewer heads. With a cache, k and v are stored
    under `layer`, and there is no gradient. `scale` defaults to head_dim ** -0.5.
    """
    if head_dim < 1:
        raise InvalidArgumentError(f"causal_attention: head_dim must be positive, got {head_dim}")
    return _core.attention(
        q, k, v, batch, cache, layer, head_dim, head_dim**-0.5 if scale is None else scale, window
    )
