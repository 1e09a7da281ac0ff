"""A source of examples as one model reads it, without the rows that it could learn nothing from."""

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from budwood.chat.loss_masks import Encoding, TokenRow
from budwood.errors import BudwoodError, FormatError
from budwood.terminal import printable
from budwood.training.data.columns import E
from budwood.training.data.sources import Source
from budwood.wording import counted

# Tokenising takes far longer than checking, so of more than this only a sample is counted in advance.
SURVEY_ROWS = 20_000
SURVEY_CHARACTERS = 8 << 20


@dataclass(frozen=True)
class EncodedRow(Generic[E]):
    """A row of a corpus: its example, and the tokens that an objective made of it."""

    source: Source[E]
    index: int  # in the source, where skipped rows count
    example: E
    sequences: Sequence[TokenRow]
    cut: bool
    omitted: frozenset[str]

    @property
    def key(self) -> tuple[str, int]:
        """What tells it from the rows of every source."""
        return self.source.fingerprint, self.index

    @property
    def place(self) -> str:
        """Where it stands, for a message."""
        return self.source.place(self.index)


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
    empty_rows: str = "empty"  # what is said of those

    @property
    def skipped(self) -> int:
        """The rows that carry no loss."""
        return self.too_long + self.empty

    def __str__(self) -> str:
        sample = f"; of a sample of {self.surveyed:,}" if self.surveyed < self.rows else ""
        reasons = [f"{self.too_long:,} with no reply within that limit"] * bool(self.too_long)
        reasons += [f"{self.empty:,} {self.empty_rows}"] * bool(self.empty)
        return (
            f"{counted(self.rows, 'row')}{sample}: "
            f"{self.cut:,} cut to {self.max_length:,} tokens, "
            f"{self.skipped:,} skipped{' (' + ', '.join(reasons) + ')' if reasons else ''}; "
            f"{self.tokens:,} tokens, {self.targets:,} with loss, longest row {self.longest:,}"
        )


class Corpus(Generic[E]):
    """Tokenised rows by index. A row that the survey did not reach may still turn out to be empty.

    Attributes:
        fingerprint: A hash of the surveyed rows' tokens and targets.
    """

    def __init__(
        self, source: Source[E], encode: Callable[[E], Encoding], max_length: int, empty_rows: str = "empty"
    ) -> None:
        self.source = source
        self._encode = encode
        for index in source.shapes:
            self.source_row(index)
        self._omitted = Counter[str]()
        self._digest = hashlib.sha256()
        self._kept = np.ones(len(source), bool)
        self.survey = self._survey(max_length, empty_rows)
        self.fingerprint = self._digest.hexdigest()
        self._indices = np.flatnonzero(self._kept) if self.survey.skipped else range(len(source))
        if not len(self._indices):
            hint = "raise --max-length" if self.survey.too_long else "check that the right columns are used"
            raise FormatError(f"no row of {source.name} is left to use ({self.survey}); {hint}")

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> EncodedRow[E]:
        return self.source_row(int(self._indices[index]))

    def warnings(self) -> list[str]:
        """What the rows hold that does not reach the model."""
        name, found = self.source.name, []
        if unused := self.source.unused:
            found.append(
                f"{name}: not used: column{'s' * (len(unused) > 1)} "
                f"{', '.join(f'{c!r:.40}' for c in unused[:8])}. "
                f"{self.source.unused_hint}"
            )
        for kind, count in sorted(self._omitted.items()):
            found.append(
                f"{name}: the chat template leaves out {kind} in {count:,} of {self.survey.surveyed:,} rows"
            )
        return found

    def source_row(self, index: int) -> EncodedRow[E]:
        """A row by its index in the source, even one that is skipped."""
        example = self.source[index]
        try:
            return EncodedRow(self.source, index, example, *self._encode(example))
        except BudwoodError as error:
            raise type(error)(f"{self.source.place(index)}: {error}") from None

    def _survey(self, max_length: int, empty_rows: str) -> Survey:
        rows = len(self.source)
        stride = min(rows, math.ceil(max(rows / SURVEY_ROWS, self.source.characters / SURVEY_CHARACTERS)))
        counts = Counter(dict.fromkeys(("surveyed", "cut", "too_long", "empty", "tokens", "targets"), 0))
        longest = 0
        for first in range(stride):
            for index in range(first, rows, stride):
                row = self.source_row(index)
                self._kept[index] = bool(row.sequences)
                counts["surveyed"] += 1
                self._omitted.update(row.omitted)
                if row.sequences:
                    counts["cut"] += row.cut
                else:
                    counts["too_long" if row.cut else "empty"] += 1
                for sequence in row.sequences:
                    counts.update(tokens=len(sequence.tokens), targets=len(sequence.targets))
                    self._digest.update(np.array([*sequence.tokens, -1, *sequence.targets, -1], "<i4").data)
                    longest = max(longest, len(sequence.tokens))
            if counts["tokens"]:  # otherwise go on, to be sure that no row is left
                break
        return Survey(rows=rows, longest=longest, max_length=max_length, empty_rows=empty_rows, **counts)


def warn_of(*corpora: Corpus[E] | None) -> None:
    """Report what the rows hold that does not reach the model."""
    for message in dict.fromkeys(message for corpus in corpora if corpus for message in corpus.warnings()):
        warnings.warn(printable(message), stacklevel=3)
