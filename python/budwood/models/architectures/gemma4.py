"""Gemma 4's dense text models."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from budwood import _core, nn
from budwood.errors import UnsupportedError
from budwood.models.config import Config
from budwood.models.decoder import Decoder, DecoderLM, DecoderSpec, read_windows
from budwood.models.layers import (
    MAX_WIDTH,
    ForwardContext,
    GatedMLP,
    HeadNorm,
    embedding,
    linear,
    placeholder,
    split,
)
from budwood.models.rope import read_rotary
from budwood.tensors import Tensor

_KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(DecoderSpec):
    """Heads differ by layer, and only the first `storing_layers` have keys and values of their own."""

    states: list[nn.KVState]  # by layer, what it attends to
    sources: list[int]  # by layer, whose those are
    storing_layers: int
    values_are_keys: bool  # in full attention, before the norm and RoPE
    double_mlp: bool  # in the layers that share
    input_width: int  # of each layer's own embedding, or 0
    input_vocab_size: int

    def state(self, layer: int) -> nn.LayerState:
        """The late layers store nothing."""
        return self.states[layer] if layer < self.storing_layers else nn.SharedKV(self.sources[layer])


class Gemma4Attention(nn.Module):
    """Queries, keys and values are all normalised, so the scores need no scale."""

    def __init__(self, spec: Gemma4Spec, index: int) -> None:
        super().__init__()
        self.index, self.state, self.rotary = index, spec.states[index], spec.rotaries[index]
        self.eps, self.stores = spec.norm_eps, index < spec.storing_layers
        dim = self.state.head_dim
        queries, keys = spec.heads * dim, self.state.kv_heads * dim
        self.q_proj = linear(spec.width, queries, bias=spec.qkv_bias)
        self.q_norm = HeadNorm(spec, dim)
        if self.stores:
            self.k_proj = linear(spec.width, keys, bias=spec.qkv_bias)
            self.k_norm = HeadNorm(spec, dim)
            has_values = self.state.window or not spec.values_are_keys
            self.v_proj = linear(spec.width, keys, bias=spec.qkv_bias) if has_values else None
            self.ones = _core.full((dim,), 1.0, _core.DType.float32)  # the values' norm has no weight
        self.o_proj = linear(queries, spec.width, bias=spec.output_bias)

    def forward(
        self, x: Tensor, ctx: ForwardContext, kv: _KeysAndValues | None
    ) -> tuple[Tensor, _KeysAndValues | None]:
        """The attention of x, and the keys and values that it used: its own, or its source's `kv`."""
        assert self.rotary
        if self.stores:
            q, k, *v = ctx.project(x, self.q_proj, self.k_proj, *([self.v_proj] if self.v_proj else []))
            values = _core.rms_norm(v[0] if v else k, self.ones, self.eps)
            kv = ctx.rotate(self.k_norm(k), self.rotary), values
        else:
            (q,) = ctx.project(x, self.q_proj)
        q = ctx.rotate(self.q_norm(q), self.rotary)
        if kv:
            mixed = ctx.attend(q, *kv, self.index, self.state.head_dim, 1.0, self.state.window)
        else:
            mixed = _core.shared_attention(q, ctx.batch, ctx.cache, self.index, 1.0, ctx.rows)
        return ctx.project_onto(None, mixed, self.o_proj), kv


class Gemma4Layer(nn.Module):
    """Gemma 3's layer, and then a third block that gates the token's embedding for this layer."""

    fixed_weights = ("layer_scalar",)

    def __init__(self, spec: Gemma4Spec, index: int) -> None:
        super().__init__()
        self.index, self.activation = index, spec.activation
        self.self_attn = Gemma4Attention(spec, index)
        self.mlp = GatedMLP(
            spec, spec.mlp_width * (2 if spec.double_mlp and index >= spec.storing_layers else 1)
        )
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()
        self.pre_feedforward_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()
        if spec.input_width:
            self.per_layer_input_gate = linear(spec.width, spec.input_width)
            self.per_layer_projection = linear(spec.input_width, spec.width)
            self.post_per_layer_input_norm = spec.norm()
        self.layer_scalar = placeholder(1)

    def forward(
        self, x: Tensor, ctx: ForwardContext, own: Tensor | None, kv: _KeysAndValues | None
    ) -> tuple[Tensor, _KeysAndValues | None]:
        """The layer's output, and its keys and values. `own` is each token's embedding for this layer."""
        change, kv = self.self_attn(self.input_layernorm(x), ctx, kv)
        x = ctx.needed(x, self.index) + self.post_attention_layernorm(change)
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), ctx))
        if own is not None:
            (gate,) = ctx.project(x, self.per_layer_input_gate)
            gated = _core.gated(self.activation, gate, ctx.in_play(own))
            x = x + self.post_per_layer_input_norm(ctx.project_onto(None, gated, self.per_layer_projection))
        return x * self.layer_scalar, kv


