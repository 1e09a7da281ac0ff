"""GPT-2: learned positions, layer norms, and one projection for queries, keys and values."""

from pathlib import Path

from budwood import _core, nn
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config
from budwood.models.layers import ACTIVATIONS, MAX_LAYERS, MAX_WIDTH, ForwardContext, embedding, linear, split
from budwood.tensors import Tensor


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.count("n_embd"), config.number("layer_norm_epsilon", 1e-5))


class _Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.count("n_embd")
        self.index, self.width, self.head_dim = index, width, width // config.count("n_head")
        self.scale = self.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            self.scale /= index + 1
        self.c_attn = linear(width, 3 * width, bias=True)
        self.c_proj = linear(width, width, bias=True)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor) -> Tensor:
        q, k, v = split(*ctx.project(x, self.c_attn), widths=[self.width] * 3)
        mixed = ctx.attend(q, k, v, self.index, self.head_dim, self.scale)
        return ctx.project_onto(residual, mixed, self.c_proj)


class _MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.count("n_embd")
        inner = config.count("n_inner", 4 * width)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
        self.c_fc = linear(width, inner, bias=True)
        self.c_proj = linear(inner, width, bias=True)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor) -> Tensor:
        hidden = _core.unary(self.activation, *ctx.project(x, self.c_fc))
        return ctx.project_onto(residual, hidden, self.c_proj)


class _Block(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.index = index
        self.ln_1 = _norm(config)
        self.attn = _Attention(config, index)
        self.ln_2 = _norm(config)
        self.mlp = _MLP(config)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.attn(self.ln_1(x), ctx, residual=ctx.needed(x, self.index))
        output: Tensor = self.mlp(self.ln_2(x), ctx, residual=x)
        return output


class _Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = embedding(config.count("vocab_size"), config.count("n_embd"))
        self.wpe = embedding(config.count("n_positions"), config.count("n_embd"))
        self.h = nn.ModuleList([_Block(config, index) for index in range(config.count("n_layer"))])
        self.ln_f = _norm(config)

    def forward(self, ctx: ForwardContext) -> Tensor:
        tokens, positions = nn.embed_tokens(self.wte, ctx.batch), nn.embed_positions(self.wpe, ctx.batch)
        x: Tensor = self.ln_f(ctx.run(self.h, tokens + positions))
        return x


class GPT2(CausalLM):
    """GPT-2 and DistilGPT-2."""

    model_type = "gpt2"
    body_name = "transformer"
    embedding_path = "transformer.wte"
    defaults = Config.defaults(
        n_embd=768, n_head=12, n_layer=12, n_positions=1024, tie_word_embeddings=True, vocab_size=50_257
    )

    def __init__(self, config: Config, folder: Path) -> None:
        config.refuse("add_cross_attention")
        width, heads = config.count("n_embd", most=MAX_WIDTH), config.count("n_head")
        if width % heads:
            config.reject("n_head", f"a divisor of n_embd ({width})")
        kv_spec = nn.KVSpec(config.count("n_layer", most=MAX_LAYERS), heads, width // heads)
        super().__init__(config, folder, kv_spec, config.count("n_positions"))
        self.transformer = _Transformer(config)
        self._add_head(width)

    def stores_transposed(self, path: str) -> bool:
        """The blocks' linear layers are transformers' `Conv1D`."""
        return path.endswith((".c_attn", ".c_proj", ".c_fc"))
