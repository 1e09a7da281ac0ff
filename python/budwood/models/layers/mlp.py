"""The gated feed-forward block."""

from collections.abc import Mapping

from budwood import _core
from budwood.models.layers.context import ForwardContext
from budwood.models.layers.placeholders import Renamable, linear
from budwood.models.layers.spec import DecoderSpec
from budwood.tensors import Tensor


class GatedMLP(Renamable):
    """down(activation(gate(x)) * up(x)). Its hidden `width` is the spec's `mlp_width` unless given."""

    def __init__(
        self, spec: DecoderSpec, width: int | None = None, names: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(names)
        width = width or spec.mlp_width
        self.activation = spec.activation
        self.gate_proj = linear(spec.width, width, bias=spec.mlp_bias)
        self.up_proj = linear(spec.width, width, bias=spec.mlp_bias)
        self.down_proj = linear(width, spec.width, bias=spec.mlp_bias)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The MLP of x, added to `residual`."""
        hidden = _core.gated(self.activation, *ctx.project(x, self.gate_proj, self.up_proj))
        return ctx.project_onto(residual, hidden, self.down_proj)