class Gemma4Decoder(Decoder):
    """Each token has an embedding for every layer, besides the one that enters the first."""

    spec: Gemma4Spec

    def __init__(self, spec: Gemma4Spec, layer_class: Callable[..., nn.Module]) -> None:
        super().__init__(spec, layer_class)
        if spec.input_width:
            self.embed_tokens_per_layer = embedding(spec.input_vocab_size, spec.layers * spec.input_width)
            self.per_layer_model_projection = linear(spec.width, spec.layers * spec.input_width)
            self.per_layer_projection_norm = HeadNorm(spec, spec.input_width)

    def per_layer_inputs(self, x: Tensor, ctx: ForwardContext) -> list[Tensor]:
        """For each layer, a row of a second table plus a projection of the embedding x."""
        spec = self.spec
        looked_up = nn.embed_tokens(self.embed_tokens_per_layer, ctx.batch) * spec.input_width**0.5
        projected = ctx.project_onto(None, x, self.per_layer_model_projection) * spec.width**-0.5
        inputs = (self.per_layer_projection_norm(projected) + looked_up) * 2**-0.5
        return split(inputs, widths=[spec.input_width] * spec.layers)

    def forward(self, ctx: ForwardContext) -> Tensor:
        """The hidden state of each logit row."""
        spec, x = self.spec, self.embed(ctx)
        inputs = self.per_layer_inputs(x, ctx) if spec.input_width else [None] * spec.layers
        if ctx.cache:  # the late layers leave nothing behind, so they run on the logit rows alone
            ctx.last_mixer = spec.storing_layers - 1
        shared: dict[int, _KeysAndValues] = {}
        for index, (layer, own) in enumerate(zip(self.layers, inputs, strict=True)):
            x, kv = ctx.call(layer, x, own, shared.get(spec.sources[index]))
            if not ctx.cache and index in spec.sources[spec.storing_layers :]:
                shared[index] = kv
        hidden: Tensor = self.norm(x)
        return hidden


class Gemma4(DecoderLM):
    """Five sliding layers to each full one, whose heads are wider and only partly rotated."""

    model_type = "gemma4_text"
    body_class = Gemma4Decoder
    layer_class = Gemma4Layer
    defaults = Config.defaults(
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131_072,
        num_attention_heads=8,
        num_key_value_heads=4,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1_000_000.0,
                "partial_rotary_factor": 0.25,
            },
        },
        sliding_window=512,
        tie_word_embeddings=True,
        vocab_size=262_144,
    )

    @staticmethod
    def describe(config: Config) -> Gemma4Spec:
        """A layer that shares reads the last storing layer of its type. The last layer is always full."""
        config.refuse("enable_moe_block", "attn_logit_softcapping")
        if config.get("use_bidirectional_attention") != "vision":  # which concerns only images' tokens
            config.refuse("use_bidirectional_attention")
        spec = DecoderSpec.read(config, "hidden_activation").with_attention_bias(config)
        windows = [*read_windows(config, lambda layer: (layer + 1) % 6 != 0)[:-1], 0]
        storing = spec.layers - config.count("num_kv_shared_layers", 0, least=0, most=spec.layers - 1)
        last = {window: layer for layer, window in enumerate(windows[:storing])}
        if set(last) != set(windows):
            config.reject("num_kv_shared_layers", "few enough that a layer of each type stores its keys")
        sources = [layer if layer < storing else last[window] for layer, window in enumerate(windows)]
        states = [_read_heads(config, spec, source, windows[source]) for source in sources]
        rotaries = {
            state: read_rotary(config, state.head_dim, local=bool(state.window)) for state in set(states)
        }
        spec = replace(
            spec,
            windows=windows,
            rotaries=[rotaries[state] for state in states],
            embedding_scale=spec.width**0.5,
            logit_softcap=config.optional_number("final_logit_softcapping"),
        )
        return Gemma4Spec(
            **vars(spec),
            states=states,
            sources=sources,
            storing_layers=storing,
            values_are_keys=config.flag("attention_k_eq_v"),
            double_mlp=config.flag("use_double_wide_mlp"),
            input_width=config.count("hidden_size_per_layer_input", 256, least=0, most=MAX_WIDTH),
            input_vocab_size=config.count("vocab_size_per_layer_input", 262_144),
        )

    def own_name(self, name: str) -> str | None:
        """The published checkpoints also hold unused projections for the layers that share."""
        match = re.search(r"layers\.(\d{1,4})\.self_attn\.[kv]_(?:proj|norm)\b", name)
        states = self.kv_spec.states
        if match and int(match[1]) < len(states) and isinstance(states[int(match[1])], nn.SharedKV):
            return None
        return super().own_name(name)


def _read_heads(config: Config, spec: DecoderSpec, layer: int, window: int) -> nn.KVState:
    """By `per_layer_config` or, in a config from before that field, by the settings for global layers."""
    kv_heads, head_dim = spec.kv_heads, spec.head_dim
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        own = layers.section(next((key for key in layers if key.zfill(9) == f"{layer:09}"), ""))
        if others := set(own) - {"num_key_value_heads", "head_dim"}:
            raise UnsupportedError(f"{own.source}: a layer's own {min(others)!a:.60} is not supported")
        kv_heads = own.count("num_key_value_heads", kv_heads)
        head_dim = own.count("head_dim", head_dim, most=MAX_WIDTH)
    elif not window:
        head_dim = config.count("global_head_dim", 512, most=MAX_WIDTH)
        if config.flag("attention_k_eq_v"):
            kv_heads = config.count("num_global_key_value_heads", kv_heads)
    if spec.heads % kv_heads:
        config.reject("num_attention_heads", f"a multiple of layer {layer}'s KV heads ({kv_heads})")
    return nn.KVState(kv_heads, head_dim, window)
