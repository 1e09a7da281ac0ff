"""Whole texts as a batch, and one vector for each of them from the body's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from budwood import _core, nn
from budwood.tensors import Tensor, cat, from_numpy, stack, zeros

# sentence-transformers' names, in the order in which it joins several.
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class TextTokens(NamedTuple):
    """A text, or a pair of texts, as one sequence."""

    ids: list[int]
    types: list[int] | None = None  # which text of a pair each token belongs to
    cut: bool = False  # the length limit took some of it
    unpooled: int = 0  # leading tokens, of a prompt, that pooling leaves out


@dataclass(frozen=True)
class Pooling:
    """How a text's hidden states become one vector. The results of several modes are joined."""

    modes: tuple[PoolingMode, ...]
    padding_token: int | None = None  # at the end of a text, it does not count as the last token

    def span(self, text: TextTokens) -> range:
        """The positions whose hidden states are needed."""
        end = len(text.ids)
        while end > 1 and text.ids[end - 1] == self.padding_token:
            end -= 1
        start = min(text.unpooled, end - 1)
        if self.modes == ("cls",):
            return range(start, start + 1)
        return range(end - 1 if self.modes == ("lasttoken",) else start, end)

    def __call__(self, hidden: Tensor, batch: "TextBatch") -> Tensor:
        """[texts, width * modes], from a row for each position of each text's span."""
        if self.modes in (("cls",), ("lasttoken",)):
            return hidden
        pooled = [_pool(mode, hidden, batch) for mode in self.modes]
        return pooled[0] if len(pooled) == 1 else cat(pooled, 1)


class TextBatch(nn.Batch):
    """Texts end to end, under one adapter. Its logit rows are those that the pooling reads.

    Attributes:
        counts: How many logit rows each text has.
    """

    def __init__(
        self, texts: Sequence[TextTokens], pooling: Pooling, adapter: _core.Adapter | None = None
    ) -> None:
        spans = [pooling.span(text) for text in texts]
        rows: list[int] = []
        offset = 0
        for text, span in zip(texts, spans, strict=True):
            rows += range(offset + span.start, offset + span.stop)
            offset += len(text.ids)
        adapters = None if adapter is None else [adapter] * len(texts)
        super().__init__([text.ids for text in texts], logit_rows=rows, adapters=adapters)
        self.texts = texts
        self.counts = np.array([len(span) for span in spans], np.int64)
        self._adapter = adapter

    def of(self, ids: list[int]) -> nn.Batch:
        """Other ids under the same adapter, for a layer whose rows are not these tokens."""
        return nn.Batch([ids], adapters=None if self._adapter is None else [self._adapter])

    def token_types(self) -> list[int]:
        """For each token, 0, or 1 in the second text of a pair."""
        types: list[int] = []
        for text in self.texts:
            types += text.types or [0] * len(text.ids)
        return types


def _pool(mode: PoolingMode, hidden: Tensor, batch: TextBatch) -> Tensor:
    counts = batch.counts
    ends = np.cumsum(counts)
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, from_numpy(ends - counts if mode == "cls" else ends - 1))
    if mode == "max":
        return stack([rows.amax(0) for rows in hidden.split(counts.tolist())])
    totals = np.sqrt(counts) if mode == "mean_sqrt_len_tokens" else counts
    if mode == "weightedmean":
        weights = batch.positions.numpy()[batch.logit_rows.numpy()] + 1
        totals = np.add.reduceat(weights, ends - counts)
        hidden = hidden * from_numpy(weights.astype(np.float32)[:, None])
    # Each text's rows are added in order, so its sum does not depend on its neighbours.
    owners = from_numpy(np.repeat(np.arange(len(counts)), counts))
    sums = zeros(len(counts), hidden.shape[1]).index_add(0, owners, hidden)
    return sums / from_numpy(totals.astype(np.float32)[:, None])
