"""A body under a language-model head: a step of generation, the loss, and saving."""

import os
from pathlib import Path

from budwood import _core, nn
from budwood.models.base import PreTrainedModel
from budwood.models.config import Config
from budwood.models.heads import LMHead
from budwood.models.layers import linear
from budwood.models.loading.saving import save_model
from budwood.models.replay import RecordedStep
from budwood.tensors import Tensor


class CausalLM(PreTrainedModel):
    """A language model, with the module paths that transformers gives it. Made by `load_model`.

    Attributes:
        vocab_size: The width of the logits.
        kv_spec: The shape of the KV cache that `forward_step` needs.
        long_rope_from: With LongRoPE, the length from which all of a sequence's tokens turn another way.
    """

    is_decoder = True
    lm_head: nn.Linear
    long_rope_from: int | None = None

    def __init__(self, config: Config, folder: Path, kv_spec: nn.KVSpec, context_length: int) -> None:
        super().__init__(config, folder, kv_spec.layers, context_length)
        self.kv_spec = kv_spec
        self.vocab_size = config.count("vocab_size")
        self._recorded = RecordedStep()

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

    @property
    def replay_obstacle(self) -> str | None:
        """What made the latest `forward_step` run call by call, or None if nothing did."""
        return self._recorded.obstacle

    def loss(self, batch: nn.Batch, targets: Tensor) -> Tensor:
        """The summed cross-entropy of one target token for each of `batch.logit_rows`."""
        return self.head.loss(self.lm_head, self.hidden(batch), batch, targets)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that transformers and Budwood can load, with the tokenizer's files."""
        save_model(self, Path(folder))
