"""Rows for the objectives that read whole texts: labelled ones, and texts that belong together."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from budwood.errors import FormatError
from budwood.io.tables import find_column
from budwood.training.data.columns import Cells, Layout, RowParser

_MAX_LABEL_CHARACTERS = 200
_FLOAT = re.compile(r"-?\d{1,15}\.0|-?\d(\.\d+)?[eE]\+0\d")
# With three digits, it might part thousands.
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*")
_OTHER_NAMES = {
    "text": ("sentence", "input", "content"),
    "label": ("labels", "category", "class", "intent", "target", "completion"),
}


class Texts(NamedTuple):
    """Texts with their label or score. With neither, they are an anchor, its match and any negatives."""

    texts: tuple[str, ...]
    label: str | None = None
    score: float | None = None

    @property
    def has_blank(self) -> bool:
        """Whether one of its texts says nothing, as in a spreadsheet's row of totals."""
        return not all(text.strip() for text in self.texts)


def plain_label(label: str) -> str:
    """A label without what tools add to it: outer spaces, decomposed accents, a whole number's fraction."""
    label = unicodedata.normalize("NFC", label).strip()
    if _FLOAT.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return label


class _TextsParser(RowParser[Texts]):
    unused_hint = "Choose other columns with --text-column and --label-column"

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """Where no layout fits, the usual other names of a text and a label are tried."""
        names = list(names)
        try:
            return super().match(names)
        except FormatError:
            found = {}
            for part, others in _OTHER_NAMES.items():
                wanted = (self.named[part],) if part in self.named else (part, *others)
                found[part] = next(filter(None, (find_column(names, name) for name in wanted)), "")
            if not all(found.values()) or self.named.keys() - found.keys():
                raise
            return found

    @staticmethod
    def label(cells: Cells) -> str:
        """The label as text, in which 1, 1.0 and "1" are the same."""
        label = plain_label(cells.text("label"))
        if len(label.splitlines()) != 1 or len(label) > _MAX_LABEL_CHARACTERS:
            problem = f"longer than one line of {_MAX_LABEL_CHARACTERS} characters" if label else "empty"
            raise FormatError(f"the label in {cells.columns['label']!r} is {problem}; check --label-column")
        return label


class LabelParser(_TextsParser):
    """A text, or a pair of texts, and its label."""

    layouts = (
        Layout(("text", "label"), ("text_pair",)),
        Layout(("sentence1", "sentence2", "label")),
        Layout(("premise", "hypothesis", "label")),
    )

    def build(self, cells: Cells) -> Texts:
        """The example in a row."""
        parts = [part for part in cells.columns if part not in ("label", "text_pair")]
        pair = filter(str.strip, [cells.text("text_pair", optional=True)])
        return Texts((*map(cells.text, parts), *pair), self.label(cells))


class MatchParser(_TextsParser):
    """Pairs, with negatives or a score, or labelled texts. A pair's `label` is its score."""

    layouts = (
        *(
            Layout(pair, ("negative", "negatives", "score", "label"))
            for pair in (
                ("anchor", "positive"),
                ("query", "positive"),
                ("query", "document"),
                ("query", "answer"),
                ("question", "answer"),
                ("sentence1", "sentence2"),
                ("text1", "text2"),
                ("prompt", "completion"),
            )
        ),
        Layout(("text", "label")),
    )

    def build(self, cells: Cells) -> Texts:
        """The example in a row."""
        if "text" in cells.columns:
            return Texts((cells.text("text"),), self.label(cells))
        pair = tuple(map(cells.text, list(cells.columns)[:2]))
        scored = [part for part in ("score", "label") if part in cells.columns]
        if scored:
            part = "label" if "label" in self.named else scored[0]
            if (score := _number(value := cells.get(part))) is None:
                raise FormatError(
                    f"a pair's {cells.columns[part]!r} must be a number such as 4.2, not {value!r:.40}"
                )
            return Texts(pair, score=score)
        negatives = [*cells.items("negatives")] if cells.get("negatives") else []
        negatives += [cells.text("negative", optional=True)]
        if not all(isinstance(text, str) for text in negatives):
            raise FormatError(f"{cells.columns['negatives']!r} must be a list of texts")
        return Texts((*pair, *filter(str.strip, negatives)))

    def unnamed_columns(self, cells: list[str]) -> list[str] | None:
        """Two texts and a score, as the STS Benchmark is passed around."""
        if self.named or len(cells) < 3 or any(cells[3:]) or _number(cells[2]) is None:
            return None
        # Split at its commas, `a;b, c;4,2` has three cells too.
        return None if re.search(r"[;\t|]-?\d+$", cells[1]) else ["sentence1", "sentence2", "score"]


def _number(value: object) -> float | None:
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    with suppress(ValueError, OverflowError):
        if isinstance(value, str | int | float) and math.isfinite(number := float(value)):
            return number
    return None
