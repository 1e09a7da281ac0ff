"""Self-attention."""

from collections.abc import Mapping

from budwood import _core, nn
from budwood.models.layers.context import ForwardContext
from budwood.models.layers.placeholders import Renamable, linear, placeholder
from budwood.models.layers.spec import DecoderSpec
from budwood.tensors import Tensor


class HeadNorm(nn.Module):
    """An RMS norm of each head of [tokens, heads * head_dim]."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.eps, self.offset = spec.norm_eps, spec.norm_offset
        self.weight = placeholder(spec.head_dim)

    def forward(self, x: Tensor) -> Tensor:
        """All heads share the weight."""
        return _core.rms_norm(x, self.weight, self.eps, self.offset)


class Attention(Renamable):
    """Grouped-query self-attention."""

    def __init__(self, spec: DecoderSpec, index: int, names: Mapping[str, str] | None = None) -> None:
        super().__init__(names)
        self.spec, self.index = spec, index
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = linear(spec.width, queries, bias=spec.qkv_bias)
        self.k_proj = linear(spec.width, keys, bias=spec.qkv_bias)
        self.v_proj = linear(spec.width, keys, bias=spec.qkv_bias)
        self.o_proj = linear(queries, spec.width, bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm = HeadNorm(spec)
            self.k_norm = HeadNorm(spec)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The attention of x, added to `residual`."""
        spec, index = self.spec, self.index
        q, k, v = ctx.project(x, self.q_proj, self.k_proj, self.v_proj)
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary := spec.rotaries[index]:
            q, k = ctx.rotate(q, rotary), ctx.rotate(k, rotary)
        attend = ctx.attend if spec.causal else ctx.attend_both_ways
        mixed = attend(q, k, v, index, spec.head_dim, spec.attention_scale, spec.windows[index])
        return ctx.project_onto(residual, mixed, self.o_proj)
