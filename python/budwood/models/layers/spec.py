"""The sizes and options of a decoder's layers, as read from its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from budwood import _core, nn
from budwood.models.config import Config
from budwood.models.layers.placeholders import MAX_LAYERS, MAX_WIDTH
from budwood.models.rope import Rotary, read_rotary

FULL, SLIDING = "full_attention", "sliding_attention"  # among a config's `layer_types`
ACTIVATIONS = {
    "silu": _core.Unary.silu,
    "swish": _core.Unary.silu,
    "relu": _core.Unary.relu,
    "gelu": _core.Unary.gelu,
    "gelu_new": _core.Unary.gelu_tanh,
    "gelu_fast": _core.Unary.gelu_tanh,
    "gelu_pytorch_tanh": _core.Unary.gelu_tanh,
}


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
    causal: bool = True

    @classmethod
    def read(cls, config: Config, activation_key: str = "hidden_act", *, partial_rope: bool = False) -> Self:
        """A plain decoder: no biases or windows, and one rotation for all layers."""
        width, heads = config.count("hidden_size", most=MAX_WIDTH), config.count("num_attention_heads")
        layers = config.count("num_hidden_layers", most=MAX_LAYERS)
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        head_dim = config.count("head_dim", width // heads, most=MAX_WIDTH)
        config.refuse("rope_interleaved")
        rotary = read_rotary(config, head_dim, partial=partial_rope)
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

    def with_attention_bias(self, config: Config) -> Self:
        """With biases on all four of attention's projections, or on none, as `attention_bias` says."""
        bias = config.flag("attention_bias")
        return replace(self, qkv_bias=bias, output_bias=bias)

    def with_windows(self, windows: Sequence[int], local: Rotary) -> Self:
        """With these windows, and a rotation of their own for the layers that have one."""
        rotaries = [
            local if window else rotary for window, rotary in zip(windows, self.rotaries, strict=True)
        ]
        return replace(self, windows=windows, rotaries=rotaries)

    def state(self, layer: int) -> nn.LayerState:
        """What a layer keeps of each sequence."""
        return nn.KVState(self.kv_heads, self.head_dim, self.windows[layer])

    def norm(self) -> nn.RMSNorm:
        """A norm of the hidden state, of this architecture's kind."""
        return nn.RMSNorm(self.width, self.norm_eps, offset=self.norm_offset)


def read_layer_types(config: Config, known: Sequence[str], rule: Callable[[int], str]) -> list[str]:
    """Each layer's type, by `layer_types` or, in a config from before that field, by `rule`."""
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    types = config.get("layer_types")
    if types is None:
        return [rule(layer) for layer in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        config.reject("layer_types", f"a list of {layers} names")
    options = {name: name for name in known}
    return [Config({"layer type": name}, config.source).choice("layer type", options) for name in types]


def read_windows(config: Config, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window, or 0. Without `layer_types`, `slides` says which layers have one."""
    windowed = config.has("sliding_window")
    types = read_layer_types(config, (FULL, SLIDING), lambda i: SLIDING if windowed and slides(i) else FULL)
    return [config.count("sliding_window") if name == SLIDING else 0 for name in types]
