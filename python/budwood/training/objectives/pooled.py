"""What the objectives on a pooled head share: any body, whole texts, and micro-batches of them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from budwood.chat.loss_masks import Encoding, TokenRow
from budwood.encoding.pipeline import Pipeline, Rows, passes
from budwood.encoding.tokenizing import TextTokenizer
from budwood.lora.adapter import Adapter
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead
from budwood.models.loading.pooled import in_model_paths, load_head, save_pooled
from budwood.models.loading.sentence_files import TextSettings
from budwood.models.loading.weights import WeightFormat
from budwood.models.pooling import TextBatch, TextTokens
from budwood.models.pretrained import load_body, outline_body
from budwood.tensors import Tensor, from_numpy
from budwood.tensors.random import keyed
from budwood.training.data.batching import sequence_id
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.texts import Texts
from budwood.training.objectives.base import DEFAULT_MAX_LENGTH, Objective

# It holds a usual batch of short texts whole: under --full, each further one adds up every gradient again.
MICRO_BATCH_TOKENS = 640


@dataclass(frozen=True)
class TextRow(TokenRow):
    """A text's tokens, all of which bear on the loss."""

    text: TextTokens


class PooledObjective(Objective[Texts]):
    """A subclass chooses the head, and makes a loss of its rows. The config's own dropout is not applied."""

    model: PreTrainedModel  # type: ignore[assignment]
    head: PooledHead
    texts: TextTokenizer

    def configure(self) -> None:
        """Choose the head, and the length of a text."""
        self.share_prefixes = False
        body = self.outline()
        self.head, settings = self.choose_head(body)
        given = self.config.max_length
        self.texts = TextTokenizer(self.tokenizer, settings, body.context_length, given)
        self.texts.max_length = self.max_length = given or min(self.texts.max_length, DEFAULT_MAX_LENGTH)

    @abstractmethod
    def choose_head(self, body: PreTrainedModel) -> tuple[PooledHead, TextSettings]:
        """The head that the model and `start` have for this objective, and how texts are prepared for it."""

    def outline(self) -> PreTrainedModel:
        """The body alone."""
        return outline_body(self.folder)

    def load(self, weights: WeightFormat) -> None:
        """Read the weights. The head's are those of `start`, where it has them."""
        self.model = load_body(self.folder, weights, trainable=self.config.full, compute=self.config.compute)
        self.model.set_head(self.head)
        self.load_head()
        if self.config.full:
            self.model.requires_grad_(True)

    def load_head(self) -> None:
        """Fill the head's placeholders."""
        load_head(self.model, self.start)

    def start_changes(self) -> Adapter | None:
        """Those of the body, since `load` has taken the head's."""
        return self.start and in_model_paths(self.model, self.start)

    def save_model(self, folder: Path) -> None:
        """The body under its head."""
        named = self.tokenizer.templates.named_tokens.get("pad_token")
        save_pooled(self.model, folder, self.tokenizer.token_id(named) if named else None)

    @abstractmethod
    def tokenize(self, example: Texts) -> list[TextTokens]:
        """The sequences of a row."""

    def encode(self, example: Texts) -> Encoding:
        """If a text is blank or has no token, the row is skipped."""
        texts = [] if example.has_blank else self.tokenize(example)
        rows = [TextRow(text.ids, list(range(len(text.ids))), text) for text in texts]
        return Encoding(rows if all(text.ids for text in texts) else [], any(text.cut for text in texts))

    def preview(self, row: EncodedRow[Texts]) -> list[tuple[str, bool]]:
        """Each text on a line, then the label or the score."""
        shown = "\n".join(self.tokenizer.decode(sequence.tokens, False) for sequence in row.sequences)
        target = row.example.label if row.example.score is None else f"{row.example.score:g}"
        return [(shown, True)] if target is None else [(f"{shown}\n", False), (target, True)]

    def micro_batches(self, rows: Mapping[int, EncodedRow[Texts]]) -> Iterator[dict[int, TextTokens]]:
        """The rows' texts in order, by their ids in the step."""
        texts = [
            (sequence_id(number, index), text)
            for number, row in rows.items()
            for index, text in enumerate(texts_of(row))
        ]
        for part in passes([text for _, text in texts], MICRO_BATCH_TOKENS):
            yield dict(texts[part])

    def forward(self, texts: Mapping[int, TextTokens], step: int) -> Tensor:
        """The head's row for each text. A second call in one step drops out the same values."""
        keys = None
        if self.config.dropout:
            keys = from_numpy(
                np.concatenate([np.arange(len(text.ids)) + (id << 32) for id, text in texts.items()])
            )
        with keyed(self.config.seed, step, row_keys=keys):
            return self.model.pooled(TextBatch(list(texts.values()), self.head.pooling, self.adapter))

    def outputs(self, rows: Iterable[EncodedRow[Texts]]) -> Rows:
        """The head's row for each of the rows' texts, without gradients."""
        texts = [text for row in rows for text in texts_of(row)]
        return Pipeline(self.model.eval(), self.texts, self.adapter).run(texts)


def texts_of(row: EncodedRow[Texts]) -> list[TextTokens]:
    """A row's tokenised texts."""
    return [sequence.text for sequence in row.sequences if isinstance(sequence, TextRow)]
