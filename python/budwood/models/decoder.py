"""The decoder that Llama and its relatives share. Each of them is a `DecoderSpec` read from its config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from budwood import nn
from budwood.lora.names import text_model_name
from budwood.models.causal_lm import CausalLM
from budwood.models.config import WRAPPER, Config
from budwood.models.layers import (
    Attention,
    DecoderSpec,
    ForwardContext,
    GatedMLP,
    HeadNorm,
    Renamable,
    embedding,
    read_windows,
)
from budwood.tensors import Tensor

__all__ = [
    "Attention",
    "Decoder",
    "DecoderLM",
    "DecoderLayer",
    "DecoderSpec",
    "GatedMLP",
    "HeadNorm",
    "read_windows",
]


class DecoderLayer(Renamable):
    """Attention, then an MLP, each with a norm before it and a residual around it."""

    def __init__(self, spec: DecoderSpec, index: int, names: Mapping[str, str] | None = None) -> None:
        super().__init__(names)
        self.index = index
        self.self_attn = self.make_mixer(spec)
        self.mlp = self.make_mlp(spec)
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()

    def make_mixer(self, spec: Any) -> nn.Module:
        """The block that mixes the tokens: attention, or what a hybrid model has in its place."""
        return Attention(spec, self.index)

    def make_mlp(self, spec: Any) -> nn.Module:
        """The block that acts on each token alone."""
        return GatedMLP(spec)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        x = self.self_attn(self.input_layernorm(x), ctx, residual=ctx.needed(x, self.index))
        output: Tensor = self.mlp(self.post_attention_layernorm(x), ctx, residual=x)
        return output


class Decoder(Renamable):
    """The body: the embedding, the layers and the final norm."""

    norm_name: ClassVar[str] = "norm"

    def __init__(self, spec: DecoderSpec, layer_class: Callable[..., nn.Module]) -> None:
        super().__init__({"norm": self.norm_name})
        self.spec = spec
        self.embed_tokens = embedding(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList([layer_class(spec, index) for index in range(spec.layers)])
        self.norm = spec.norm()

    def embed(self, ctx: ForwardContext) -> Tensor:
        """The first layer's input."""
        x = nn.embed_tokens(self.embed_tokens, ctx.batch)
        return x if self.spec.embedding_scale is None else x * self.spec.embedding_scale

    def forward(self, ctx: ForwardContext) -> Tensor:
        """The hidden state of each logit row."""
        hidden: Tensor = self.norm(ctx.run(self.layers, self.embed(ctx)))
        return hidden


class DecoderLM(CausalLM):
    """A `Decoder` and its head. A subclass gives `model_type`, `defaults` and `describe`."""

    body_name = "model"
    embedding_path = "model.embed_tokens"
    body_class: ClassVar[type[Decoder]] = Decoder
    layer_class: ClassVar[type[nn.Module]] = DecoderLayer

    def __init__(self, config: Config, folder: Path) -> None:
        spec = self.describe(config)
        super().__init__(
            config, folder, nn.KVSpec.of(map(spec.state, range(spec.layers))), spec.context_length
        )
        self.long_rope_from = next((rotary.long_from for rotary in spec.rotaries if rotary), None)
        self.model: nn.Module = self.body_class(spec, self.layer_class)
        if config.has(WRAPPER):
            self.model = nn.ModuleDict({"language_model": self.model})
            self.body_name = "model.language_model"
            self.embedding_path = f"{self.body_name}.embed_tokens"
        self._add_head(spec.width, spec.logit_softcap)

    def own_name(self, name: str) -> str | None:
        """Any wrapper's prefix gives way to this model's. Its other towers are not part of the model."""
        text = text_model_name(name, self.model_type)
        return self.body_name + text.removeprefix("model") if text and text.startswith("model.") else text

    @staticmethod
    def describe(config: Config) -> DecoderSpec:
        """What this architecture makes of a config."""
        raise NotImplementedError
