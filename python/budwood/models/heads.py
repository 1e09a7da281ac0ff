"""Heads, which turn a body's hidden states into a model's outputs."""

from dataclasses import dataclass

from budwood import _core, nn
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
        if projection.lora is None and self.softcap is None and not batch.adapts(projection.site):
            return _core.head_loss(hidden, projection.weight, targets)
        return _core.cross_entropy(self.logits(projection, hidden, batch), targets, -100, False).sum()
