"""Multi-head attention: PyTorch's padded forward, and a ragged causal step over a KV cache."""

from budwood._core import Batch, DType
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.nn import functional, init
from budwood.nn.functional.attention import additive_mask, attention_weights, causal_mask
from budwood.nn.functional.layers import check_probability
from budwood.nn.linear import Linear
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.nn.ragged import causal_attention, project
from budwood.nn.state import KVCache, KVSpec
from budwood.tensors import Tensor, empty, is_grad_enabled, zeros


class MultiheadAttention(Module):
    """Attention with learned projections. Its state dict is interchangeable with PyTorch's."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise InvalidArgumentError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.kdim = kdim or embed_dim
        self.vdim = vdim or embed_dim
        self.dropout = check_probability(dropout)
        self.batch_first = batch_first

        def weight(rows: int, columns: int) -> Parameter:
            return Parameter(init.xavier_uniform_(empty(rows, columns, device=device, dtype=dtype)))

        self.in_proj_weight = (
            weight(3 * embed_dim, embed_dim) if self.kdim == self.vdim == embed_dim else None
        )
        if self.in_proj_weight is None:
            self.q_proj_weight = weight(embed_dim, embed_dim)
            self.k_proj_weight = weight(embed_dim, self.kdim)
            self.v_proj_weight = weight(embed_dim, self.vdim)
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype=dtype)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the attention weights, for [length, batch, width], `batch_first` or no batch.

        In a bool mask, True hides a key. `is_causal` supplies the causal mask if there is no `attn_mask`.
        """
        shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
        batched = query.ndim == 3
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            raise ShapeError(f"MultiheadAttention: {shapes} do not fit together")
        q, k, v = (self._heads(x) for x in self._projected(query, key, value))
        if len(q) != len(k):
            raise ShapeError(f"MultiheadAttention: {shapes} differ in batch size; is batch_first right?")
        if is_causal and attn_mask is None:
            attn_mask = ~causal_mask(q.shape[2], k.shape[2])
        bias = self._bias((*q.shape[:3], k.shape[2]), attn_mask, key_padding_mask, batched)
        weights = attention_weights(q, k, bias, self.dropout if self.training else 0.0, None)
        mixed = (weights @ v).permute((0, 2, 1, 3) if self.batch_first or not batched else (2, 0, 1, 3))
        output = self.out_proj(mixed.reshape(query.shape))
        if not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if batched else weights.squeeze(0)

    def step(self, x: Tensor, batch: Batch, cache: KVCache | None = None, layer: int = 0) -> Tensor:
        """Causal self-attention on x [tokens, embed_dim], whose rows are the tokens of a ragged batch.

        With a cache, the tokens also see their sequences' earlier ones, and are stored under `layer`.
        Without, there are gradients, so the same call trains. `dropout` does not apply.
        """
        q, k, v = self._projected(x, x, x)
        mixed = causal_attention(q, k, v, batch, cache, layer=layer, head_dim=self.head_dim)
        return project(mixed, [self.out_proj], batch)[0]

    def kv_spec(self, layers: int = 1) -> KVSpec:
        """The cache layout for a model with so many layers like this one."""
        return KVSpec(layers, self.num_heads, self.head_dim)

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights: tuple[Tensor, ...] = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key is value and not is_grad_enabled():  # a chunk's gradient is as large as the whole
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(functional.linear, (query, key, value), weights, biases))

    def _heads(self, x: Tensor) -> Tensor:
        """[batch, heads, length, head_dim], from any of the three layouts."""
        if x.ndim == 2:
            x = x.unsqueeze(0)
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _bias(
        self, shape: tuple[int, ...], attn_mask: Tensor | None, padding: Tensor | None, batched: bool
    ) -> Tensor | None:
        """Both masks as one term to add to scores of `shape`."""
        batch, heads, queries, keys = shape
        bias = None
        if attn_mask is not None:
            allowed = (queries, keys), (batch * heads, queries, keys)
            if attn_mask.shape not in allowed:
                raise ShapeError(f"attn_mask has shape {attn_mask.shape}, not {allowed[0]} or {allowed[1]}")
            bias = additive_mask(
                attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(shape), true_blocks=True
            )
        if padding is not None:
            expected = (batch, keys) if batched else (keys,)
            if padding.shape != expected:
                raise ShapeError(f"key_padding_mask has shape {padding.shape}, not {expected}")
            hidden = additive_mask(padding.reshape(batch, 1, 1, keys), true_blocks=True)
            bias = hidden if bias is None else bias + hidden
        return bias

    def extra_repr(self) -> str:
        """The sizes."""
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"
