"""LFM2's mixtures of experts."""

from dataclasses import dataclass

from budwood import _core, nn
from budwood.models.architectures.lfm2 import CONV, MLP_NAMES, Lfm2, Lfm2Layer, LfmSpec, read_lfm
from budwood.models.config import Config
from budwood.models.layers import FULL, ExpertSpec, SparseMLP, placeholder, read_layer_types
from budwood.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Lfm2MoeSpec(LfmSpec):
    """With the experts of all but the first `dense_layers`."""

    experts: ExpertSpec
    dense_layers: int
    expert_bias: bool
    routed_scale: float


class BalancedMLP(SparseMLP):
    """Each expert has a sigmoid's score. A bias that evens their load sways only the choice."""

    fixed_weights = ("expert_bias",)

    def __init__(self, spec: Lfm2MoeSpec) -> None:
        super().__init__(spec, spec.experts, MLP_NAMES)
        self.scale = spec.routed_scale
        self.expert_bias = placeholder(spec.experts.count) if spec.expert_bias else None

    def route(self, logits: Tensor) -> Tensor:
        """Each row's weight for each expert."""
        scores = _core.unary(_core.Unary.sigmoid, logits)
        gates = _core.top_k_gates(scores, self.expert_bias, self.spec.active, self.spec.normalize, 1e-6)
        return gates * self.scale


class Lfm2MoeLayer(Lfm2Layer):
    """LFM2's layer, with experts for its MLP."""

    def make_mlp(self, spec: Lfm2MoeSpec) -> nn.Module:
        """The first layers stay dense."""
        return super().make_mlp(spec) if self.index < spec.dense_layers else BalancedMLP(spec)


class Lfm2Moe(Lfm2):
    """LFM2 in which each token goes to a few small MLPs."""

    model_type = "lfm2_moe"
    layer_class = Lfm2MoeLayer
    defaults = Lfm2.defaults | Config.defaults(
        intermediate_size=7168, moe_intermediate_size=1792, num_experts=32, num_experts_per_tok=4
    )

    @staticmethod
    def describe(config: Config) -> Lfm2MoeSpec:
        """Its widths are given as they are."""
        return Lfm2MoeSpec(
            **vars(read_lfm(config, read_layer_types(config, (CONV, FULL), lambda layer: FULL))),
            experts=ExpertSpec.read(config, normalize=config.flag("norm_topk_prob", True)),
            dense_layers=config.count("num_dense_layers", 2, least=0),
            expert_bias=config.flag("use_expert_bias", True),
            routed_scale=config.number("routed_scaling_factor", 1),
        )
