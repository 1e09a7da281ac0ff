"""What the objectives on a pooled head share: any body, whole texts, and micro-batches of them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from budwood.chat.loss_masks import Encoding, TokenRow
from budwood.encoding.pipeline import Pipeline, passes
from budwood.encoding.tokenizing import TextTokenizer
from budwood.errors import InvalidArgumentError
from budwood.io.companions import copy_companions
from budwood.io.paths import StrPath
from budwood.models.adapters import bind_adapter
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead
from budwood.models.loading.pooled import in_model_paths, load_head, save_pooled
from budwood.models.loading.sentence_files import TextSettings
from budwood.models.loading.weights import WeightFormat
from budwood.models.pooling import TextBatch, TextTokens
from budwood.models.pretrained import load_body, outline_body
from budwood.tensors import Tensor, from_numpy
from budwood.tensors.random import keyed
from budwood.training.adapters import add_adapter, continue_adapter, save_adapter
from budwood.training.config import FinetuneConfig, flag
from budwood.training.data.batching import sequence_id
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.texts import Texts
from budwood.training.labels import LABELS_FILE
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

    def __init__(self, model: StrPath, config: FinetuneConfig, now: datetime | None = None) -> None:
        for name in ("system", "prompt_template", "chat_template_kwargs", "messages_column", "system_column"):
            if getattr(config, name):
                raise InvalidArgumentError(
                    f"{config.objective} reads texts as they are; leave out {flag(name)}"
                )
        super().__init__(model, config, now)
        self.share_prefixes = False
        body = self.outline()
        self.head, settings = self.choose_head(body)
        self.texts = TextTokenizer(self.tokenizer, settings, body.context_length, config.max_length)
        self.texts.max_length = self.max_length = config.max_length or min(
            self.texts.max_length, DEFAULT_MAX_LENGTH
        )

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

    def load_head(self) -> None:
        """Fill the head's placeholders."""
        load_head(self.model, self.start)

    def apply_start(self) -> None:
        """Have the loaded model run with `start`, frozen."""
        if self.start and (changes := in_model_paths(self.model, self.start)).modules:
            self.model, self.adapter = bind_adapter(self.model, changes)

    def make_trainable(self) -> None:
        """Every weight, or an adapter on the body."""
        self.model.checkpointing = self.config.checkpointing
        if self.start:
            self.identity |= continue_adapter(self.model, self.config, in_model_paths(self.model, self.start))
        elif not self.config.full:
            self.identity |= add_adapter(self.model, self.config)
        else:
            self.model.requires_grad_(True)

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Write the adapter or the model into an empty folder."""
        if self.config.full:
            named = self.tokenizer.templates.named_tokens.get("pad_token")
            save_pooled(self.model, folder, self.tokenizer.token_id(named) if named else None)
        else:
            save_adapter(self.model, folder, self.name, self.config.dropout, facts)
            copy_companions(self.folder, folder)
            copy_companions(self.tokenizer.folder, folder)
        (folder / LABELS_FILE).unlink(missing_ok=True)  # an earlier run's
        self.tokenizer.templates.format.save(folder)

    @staticmethod
    def encoding(texts: Sequence[TextTokens]) -> Encoding:
        """A row's texts as its sequences. If one has no token, the row is skipped."""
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

    @property
    def pipeline(self) -> Pipeline:
        """The model as it is now, without gradients."""
        return Pipeline(self.model.eval(), self.texts, self.adapter)


def texts_of(row: EncodedRow[Texts]) -> list[TextTokens]:
    """A row's tokenised texts."""
    return [sequence.text for sequence in row.sequences if isinstance(sequence, TextRow)]
