"""The short convolution of hybrid models."""

from budwood import _core, nn
from budwood.models.layers.context import ForwardContext
from budwood.models.layers.placeholders import placeholder
from budwood.tensors import Tensor


class ShortConv(nn.Module):
    """A causal convolution of each channel. Its layer's `RecurrentState` keeps the latest taps - 1 inputs."""

    def __init__(
        self, channels: int, taps: int, layer: int, *, bias: bool = False, silu: bool = False
    ) -> None:
        super().__init__()
        self.layer, self.silu = layer, silu
        self.weight = placeholder(channels, 1, taps)
        self.bias = placeholder(channels) if bias else None

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """[tokens, channels] in and out."""
        return _core.short_conv(x, self.weight, self.bias, self.silu, ctx.batch, ctx.cache, self.layer)
