"""Heads, which turn a body's hidden states into a model's outputs."""

from dataclasses import dataclass

from budwood import _core, nn
from budwood.models.layers.placeholders import linear, place
from budwood.models.pooling import Pooling, TextBatch
from budwood.tensors import Tensor


@dataclass(frozen=True)
class LMHead:
    """Logits over the vocabulary. The model holds the projection, under the path in checkpoints."""

    softcap: float | None = None  # logits become softcap * tanh(logits / softcap)

    def logits(self, projection: nn.Linear, hidden: Tensor, batch: nn.Batch | None) -> Tensor:
        """[rows, vocabulary]. With a batch, the rows are its logit rows, and its adapters apply."""
        logits: Tensor = projection(hidden) if batch is None else nn.project(hidden, (projection,), batch)[0]
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def loss(self, projection: nn.Linear, hidden: Tensor, batch: nn.Batch, targets: Tensor) -> Tensor:
        """The summed cross-entropy."""
        if projection.lora is None and not batch.adapts(projection.site):
            return _core.head_loss(hidden, projection.weight, targets, self.softcap or 0.0)
        return _core.cross_entropy(self.logits(projection, hidden, batch), targets, -100, False).sum()


@dataclass(frozen=True)
class Dense:
    """A linear layer of a pooled head, under its path in checkpoints, and the activation after it."""

    path: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: _core.Unary | None = None

    def layer(self) -> nn.Module:
        """The layer, with its weights still to be loaded."""
        return linear(self.inputs, self.outputs, bias=self.bias)

    def __call__(self, model: nn.Module, x: Tensor, batch: nn.Batch) -> Tensor:
        """Apply the model's layer."""
        layer = model.get_submodule(self.path)
        assert isinstance(layer, nn.Linear)
        (y,) = nn.project(x, (layer,), batch)
        return y if self.activation is None else _core.unary(self.activation, y)


@dataclass(frozen=True)
class Norm:
    """A layer norm of a pooled head."""

    path: str
    outputs: int
    eps: float
    bias: bool = True

    def layer(self) -> nn.Module:
        """The layer, with its weights still to be loaded."""
        return nn.LayerNorm(self.outputs, self.eps, bias=self.bias)

    def __call__(self, model: nn.Module, x: Tensor, batch: nn.Batch) -> Tensor:
        """Apply the model's layer."""
        y: Tensor = model.get_submodule(self.path)(x)
        return y


@dataclass(frozen=True)
class PooledHead:
    """One row for each text: a vector, or with `labels` their logits. The model holds the layers."""

    pooling: Pooling
    steps: tuple[Dense | Norm, ...] = ()
    normalize: bool = False
    labels: tuple[str, ...] = ()

    def add_layers(self, model: nn.Module) -> None:
        """Give a body this head's layers."""
        for step in self.steps:
            place(model, step.path, step.layer())

    def __call__(self, model: nn.Module, hidden: Tensor, batch: TextBatch) -> Tensor:
        """[texts, outputs], from the batch's logit rows."""
        x = self.pooling(hidden, batch)
        for step in self.steps:
            x = step(model, x, batch.of([0] * len(x)))
        return unit_vectors(x) if self.normalize else x


def unit_vectors(x: Tensor) -> Tensor:
    """Each row over its length. Zeros stay zeros."""
    return x / x.square().sum(1, keepdim=True).clamp(min=1e-24).sqrt()
