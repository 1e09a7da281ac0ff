"""What a layer needs of the pass that it runs in, besides its input."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from budwood import _core, nn
from budwood.models.rope import Rotary
from budwood.tensors import Tensor
from budwood.tensors.autograd import checkpoint


class ForwardContext:
    """One forward pass over a batch.

    Layers take a row for each token. After the last layer has mixed the tokens, only the logit rows go on.

    Attributes:
        rows: Which of the two are in play now. The batch maps either to their sequences.
        last_mixer: The layer in which they change.
    """

    def __init__(self, batch: nn.Batch, cache: nn.KVCache | None, layers: int, checkpointing: bool) -> None:
        self.batch = batch
        self.cache = cache
        self.rows = _core.Rows.tokens
        self.last_mixer = layers - 1
        self._checkpointing = checkpointing and _core.is_grad_enabled()
        self._tables: dict[tuple[Rotary, _core.Rows], Tensor] = {}

    def run(self, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
        """Take a row per token through the layers; a row per logit row comes out."""
        for layer in layers:
            x = self.call(layer, x)
        return x

    def call(self, layer: nn.Module, x: Tensor, *inputs: Any) -> Any:
        """layer(x, self, *inputs), as one checkpoint if the model asks for those."""
        if not self._checkpointing:
            return layer(x, self, *inputs)
        rows = self.rows

        def run(x: Tensor, *inputs: Any) -> Any:
            self.rows = rows  # backward runs the layer again, after the later ones
            return layer(x, self, *inputs)

        return checkpoint(run, x, *inputs)

    def project(self, x: Tensor, *layers: nn.Linear) -> list[Tensor]:
        """Several layers of one input, in one launch."""
        return nn.project(x, layers, self.batch, None, self.rows)

    def project_onto(self, residual: Tensor | None, x: Tensor, layer: nn.Linear) -> Tensor:
        """residual + layer(x), in one launch."""
        return nn.project(x, (layer,), self.batch, residual, self.rows)[0]

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        """Apply RoPE to each head."""
        key = rotary, self.rows
        if key not in self._tables:
            self._tables[key] = self.in_play(rotary.table(self.batch))
        return _core.rope(x, self._tables[key], rotary.head_dim)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, head_dim: int, scale: float, window: int = 0
    ) -> Tensor:
        """Causal attention, through the cache if there is one, for the rows that are still `needed`."""
        mixed = _core.attention(q, k, v, self.batch, self.cache, layer, head_dim, scale, window)
        return self.after_mixer(mixed, layer)

    def attend_both_ways(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int,
        head_dim: int,
        scale: float,
        window: int = 0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """An encoder's attention, over whole sequences or to the tokens less than `window` away."""
        mixed = _core.bidirectional_attention(q, k, v, self.batch, head_dim, scale, window, bias)
        return self.after_mixer(mixed, layer)

    def after_mixer(self, mixed: Tensor, layer: int) -> Tensor:
        """The `needed` rows of a layer's attention or recurrence. The rest of the layer sees only those."""
        if layer == self.last_mixer:
            self.rows = _core.Rows.logits
        return self.needed(mixed, layer)

    def needed(self, x: Tensor, layer: int) -> Tensor:
        """The rows that matter once a layer has mixed the tokens. In the last, only the logit rows do."""
        return _core.select_logit_rows(x, self.batch) if layer == self.last_mixer else x

    def in_play(self, x: Tensor) -> Tensor:
        """The rows in play now, of a tensor that has one for each token."""
        return x if self.rows is _core.Rows.tokens else _core.select_logit_rows(x, self.batch)


def split(x: Tensor, *, widths: Sequence[int]) -> list[Tensor]:
    """The parts of a fused projection's output."""
    return [_core.slice(x, 1, start, end, 1) for start, end in pairwise(accumulate(widths, initial=0))]
