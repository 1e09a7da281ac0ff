"""Self-attention."""

from collections.abc import Mapping

from budwood import _core, nn
from budwood.models.layers.context import ForwardContext
from budwood.models.layers.placeholders import Renamable, linear, placeholder
from budwood.models.layers.spec import DecoderSpec
from budwood.tensors import Tensor


class HeadNorm(nn.Module):
    """An RMS norm of each head of [tokens, heads * head_dim], or of each run of another `width`."""

    def __init__(self, spec: DecoderSpec, width: int | None = None) -> None:
        super().__init__()
        self.eps, self.offset = spec.norm_eps, spec.norm_offset
        self.weight = placeholder(width or spec.head_dim)

    def forward(self, x: Tensor) -> Tensor:
        """All heads share the weight."""
        return _core.rms_norm(x, self.weight, self.eps, self.offset)


class Attention(Renamable):
    """Grouped-query self-attention."""

    def __init__(self, spec: DecoderSpec, index: int, names: Mapping[str, str] | None = None) -> None:
        super().__init__(names)
        self.spec, self.index = spec, index
        queries = spec.heads * spec.head_dim
        self.add_projections(queries, spec.kv_heads * spec.head_dim)
        self.o_proj = linear(queries, spec.width, bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm = HeadNorm(spec)
            self.k_norm = HeadNorm(spec)

    def add_projections(self, queries: int, keys: int) -> None:
        """Make the layers that give queries, keys and values of these widths."""
        spec = self.spec
        self.q_proj = linear(spec.width, queries, bias=spec.qkv_bias)
        self.k_proj = linear(spec.width, keys, bias=spec.qkv_bias)
        self.v_proj = linear(spec.width, keys, bias=spec.qkv_bias)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The attention of x, added to `residual`."""
        q, k, v = ctx.project(x, self.q_proj, self.k_proj, self.v_proj)
        return ctx.project_onto(residual, self.attend(q, k, v, ctx), self.o_proj)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, ctx: ForwardContext) -> Tensor:
        """All that lies between the projections: the norms, RoPE and attention itself."""
        spec, index = self.spec, self.index
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary := spec.rotaries[index]:
            q, k = ctx.rotate(q, rotary), ctx.rotate(k, rotary)
        attend = ctx.attend if spec.causal else ctx.attend_both_ways
        return attend(q, k, v, index, spec.head_dim, spec.attention_scale, spec.windows[index])
