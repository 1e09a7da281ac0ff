"""A body under a language-model head: a step of generation, the loss, and saving."""

import os
from pathlib import Path

from budwood import _core, nn
from budwood.models.base import PreTrainedModel
from budwood.models.config import Config
from budwood.models.heads import LMHead
from budwood.models.layers import linear
from budwood.models.loading.saving import save_model
from budwood.nn.module import revision
from budwood.tensors import Tensor


class CausalLM(PreTrainedModel):
    """A language model, with the module paths that transformers gives it. Made by `load_model`.

    Attributes:
        vocab_size: The width of the logits.
        kv_spec: The shape of the KV cache that `forward_step` needs.
    """

    lm_head: nn.Linear

    def __init__(self, config: Config, folder: Path, kv_spec: nn.KVSpec, context_length: int) -> None:
        super().__init__(config, folder, kv_spec.layers, context_length)
        self.kv_spec = kv_spec
        self.vocab_size = config.count("vocab_size")
        self._recorded = _RecordedStep()

    def _add_head(self, width: int, softcap: float | None = None) -> None:
        self.lm_head = linear(width, self.vocab_size)
        self.head = LMHead(softcap)

    def logits(self, hidden: Tensor, batch: nn.Batch | None = None) -> Tensor:
        """The logits of any hidden states. Given the batch that they came from, its adapters apply."""
        return self.head.logits(self.lm_head, hidden, batch)

    def forward(self, batch: nn.Batch, cache: nn.KVCache | None = None) -> Tensor:
        """The logits of `batch.logit_rows`, computed call by call."""
        return self.logits(self.hidden(batch, cache), batch)

    def forward_step(self, batch: nn.Batch, cache: nn.KVCache | None) -> Tensor:
        """The same bits as `forward`. With a cache and no gradients, a pass is recorded once and replayed."""
        if cache is None or _core.is_grad_enabled():
            return self.forward(batch, cache)
        return self._recorded.run(self, batch, cache)

    def loss(self, batch: nn.Batch, targets: Tensor) -> Tensor:
        """The summed cross-entropy of one target token for each of `batch.logit_rows`."""
        return self.head.loss(self.lm_head, self.hidden(batch), batch, targets)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that transformers and Budwood can load, with the tokenizer's files."""
        save_model(self, Path(folder))


class _RecordedStep:
    """A model's recorded pass. Threads may race to record it: each gets a right answer, and one stays."""

    def __init__(self) -> None:
        self._current: tuple[int, _core.Recording | None] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the model has other weights, and records anew

    def run(self, model: CausalLM, batch: nn.Batch, cache: nn.KVCache) -> Tensor:
        # A recording holds weights by reference, so it sees a change in place, but not a replacement.
        now, current = revision(), self._current
        if current is not None and current[0] == now:
            return model.forward(batch, cache) if current[1] is None else current[1].replay(batch, cache)
        recording = _core.Recording(lambda: model.forward(batch, cache))
        # A replay would skip hooks.
        usable = recording.complete and not any(module._hooks for module in model.modules())
        self._current = now, recording if usable else None
        return recording.take_result()
