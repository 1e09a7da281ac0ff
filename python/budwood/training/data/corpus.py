"""A source of examples as one model reads it, without the rows that it could learn nothing from."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from budwood.chat.loss_masks import Renderer, TokenRow
from budwood.errors import BudwoodError, FormatError, InvalidArgumentError
from budwood.models.tokenizer import Tokenizer
from budwood.training.config import DataConfig
from budwood.training.data.sources import Source

DEFAULT_MAX_LENGTH = 2048
# Tokenising takes far longer than checking, so of more than this only a sample is counted in advance.
SURVEY_ROWS = 20_000
SURVEY_CHARACTERS = 8 << 20


@dataclass(frozen=True)
class Survey:
    """What tokenising showed of a source's rows. Every count is of the `surveyed` ones."""

    rows: int
    surveyed: int
    cut: int  # kept, but without the end of their last reply
    too_long: int  # skipped: no target lies within the limit
    empty: int  # skipped: they have no target
    tokens: int
    targets: int
    longest: int
    max_length: int

    @property
    def skipped(self) -> int:
        """The rows that carry no loss."""
        return self.too_long + self.empty

    def __str__(self) -> str:
        sample = f"; of a sample of {self.surveyed:,}" if self.surveyed < self.rows else ""
        reasons = [f"{self.too_long:,} with no reply within that limit"] * bool(self.too_long)
        reasons += [f"{self.empty:,} empty"] * bool(self.empty)
        return (
            f"{self.rows:,} row{'s' * (self.rows != 1)}{sample}: "
            f"{self.cut:,} cut to {self.max_length:,} tokens, "
            f"{self.skipped:,} skipped{' (' + ', '.join(reasons) + ')' if reasons else ''}; "
            f"{self.tokens:,} tokens, {self.targets:,} with loss, longest row {self.longest:,}"
        )


class Corpus:
    """Tokenised rows by index. A row that the survey did not reach may still turn out to be empty."""

    def __init__(self, source: Source, renderer: Renderer) -> None:
        self.source = source
        self.renderer = renderer
        for index in source.shapes:
            self._render(index)
        self._kept = np.ones(len(source), bool)
        self.survey = self._survey()
        self._indices = np.flatnonzero(self._kept) if self.survey.skipped else range(len(source))
        if not len(self._indices):
            cure = "raise --max-length" if self.survey.too_long else "check that the right columns are used"
            raise FormatError(f"no row of {source.name} is left to use ({self.survey}); {cure}")

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> TokenRow:
        return self._render(self.source_index(index))

    def source_index(self, index: int) -> int:
        """A row's index in the source, where skipped rows count."""
        return int(self._indices[index])

    def _render(self, index: int) -> TokenRow:
        example = self.source[index]
        try:
            return self.renderer(example)
        except BudwoodError as error:
            raise type(error)(f"{self.source.place(index)}: {error}") from None

    def _survey(self) -> Survey:
        rows = len(self.source)
        stride = min(rows, math.ceil(max(rows / SURVEY_ROWS, self.source.characters / SURVEY_CHARACTERS)))
        counts: Counter[str] = Counter()
        longest = 0
        for first in range(stride):
            for index in range(first, rows, stride):
                row = self._render(index)
                self._kept[index] = bool(row.targets)
                fate = (
                    ("cut" if row.cut else "whole") if row.targets else ("too_long" if row.cut else "empty")
                )
                counts.update(
                    {fate: 1, "surveyed": 1, "tokens": len(row.tokens), "targets": len(row.targets)}
                )
                longest = max(longest, len(row.tokens))
            if counts["targets"]:  # otherwise go on, to be sure that no row is left
                break
        totals = (counts[name] for name in ("surveyed", "cut", "too_long", "empty", "tokens", "targets"))
        surveyed, cut, too_long, empty, tokens, targets = totals
        return Survey(
            rows, surveyed, cut, too_long, empty, tokens, targets, longest, self.renderer.max_length
        )


def make_renderer(tokenizer: Tokenizer, context_length: int, config: DataConfig) -> Renderer:
    """The renderer for a model with that tokenizer and context."""
    if config.max_length is not None and config.max_length > context_length:
        raise InvalidArgumentError(
            f"--max-length is {config.max_length:,}, but the model reads at most {context_length:,} tokens"
        )
    max_length = config.max_length or min(DEFAULT_MAX_LENGTH, context_length)
    return Renderer(tokenizer, max_length, config.chat_template)
