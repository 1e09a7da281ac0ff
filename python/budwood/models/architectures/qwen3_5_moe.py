"""Qwen3.5's mixtures of experts."""

from dataclasses import dataclass

from budwood import _core, nn
from budwood.models.architectures.qwen3_5 import Qwen35, Qwen35Layer, Qwen35Spec
from budwood.models.config import Config
from budwood.models.layers import ExpertSpec, ForwardContext, GatedMLP, SparseMLP, linear
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeSpec(Qwen35Spec):
    """`mlp_width` is that of the shared expert."""

    experts: ExpertSpec


class SharedExpertMLP(SparseMLP):
    """Routed experts, and one that every token uses as much as a gate says."""

    def __init__(self, spec: Qwen35MoeSpec) -> None:
        super().__init__(spec, spec.experts)
        self.shared_expert = GatedMLP(spec)
        self.shared_expert_gate = linear(spec.width, 1)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The sum of both, added to `residual`."""
        gate = _core.unary(_core.Unary.sigmoid, *ctx.project(x, self.shared_expert_gate))
        shared: Tensor = self.shared_expert(x, ctx) * gate
        return super().forward(x, ctx, residual) + shared


class Qwen35MoeLayer(Qwen35Layer):
    """Qwen3.5's layer, with experts for its MLP."""

    def make_mlp(self, spec: Qwen35MoeSpec) -> nn.Module:
        """No layer is dense."""
        return SharedExpertMLP(spec)


class Qwen35Moe(Qwen35):
    """Qwen3.5 in which a softmax routes each token to a few small MLPs, beside a shared one."""

    model_type = "qwen3_5_moe_text"
    layer_class = Qwen35MoeLayer
    defaults = Qwen35.defaults | Config.defaults(
        moe_intermediate_size=512, num_experts=256, num_experts_per_tok=8, num_key_value_heads=2
    )

    @staticmethod
    def describe(config: Config) -> Qwen35MoeSpec:
        """The chosen experts' weights always sum to 1."""
        config.require(norm_topk_prob=True, decoder_sparse_step=1)
        config.refuse("mlp_only_layers")
        shared = config.count("shared_expert_intermediate_size", 512)
        spec = Qwen35.describe(config | {"intermediate_size": shared})
        return Qwen35MoeSpec(**vars(spec), experts=ExpertSpec.read(config, normalize=True))
