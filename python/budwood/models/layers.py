"""What every architecture shares: layers that wait for their weights, and the state of one pass."""

from collections.abc import Iterable
from functools import partial

from budwood import _core, nn
from budwood.models.rope import Rotary
from budwood.tensors import Tensor
from budwood.tensors.autograd import checkpoint

# Modules are built before their shapes are checked, and a damaged config must not fill the memory.
MAX_LAYERS = 1024
MAX_WIDTH = 2**16

ACTIVATIONS = {
    "silu": _core.Unary.silu,
    "swish": _core.Unary.silu,
    "relu": _core.Unary.relu,
    "gelu": _core.Unary.gelu,
    "gelu_new": _core.Unary.gelu_tanh,
    "gelu_fast": _core.Unary.gelu_tanh,
    "gelu_pytorch_tanh": _core.Unary.gelu_tanh,
}


def placeholder(*shape: int) -> nn.Parameter:
    """One zero, viewed in a weight's shape. The loader checks the shape and puts the weight in its place."""
    return nn.Parameter(_core.expand(_core.full((), 0.0, _core.DType.float32), shape), requires_grad=False)


def linear(inputs: int, outputs: int, *, bias: bool = False) -> nn.Linear:
    """A linear layer whose weights are still to be loaded."""
    return nn.Linear.from_weight(placeholder(outputs, inputs), placeholder(outputs) if bias else None)


def embedding(rows: int, width: int) -> nn.Embedding:
    """An embedding whose weights are still to be loaded."""
    return nn.Embedding.from_weight(placeholder(rows, width))


class Pass:
    """One forward pass over a batch: all that a layer needs besides its input."""

    def __init__(
        self, batch: _core.Batch, cache: _core.KVCache | None, layers: int, checkpointing: bool
    ) -> None:
        self.batch = batch
        self._cache = cache
        self._last_layer = layers - 1
        self._checkpointing = checkpointing and _core.is_grad_enabled()
        self._tables: dict[Rotary, Tensor] = {}

    def run(self, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
        """Take a row per token through the layers; a row per logit row comes out."""
        for layer in layers:
            forward = partial(layer, state=self)
            x = checkpoint(forward, x) if self._checkpointing else forward(x)
        return x

    def project(self, x: Tensor, *layers: nn.Linear) -> list[Tensor]:
        """Several layers of one input, in one launch."""
        return nn.project(x, layers, self.batch)

    def project_onto(self, residual: Tensor | None, x: Tensor, layer: nn.Linear) -> Tensor:
        """residual + layer(x), in one launch."""
        return nn.project(x, (layer,), self.batch, residual)[0]

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        """Apply RoPE to each head."""
        if rotary not in self._tables:
            self._tables[rotary] = rotary.table(self.batch)
        return _core.rope(x, self._tables[rotary])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, head_dim: int, scale: float, window: int = 0
    ) -> Tensor:
        """Causal attention, through the cache if there is one, for the rows that are still `needed`."""
        mixed = _core.attention(q, k, v, self.batch, self._cache, layer, head_dim, scale, window)
        return self.needed(mixed, layer)

    def needed(self, x: Tensor, layer: int) -> Tensor:
        """The rows that matter after a layer's attention. After the last, only the logit rows do."""
        return _core.select_logit_rows(x, self.batch) if layer == self._last_layer else x
