"""The decoder that Llama and its relatives share. Each of them is a `DecoderSpec` read from its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from budwood import _core, nn
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config
from budwood.models.layers import ACTIVATIONS, MAX_LAYERS, MAX_WIDTH, Pass, embedding, linear, placeholder
from budwood.models.rope import Rotary, read_rotary
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Everything in which these architectures differ."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    activation: _core.Unary
    norm_eps: float
    attention_scale: float
    rotaries: Sequence[Rotary | None]  # by layer
    windows: Sequence[int]  # by layer; 0 is no window
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0
    embedding_scale: float | None = None
    logit_softcap: float | None = None

    @classmethod
    def read(cls, config: Config, activation_key: str = "hidden_act") -> Self:
        """A plain decoder: no biases or windows, and one rotation for all layers."""
        width, heads = config.count("hidden_size", most=MAX_WIDTH), config.count("num_attention_heads")
        layers = config.count("num_hidden_layers", most=MAX_LAYERS)
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        head_dim = config.count("head_dim", width // heads, most=MAX_WIDTH)
        config.refuse("rope_interleaved")
        rotary = read_rotary(config, head_dim)
        return cls(
            vocab_size=config.count("vocab_size"),
            width=width,
            mlp_width=config.count("intermediate_size"),
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context_length=rotary.context_length,
            activation=config.choice(activation_key, ACTIVATIONS),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_scale=head_dim**-0.5,
            rotaries=[rotary] * layers,
            windows=[0] * layers,
        )

    def norm(self) -> nn.RMSNorm:
        """A norm of the hidden state, of this architecture's kind."""
        return nn.RMSNorm(self.width, self.norm_eps, offset=self.norm_offset)


def read_windows(config: Config, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window, by `layer_types` or, in a config from before that field, by the rule `slides`."""
    layers = range(config.count("num_hidden_layers"))
    kinds = config.get("layer_types")
    if kinds is None:
        sliding = [config.has("sliding_window") and slides(layer) for layer in layers]
    elif isinstance(kinds, list) and len(kinds) == len(layers):
        options = {"full_attention": False, "sliding_attention": True}
        sliding = [
            Config({"layer type": kind}, config.source).choice("layer type", options) for kind in kinds
        ]
    else:
        config.reject("layer_types", f"a list of {len(layers)} names")
    return [config.count("sliding_window") if is_sliding else 0 for is_sliding in sliding]


class HeadNorm(nn.Module):
    """An RMS norm of each head of [tokens, heads * head_dim], with no reshape, which cannot be replayed."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.eps, self.offset = spec.norm_eps, spec.norm_offset
        self.weight = placeholder(spec.head_dim)

    def forward(self, x: Tensor) -> Tensor:
        """All heads share the weight."""
        return _core.rms_norm(x, self.weight, self.eps, self.offset)


class Attention(nn.Module):
    """Grouped-query self-attention."""

    def __init__(self, spec: DecoderSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = linear(spec.width, queries, bias=spec.qkv_bias)
        self.k_proj = linear(spec.width, keys, bias=spec.qkv_bias)
        self.v_proj = linear(spec.width, keys, bias=spec.qkv_bias)
        self.o_proj = linear(queries, spec.width, bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm = HeadNorm(spec)
            self.k_norm = HeadNorm(spec)

    def forward(self, x: Tensor, state: Pass, residual: Tensor | None = None) -> Tensor:
        """The attention of x, added to `residual`."""
        spec, index = self.spec, self.index
        q, k, v = state.project(x, self.q_proj, self.k_proj, self.v_proj)
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary := spec.rotaries[index]:
            q, k = state.rotate(q, rotary), state.rotate(k, rotary)
        mixed = state.attend(q, k, v, index, spec.head_dim, spec.attention_scale, spec.windows[index])
        return state.project_onto(residual, mixed, self.o_proj)


class GatedMLP(nn.Module):
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.activation = spec.activation
        self.gate_proj = linear(spec.width, spec.mlp_width, bias=spec.mlp_bias)
        self.up_proj = linear(spec.width, spec.mlp_width, bias=spec.mlp_bias)
        self.down_proj = linear(spec.mlp_width, spec.width, bias=spec.mlp_bias)

    def forward(self, x: Tensor, state: Pass, residual: Tensor | None = None) -> Tensor:
        """The MLP of x, added to `residual`."""
        hidden = _core.gated(self.activation, *state.project(x, self.gate_proj, self.up_proj))
        return state.project_onto(residual, hidden, self.down_proj)


class DecoderLayer(nn.Module):
    """Attention, then an MLP, each with a norm before it and a residual around it."""

    def __init__(self, spec: DecoderSpec, index: int) -> None:
        super().__init__()
        self.index = index
        self.self_attn = Attention(spec, index)
        self.mlp = GatedMLP(spec)
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()

    def forward(self, x: Tensor, state: Pass) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        x = self.self_attn(self.input_layernorm(x), state, residual=state.needed(x, self.index))
        output: Tensor = self.mlp(self.post_attention_layernorm(x), state, residual=x)
        return output


class Decoder(nn.Module):
    """The embedding, the layers and the final norm."""

    def __init__(self, spec: DecoderSpec, layer_class: type[DecoderLayer]) -> None:
        super().__init__()
        self.embedding_scale = spec.embedding_scale
        self.embed_tokens = embedding(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList([layer_class(spec, index) for index in range(spec.layers)])
        self.norm = spec.norm()

    def forward(self, state: Pass) -> Tensor:
        """The hidden state of each logit row."""
        x = nn.embed_tokens(self.embed_tokens, state.batch)
        if self.embedding_scale is not None:
            x = _core.binary(_core.Binary.mul, x, self.embedding_scale)
        hidden: Tensor = self.norm(state.run(self.layers, x))
        return hidden


class DecoderLM(CausalLM):
    """A `Decoder` and its head. A subclass gives `model_type`, `defaults` and `describe`."""

    body_name = "model"
    embedding_path = "model.embed_tokens"
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer

    def __init__(self, config: Config, folder: Path) -> None:
        spec = self.describe(config)
        super().__init__(
            config, folder, nn.KVSpec(spec.layers, spec.kv_heads, spec.head_dim), spec.context_length
        )
        self.model = Decoder(spec, self.layer_class)
        self._add_head(spec.width, spec.logit_softcap)

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """What this architecture makes of a config."""
        raise NotImplementedError
