"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini."""

from dataclasses import replace

from budwood import _core, nn
from budwood.models.config import Config
from budwood.models.decoder import DecoderLayer, DecoderLM, DecoderSpec, read_windows
from budwood.models.layers import Attention, ForwardContext, linear, split
from budwood.tensors import Tensor


class Phi3Attention(Attention):
    """One projection gives the queries, the keys and the values."""

    def add_projections(self, queries: int, keys: int) -> None:
        """In that order."""
        self.widths = queries, keys, keys
        self.qkv_proj = linear(self.spec.width, sum(self.widths))

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The attention of x, added to `residual`."""
        q, k, v = split(*ctx.project(x, self.qkv_proj), widths=self.widths)
        return ctx.project_onto(residual, self.attend(q, k, v, ctx), self.o_proj)


class Phi3MLP(nn.Module):
    """One projection gives the gate and what it gates."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.activation, self.widths = spec.activation, (spec.mlp_width, spec.mlp_width)
        self.gate_up_proj = linear(spec.width, 2 * spec.mlp_width)
        self.down_proj = linear(spec.mlp_width, spec.width)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The MLP of x, added to `residual`."""
        gate, up = split(*ctx.project(x, self.gate_up_proj), widths=self.widths)
        return ctx.project_onto(residual, _core.gated(self.activation, gate, up), self.down_proj)


class Phi3Layer(DecoderLayer):
    """Llama's layer, with fused projections."""

    def make_mixer(self, spec: DecoderSpec) -> nn.Module:
        """With `qkv_proj`."""
        return Phi3Attention(spec, self.index)

    def make_mlp(self, spec: DecoderSpec) -> nn.Module:
        """With `gate_up_proj`."""
        return Phi3MLP(spec)


class Phi3(DecoderLM):
    """Llama with fused projections. Long contexts use LongRoPE, and Phi-4-mini turns only part of a head."""

    model_type = "phi3"
    layer_class = Phi3Layer
    defaults = Config.defaults(
        hidden_act="silu",
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        rope_theta=10_000.0,
    )

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """The first checkpoints call LongRoPE "su" or "yarn"."""
        config.refuse("attention_bias", "mlp_bias", "lm_head_bias")
        scaling = config.section("rope_scaling")
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
            config |= {"rope_scaling": {**scaling, "rope_type": "longrope"}}
        spec = DecoderSpec.read(config, partial_rope=True)
        return replace(spec, windows=read_windows(config, lambda layer: True))
