"""A dry run: what the model would read, shown without loading its weights."""

from dataclasses import dataclass
from typing import Any

from budwood.io.paths import StrPath
from budwood.terminal import printable
from budwood.training.config import FinetuneConfig
from budwood.training.data.corpus import Survey, warn_of
from budwood.training.data.sources import Data
from budwood.training.loop.schedule import planned_steps
from budwood.training.objectives import OBJECTIVES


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
    objective = OBJECTIVES[config.objective](model, config)
    train, validation = objective.open_corpora(data, valid)
    warn_of(train, validation)
    row = next(row for row in map(train.__getitem__, range(len(train))) if row.sequences)
    return DataPreview(
        row.place,
        objective.preview(row),
        train.survey,
        validation.survey if validation else None,
        planned_steps(config, len(train)),
    )
