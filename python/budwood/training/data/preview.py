"""A dry run: what the model would read, shown without loading its weights."""

import itertools
from dataclasses import dataclass
from typing import Any

from budwood.io.hub import find_model
from budwood.io.paths import StrPath
from budwood.terminal import printable
from budwood.training.config import FinetuneConfig
from budwood.training.data.corpus import Corpus, Survey
from budwood.training.data.inputs import open_corpora
from budwood.training.data.sources import Data
from budwood.training.loop.schedule import planned_steps


@dataclass(frozen=True)
class DataPreview:
    """How a run would see its data. `str` gives the text of `budwood finetune --dry-run`.

    Attributes:
        place: The file and line of the row that is shown.
        pieces: That row as the model reads it: runs of text, each with whether it carries loss.
        train: The counts of the training rows. `valid` has the validation rows', if there are any.
        steps: The length of the run.
    """

    place: str
    pieces: list[tuple[str, bool]]
    train: Survey
    valid: Survey | None
    steps: int

    def __str__(self) -> str:
        row = "".join(f"⟦{text}⟧" if has_loss else text for text, has_loss in self.pieces)
        lines = [f"{printable(self.place)}, as the model reads it; the tokens in ⟦ ⟧ carry loss:", ""]
        lines += [printable(row, multiline=True), "", f"train: {self.train}"]
        if self.valid:
            lines.append(f"valid: {self.valid}")
        return "\n".join([*lines, f"steps: {self.steps:,}"])


def preview_data(
    model: StrPath,
    data: Data,
    *,
    valid: Data | None = None,
    config: FinetuneConfig | None = None,
    **settings: Any,
) -> DataPreview:
    """Check data as `finetune` would with the same arguments, and show the first row. Nothing is written."""
    config = FinetuneConfig.from_keywords(config, settings)
    train, validation = open_corpora(find_model(model), data, valid, config)
    index = next(index for index in range(len(train)) if train[index].targets)
    return DataPreview(
        train.source.place(train.source_index(index)),
        _pieces(train, index),
        train.survey,
        validation.survey if validation else None,
        planned_steps(config, -(-len(train) // config.rows_per_step)),
    )


def _pieces(corpus: Corpus, index: int) -> list[tuple[str, bool]]:
    row, tokenizer = corpus[index], corpus.renderer.tokenizer
    targets = set(row.targets)
    runs = itertools.groupby(enumerate(row.tokens), key=lambda item: item[0] in targets)
    return [
        (b"".join(tokenizer.token_bytes(token) for _, token in run).decode(errors="replace"), has_loss)
        for has_loss, run in runs
    ]
