"""Layers over ragged batches: the sequences' tokens lie end to end, one row each, with no padding.

These functions make only calls that a recorded step can replay, but for a trainable DoRA or embedding LoRA.
"""

from collections.abc import Sequence

from budwood import _core
from budwood._core import Batch, Rows
from budwood.checks import whole_number
from budwood.nn.linear import Embedding, Linear
from budwood.nn.state import KVCache
from budwood.tensors import Tensor
from budwood.tensors.random import KeySource, current_source


def project(
    x: Tensor,
    layers: Sequence[Linear],
    batch: Batch,
    residual: Tensor | None = None,
    rows: Rows | None = None,
) -> list[Tensor]:
    """Each layer's output for `x`, in one launch, with the batch's adapters and the layers' own LoRAs.

    `x` has a row for each token, or for each logit row, as `rows` says (by default, as its length
    shows). `residual` is added to a single layer's output.
    """
    projections = [
        (layer.weight, layer.bias, layer.site, layer.lora.factors() if layer.lora else None)
        for layer in layers
    ]
    unfused = [
        None if factors else layer.lora for layer, (*_, factors) in zip(layers, projections, strict=True)
    ]
    if not any(unfused):
        return _core.project(x, projections, residual, batch, rows)
    # DoRA rescales its layer's output, which must not hold the residual yet.
    rescaled = any(lora and lora.magnitude is not None for lora in unfused)
    outputs = _core.project(x, projections, None if rescaled else residual, batch, rows)
    source = current_source()
    row_keys = source.row_keys
    if row_keys is not None and len(row_keys) == len(batch) != len(x):
        row_keys = row_keys.index_select(0, batch.logit_rows)
    with KeySource(source.next_key, row_keys):
        outputs = [
            y if lora is None else lora.adapt_linear(y, x, layer.weight, layer.bias)
            for layer, lora, y in zip(layers, unfused, outputs, strict=True)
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


def rope(x: Tensor, table: Tensor, head_dim: int = 0) -> Tensor:
    """Rotary positions: turn the halves of each head of x [tokens, heads * head_dim] by a table's angles.

    Given a `head_dim` that is wider than the table, the rest of each head stays as it is.
    """
    return _core.rope(x, table, head_dim)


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
    whole_number("head_dim", head_dim, least=1)
    return _core.attention(
        q, k, v, batch, cache, layer, head_dim, head_dim**-0.5 if scale is None else scale, window
    )


def short_conv(
    x: Tensor,
    weight: Tensor,
    batch: Batch,
    cache: KVCache | None = None,
    *,
    layer: int = 0,
    bias: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """A causal convolution of each channel of x [tokens, channels] by `weight` [channels, 1, taps].

    With a cache, the latest inputs are kept in the `RecurrentState` of `layer`, and there is no gradient.
    """
    return _core.short_conv(x, weight, bias, silu, batch, cache, layer)


def gated_delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    batch: Batch,
    cache: KVCache | None = None,
    *,
    layer: int = 0,
    key_heads: int,
    key_dim: int,
) -> Tensor:
    """Gated DeltaNet's recurrence, with a matrix S [key_dim, value_dim] for each value head.

    A row of `qkv` holds queries, keys and values; a and b are [tokens, value heads]. For each token, with q
    and k scaled to length 1:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = q @ S / sqrt(key_dim)

    With a cache, S is kept in the `RecurrentState` of `layer`, and there is no gradient.
    """
    return _core.gated_delta_rule(qkv, a, b, a_log, dt_bias, key_heads, key_dim, batch, cache, layer)
