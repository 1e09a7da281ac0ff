"""Running a module that only maps ids to logits under the scheduler."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from budwood.checks import whole_number
from budwood.errors import DTypeError, ShapeError
from budwood.nn import Batch, KVCache
from budwood.tensors import Tensor, cat, from_numpy, tensor


class PlainModel:
    """An `AutoregressiveModel` with no cache: each row of logits is the module's last for the tokens so far.

    The module sees the latest `block_size` of them, and never any padding, so it need not be causal.
    """

    kv_spec = None

    def __init__(self, module: Callable[[Tensor], Any], block_size: int | None) -> None:
        for owner in (module, getattr(module, "config", None)):
            for name in ("block_size", "context_length"):
                block_size = getattr(owner, name, None) if block_size is None else block_size
        self._module = module
        self._block_size = None if block_size is None else whole_number("block_size", block_size, least=1)
        self.vocab_size = self._last_logits(tensor([[0]])).shape[1]

    def forward_step(self, batch: Batch, cache: KVCache | None) -> Tensor:
        """The logits at `batch.logit_rows`. Contexts of one length go through the module together."""
        tokens, positions = batch.tokens.numpy(), batch.positions.numpy()
        rows = batch.logit_rows.numpy()
        by_length: defaultdict[int, list[int]] = defaultdict(list)
        for place, row in enumerate(rows):
            by_length[min(positions[row] + 1, self._block_size or len(tokens))].append(place)
        logits = [
            self._last_logits(from_numpy(tokens[rows[places, None] + np.arange(1 - length, 1)]))
            for length, places in by_length.items()
        ]
        return cat(logits)[np.argsort(np.concatenate(list(by_length.values())))]

    def _last_logits(self, ids: Tensor) -> Tensor:
        output = self._module(ids)
        logits = getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)
        if not isinstance(logits, Tensor):
            raise DTypeError(
                "the model must return logits, a tuple that starts with them or an object with `.logits`, "
                f"not {type(logits).__name__}"
            )
        if logits.ndim not in (2, 3) or len(logits) != len(ids):
            raise ShapeError(
                f"for ids of shape {ids.shape} the model returned shape {logits.shape}, "
                "not [batch, length, vocabulary] or [batch, vocabulary]"
            )
        return logits[:, -1] if logits.ndim == 3 else logits
