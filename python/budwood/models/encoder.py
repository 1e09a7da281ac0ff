"""The encoder that BERT and its relatives share. They differ in their paths, positions and classifiers."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from budwood import _core, nn
from budwood.models.base import PreTrainedModel
from budwood.models.config import Config
from budwood.models.heads import Dense, PooledHead
from budwood.models.layers import ACTIVATIONS, MAX_LAYERS, MAX_WIDTH, ForwardContext, embedding, linear
from budwood.models.layers.placeholders import place
from budwood.models.pooling import Pooling, TextBatch
from budwood.tensors import Tensor


class LayerPaths(NamedTuple):
    """Where a family keeps a layer's parts. The defaults are BERT's."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class EncoderSpec(NamedTuple):
    """Everything in which these architectures differ."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    positions: int
    activation: _core.Unary
    norm_eps: float
    token_types: int = 0
    padding_token: int | None = None  # if given, positions start after it, and it has its own
    layers_path: str = "encoder.layer"
    paths: LayerPaths = LayerPaths()

    @staticmethod
    def read(config: Config, **renamed: str) -> "EncoderSpec":
        """BERT's fields, of which a family may have `renamed` some."""

        def name(field: str) -> str:
            return renamed.get(field, field)

        config.refuse("is_decoder", "add_cross_attention")
        config.choice("position_embedding_type", {"absolute": None}, "absolute")
        width = config.count(name("hidden_size"), 768, most=MAX_WIDTH)
        heads = config.count(name("num_attention_heads"), 12)
        if width % heads:
            config.reject(name("num_attention_heads"), f"a divisor of {name('hidden_size')} ({width})")
        return EncoderSpec(
            vocab_size=config.count("vocab_size"),
            width=width,
            mlp_width=config.count(name("intermediate_size"), 3072),
            layers=config.count(name("num_hidden_layers"), 12, most=MAX_LAYERS),
            heads=heads,
            positions=config.count("max_position_embeddings", 512),
            activation=config.choice(name("hidden_act"), ACTIVATIONS, "gelu"),
            norm_eps=config.number("layer_norm_eps", 1e-12),
        )

    def norm(self) -> nn.LayerNorm:
        """A norm of the hidden state."""
        return nn.LayerNorm(self.width, self.norm_eps)


class Embeddings(nn.Module):
    """The normalised sum of a token's vector, its position's and its type's."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.padding_token = spec.padding_token
        self.word_embeddings = embedding(spec.vocab_size, spec.width)
        self.position_embeddings = embedding(spec.positions, spec.width)
        self.token_type_embeddings = embedding(spec.token_types, spec.width) if spec.token_types else None
        self.LayerNorm = spec.norm()

    def forward(self, batch: TextBatch) -> Tensor:
        """[tokens, width]."""
        x = nn.embed_tokens(self.word_embeddings, batch)
        if (table := self.token_type_embeddings) is not None:
            types = batch.token_types() if table.num_embeddings > 1 else [0] * len(batch)
            x = x + nn.embed_tokens(table, batch.of(types))
        if self.padding_token is None:
            positions = nn.embed_positions(self.position_embeddings, batch)
        else:
            positions = nn.embed_tokens(self.position_embeddings, batch.of(self._positions(batch)))
        output: Tensor = self.LayerNorm(x + positions)
        return output

    def _positions(self, batch: TextBatch) -> list[int]:
        """RoBERTa's: a padding token, which a text may spell out, is not counted."""
        real, offsets = batch.tokens.numpy() != self.padding_token, batch.offsets.numpy()
        counted = np.concatenate([[0], np.cumsum(real)])
        within = counted[1:] - np.repeat(counted[offsets[:-1]], np.diff(offsets))
        positions: list[int] = (within * real + self.padding_token).tolist()
        return positions


class EncoderLayer(nn.Module):
    """Attention, then an MLP, each with a residual around it and a norm after it."""

    def __init__(self, spec: EncoderSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        parts = (
            *(linear(spec.width, spec.width, bias=True) for _ in "qkvo"),
            spec.norm(),
            linear(spec.width, spec.mlp_width, bias=True),
            linear(spec.mlp_width, spec.width, bias=True),
            spec.norm(),
        )
        for path, part in zip(spec.paths, parts, strict=True):
            place(self, path, part)

    def forward(self, x: Tensor, ctx: ForwardContext, position_bias: Tensor | None) -> Tensor:
        """[tokens, width] in and out; the last layer returns the logit rows only."""
        parts: list[Any] = [self.get_submodule(path) for path in self.spec.paths]
        query, key, value, output, attention_norm, up, down, mlp_norm = parts
        head_dim = self.spec.width // self.spec.heads
        q, k, v = ctx.project(x, query, key, value)
        mixed = ctx.attend_both_ways(q, k, v, self.index, head_dim, head_dim**-0.5, bias=position_bias)
        x = attention_norm(ctx.project_onto(ctx.needed(x, self.index), mixed, output))
        inner = _core.unary(self.spec.activation, *ctx.project(x, up))
        y: Tensor = mlp_norm(ctx.project_onto(x, inner, down))
        return y


class EncoderBody(nn.Module):
    """The embeddings and the layers."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.layers_path = spec.layers_path
        self.embeddings = Embeddings(spec)
        place(self, spec.layers_path, nn.ModuleList([EncoderLayer(spec, i) for i in range(spec.layers)]))

    def position_bias(self, batch: TextBatch) -> Tensor | None:
        """What every layer adds to its attention scores, by head and distance."""
        return None

    def forward(self, ctx: ForwardContext) -> Tensor:
        """The hidden state of each logit row."""
        assert isinstance(ctx.batch, TextBatch)
        x: Tensor = self.embeddings(ctx.batch)
        bias = self.position_bias(ctx.batch)
        for layer in self.get_submodule(self.layers_path).children():
            x = ctx.call(layer, x, bias)
        return x


class EncoderModel(PreTrainedModel):
    """An `EncoderBody`. A subclass gives `model_type`, `body_name`, `describe` and `classifier_paths`."""

    body_class: ClassVar[type[EncoderBody]] = EncoderBody
    classifier_paths: ClassVar[tuple[str, str]]  # of its hidden layer and its output
    classifier_activation: ClassVar[_core.Unary] = _core.Unary.tanh

    def __init__(self, config: Config, folder: Path) -> None:
        self.spec = spec = self.describe(config)
        reserved = 0 if spec.padding_token is None else spec.padding_token + 1
        if spec.positions <= reserved:
            config.reject("max_position_embeddings", f"above {reserved}")
        super().__init__(config, folder, spec.layers, spec.positions - reserved)
        self.embedding_path = f"{self.body_name}.embeddings.word_embeddings"
        setattr(self, self.body_name, self.body_class(spec))

    def classifier_head(self, labels: tuple[str, ...]) -> PooledHead:
        """The first token, through a hidden layer."""
        hidden, output = self.classifier_paths
        steps = (
            Dense(hidden, self.width, self.width, activation=self.classifier_activation),
            Dense(output, self.width, len(labels)),
        )
        return PooledHead(Pooling(("cls",)), steps, labels=labels)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """What this architecture makes of a config."""
        raise NotImplementedError
