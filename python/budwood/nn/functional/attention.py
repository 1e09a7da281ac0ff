"""Attention over padded batches, with any mask. Ragged causal attention is fused: see `nn.ragged`."""

import math

from budwood.errors import DTypeError
from budwood.nn.functional.layers import dropout
from budwood.tensors import DType, Tensor, ones, where


def causal_mask(queries: int, keys: int) -> Tensor:
    """True where query i may see key j, which is for j <= i."""
    return ones(queries, keys, dtype=DType.bool).tril()


def additive_mask(mask: Tensor, *, true_blocks: bool) -> Tensor:
    """A mask as something to add to scores. PyTorch's functions disagree on what a bool's True means."""
    if mask.dtype is DType.bool:
        return where(mask, -math.inf, 0.0) if true_blocks else where(mask, 0.0, -math.inf)
    if not mask.dtype.is_floating_point:
        raise DTypeError(f"an attention mask holds bools or floats, not {mask.dtype.name}")
    return mask


def attention_weights(
    query: Tensor, key: Tensor, bias: Tensor | None, dropout_p: float, scale: float | None
) -> Tensor:
    """softmax(scale * query @ key.T + bias). A query that may see no key gets zeros rather than NaN."""
    scores = (query * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)) @ key.mT
    if bias is None:
        return dropout(scores.softmax(-1), dropout_p)
    blind = (bias == -math.inf).all(-1, keepdim=True)
    if not blind.any():
        return dropout((scores + bias).softmax(-1), dropout_p)
    return dropout(where(blind, 0.0, (scores + where(blind, 0.0, bias)).softmax(-1)), dropout_p)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on [..., heads, length, width]. In a bool mask, True lets a query see a key."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    bias = None if attn_mask is None else additive_mask(attn_mask, true_blocks=False)
    if is_causal:
        causal = additive_mask(causal_mask(query.size(-2), key.size(-2)), true_blocks=False)
        bias = causal if bias is None else bias + causal
    return attention_weights(query, key, bias, dropout_p, scale).to(value.dtype) @ value
