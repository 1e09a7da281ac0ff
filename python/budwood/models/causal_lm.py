"""The base of every architecture: a step of generation, the loss, and saving."""

import os
from pathlib import Path
from typing import ClassVar

from budwood import _core, nn
from budwood.models.config import Config
from budwood.models.layers import Pass, linear
from budwood.nn.module import revision
from budwood.tensors import Tensor


class CausalLM(nn.Module):
    """A language model, with the module paths that transformers gives it. Made by `load_model`.

    Attributes:
        config: config.json, over the architecture's defaults.
        folder: Where the model was loaded from.
        vocab_size: The width of the logits.
        context_length: The most tokens that a sequence may have.
        kv_spec: The shape of the KV cache that `forward_step` needs.
        checkpointing: Keep only each layer's input for the backward pass, and compute the rest again.
    """

    model_type: ClassVar[str]
    defaults: ClassVar[Config]
    # The attribute that holds everything but the head, and the path of its token embedding.
    body_name: ClassVar[str]
    embedding_path: ClassVar[str]

    lm_head: nn.Linear

    def __init__(self, config: Config, folder: Path, kv_spec: nn.KVSpec, context_length: int) -> None:
        super().__init__()
        self.config = config
        self.folder = folder
        self.kv_spec = kv_spec
        self.context_length = context_length
        self.vocab_size = config.count("vocab_size")
        self.checkpointing = False
        self._recorded = _RecordedStep()

    def _add_head(self, width: int, softcap: float | None = None) -> None:
        self.lm_head = linear(width, self.vocab_size)
        self._softcap = softcap

    def _hidden(self, batch: nn.Batch, cache: nn.KVCache | None) -> Tensor:
        state = Pass(batch, cache, self.kv_spec.layers, self.checkpointing)
        hidden: Tensor = getattr(self, self.body_name)(state)
        return hidden

    def forward(self, batch: nn.Batch, cache: nn.KVCache | None = None) -> Tensor:
        """The logits of `batch.logit_rows`, computed call by call."""
        logits = nn.project(self._hidden(batch, cache), (self.lm_head,), batch)[0]
        if self._softcap is None:
            return logits
        bounded = _core.unary(_core.Unary.tanh, _core.binary(_core.Binary.div, logits, self._softcap))
        return _core.binary(_core.Binary.mul, bounded, self._softcap)

    def forward_step(self, batch: nn.Batch, cache: nn.KVCache | None) -> Tensor:
        """The same bits as `forward`. With a cache and no gradients, a pass is recorded once and replayed."""
        if cache is None or _core.is_grad_enabled():
            return self.forward(batch, cache)
        return self._recorded.run(self, batch, cache)

    def loss(self, batch: nn.Batch, targets: Tensor) -> Tensor:
        """The summed cross-entropy of one target token for each of `batch.logit_rows`."""
        head = self.lm_head
        if head.lora is None and self._softcap is None and not batch.adapts(head.site):
            return _core.head_loss(self._hidden(batch, None), head.weight, targets)
        return _core.cross_entropy(self.forward(batch), targets, -100, False).sum()

    def adaptable(self) -> dict[str, nn.Linear | nn.Embedding]:
        """Every layer that an adapter can change, by path, in the order of the forward pass."""
        return {path: m for path, m in self.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}

    def stores_transposed(self, path: str) -> bool:
        """Whether checkpoints hold this layer's weight as [in, out]. In memory it is always [out, in]."""
        return False

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that transformers and Budwood can load, with the tokenizer's files."""
        from budwood.models.loading.saving import save_model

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
        # A trainable LoRA cannot be replayed, and a replay would skip hooks.
        usable = recording.complete and not any(module._hooks for module in model.modules())
        self._current = now, recording if usable else None
        return recording.take_result()
