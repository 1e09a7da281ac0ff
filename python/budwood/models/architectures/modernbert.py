"""ModernBERT: a norm before each block, a gated MLP, RoPE, and two local layers to each global one."""

from pathlib import Path

from budwood import _core, nn
from budwood.models.base import PreTrainedModel
from budwood.models.config import Config
from budwood.models.heads import Dense, Norm, PooledHead
from budwood.models.layers import (
    ACTIVATIONS,
    FULL,
    MAX_WIDTH,
    SLIDING,
    ForwardContext,
    embedding,
    linear,
    read_layer_types,
)
from budwood.models.pooling import Pooling
from budwood.models.rope import Rotary, read_rotary
from budwood.tensors import Tensor


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.count("hidden_size"), config.number("norm_eps"), bias=config.flag("norm_bias"))


class _Attention(nn.Module):
    def __init__(self, config: Config, index: int, rotary: Rotary, window: int) -> None:
        super().__init__()
        width, bias = config.count("hidden_size"), config.flag("attention_bias")
        self.index, self.rotary, self.window = index, rotary, window
        self.head_dim = width // config.count("num_attention_heads")
        self.Wqkv = linear(width, 3 * width, bias=bias)
        self.Wo = linear(width, width, bias=bias)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor) -> Tensor:
        q, k, v = ctx.project(x, self.Wqkv)[0].chunk(3, 1)
        q, k = ctx.rotate(q, self.rotary), ctx.rotate(k, self.rotary)
        mixed = ctx.attend_both_ways(q, k, v, self.index, self.head_dim, self.head_dim**-0.5, self.window)
        return ctx.project_onto(residual, mixed, self.Wo)


class _MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner = config.count("hidden_size"), config.count("intermediate_size")
        self.activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
        self.Wi = linear(width, 2 * inner, bias=config.flag("mlp_bias"))
        self.Wo = linear(inner, width, bias=config.flag("mlp_bias"))

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor) -> Tensor:
        hidden = _core.gated(self.activation, *ctx.project(x, self.Wi)[0].chunk(2, 1))
        return ctx.project_onto(residual, hidden, self.Wo)


class _Layer(nn.Module):
    def __init__(self, config: Config, index: int, rotary: Rotary, window: int) -> None:
        super().__init__()
        self.index = index
        self.attn_norm = _norm(config) if index else nn.Identity()  # the embeddings have one
        self.attn = _Attention(config, index, rotary, window)
        self.mlp_norm = _norm(config)
        self.mlp = _MLP(config)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.attn(self.attn_norm(x), ctx, residual=ctx.needed(x, self.index))
        output: Tensor = self.mlp(self.mlp_norm(x), ctx, residual=x)
        return output


class _Embeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tok_embeddings = embedding(config.count("vocab_size"), config.count("hidden_size"))
        self.norm = _norm(config)

    def forward(self, batch: nn.Batch) -> Tensor:
        x: Tensor = self.norm(nn.embed_tokens(self.tok_embeddings, batch))
        return x


class _Body(nn.Module):
    def __init__(self, config: Config, types: list[str]) -> None:
        super().__init__()
        head_dim = config.count("hidden_size") // config.count("num_attention_heads")
        rotaries = {kind: _read_rotary(config, kind, head_dim) for kind in (FULL, SLIDING)}
        windows = {FULL: 0, SLIDING: config.count("local_attention", 128) // 2 + 1}
        self.embeddings = _Embeddings(config)
        self.layers = nn.ModuleList(
            [_Layer(config, index, rotaries[kind], windows[kind]) for index, kind in enumerate(types)]
        )
        self.final_norm = _norm(config)

    def forward(self, ctx: ForwardContext) -> Tensor:
        x: Tensor = self.final_norm(ctx.run(self.layers, self.embeddings(ctx.batch)))
        return x


def _read_rotary(config: Config, kind: str, head_dim: int) -> Rotary:
    theta = config.number("global_rope_theta", 160_000.0)
    if kind == SLIDING and config["local_rope_theta"] is not None:
        theta = config.number("local_rope_theta")
    parameters = {
        "rope_theta": theta,
        **config.section("rope_parameters").section(kind),
        **config.section("rope_scaling"),
    }
    fields = {"rope_parameters": parameters, "max_position_embeddings": config["max_position_embeddings"]}
    return read_rotary(Config(fields, config.source), head_dim)


class ModernBert(PreTrainedModel):
    """ModernBERT, and the embedding models and rerankers that were tuned from it."""

    model_type = "modernbert"
    body_name = "model"
    embedding_path = "model.embeddings.tok_embeddings"
    defaults = Config.defaults(
        hidden_size=768,
        intermediate_size=1152,
        local_rope_theta=10_000.0,
        max_position_embeddings=8192,
        norm_eps=1e-5,
        num_attention_heads=12,
        num_hidden_layers=22,
        vocab_size=50_368,
    )

    def __init__(self, config: Config, folder: Path) -> None:
        width = config.count("hidden_size", most=MAX_WIDTH)
        if width % config.count("num_attention_heads"):
            config.reject("num_attention_heads", f"a divisor of hidden_size ({width})")
        period = config.count("global_attn_every_n_layers", 3)
        types = read_layer_types(config, (FULL, SLIDING), lambda i: SLIDING if i % period else FULL)
        super().__init__(config, folder, len(types), config.count("max_position_embeddings"))
        self.model = _Body(config, types)

    def classifier_head(self, labels: tuple[str, ...]) -> PooledHead:
        """The first token or the mean, through a layer and a norm."""
        config, width = self.config, self.width
        activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
        steps = (
            Dense("head.dense", width, width, config.flag("classifier_bias"), activation),
            Norm("head.norm", width, config.number("norm_eps"), config.flag("norm_bias")),
            Dense("classifier", width, len(labels)),
        )
        modes = config.choice("classifier_pooling", {"cls": ("cls",), "mean": ("mean",)}, "cls")
        return PooledHead(Pooling(modes), steps, labels=labels)
