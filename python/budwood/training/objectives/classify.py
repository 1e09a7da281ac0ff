"""Classification: the cross-entropy of a text's label, under the head that transformers gives the model."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from budwood import _core, nn
from budwood.chat.loss_masks import Encoding
from budwood.encoding.pipeline import text_settings
from budwood.errors import FormatError, InvalidArgumentError
from budwood.generation import GenerateConfig
from budwood.io.atomic import write_text
from budwood.io.paths import StrPath
from budwood.io.tables import Split
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead
from budwood.models.loading.pooled import find_head, head_slots, set_values
from budwood.models.loading.sentence_files import TextSettings, copy_text_settings
from budwood.models.pooling import TextTokens
from budwood.mpi import Ranks
from budwood.nn.parameter import dense
from budwood.progress import ProgressDisplay
from budwood.tensors import from_numpy
from budwood.terminal import printable
from budwood.training.config import FinetuneConfig
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.sources import Data, Source
from budwood.training.data.steps import Shard
from budwood.training.data.texts import LabelParser, Texts
from budwood.training.labels import LABELS_FILE
from budwood.training.objectives.base import Loss, Prediction
from budwood.training.objectives.pooled import PooledObjective, texts_of

_Floats = NDArray[np.float64]

_MAX_LABELS = 10_000
_CENTROID_ROWS = 16  # of each label
_DEVIATIONS = 2.0 ** np.arange(-4, 1.5, 0.5)  # that a new head's logits may have; it starts unsure
_UNKNOWN = -100


class Classification(PooledObjective):
    """The loss is the mean over a step's rows.

    A head that already has the data's labels is trained further. A new one passes the pooled vector through
    unchanged, and starts as the nearest-centroid classifier of a few rows, so no step is spent on a random
    head. Beside an adapter, only the head's last layer is trained.
    """

    headline = "accuracy"

    def __init__(self, model: StrPath, config: FinetuneConfig, now: datetime | None = None) -> None:
        super().__init__(model, config, now)
        self.parser = LabelParser(config.columns, self.tokenizer.templates.format)
        self._centroid_rows: dict[str, list[Texts]] = {}  # if the head is new
        self._adopt(self.head)

    def choose_head(self, body: PreTrainedModel) -> tuple[PooledHead, TextSettings]:
        """It has no labels until `prepare`, unless the model or the adapter is a classifier."""
        head = body.classifier_head(find_head(body, self.start).labels)
        return head, text_settings(body, self.start, classifies=True)

    def _adopt(self, head: PooledHead) -> None:
        self.head, self.labels = head, list(head.labels)
        # Data sets often give a label's number in place of its name.
        self._indices = {str(index): index for index in range(len(head.labels))}
        self._indices |= {label: index for index, label in enumerate(head.labels)}

    def prepare(self, train: Source[Texts]) -> None:
        """Find the labels."""
        rows: dict[str, list[Texts]] = {}
        for example in map(train.__getitem__, range(len(train))):
            if len(kept := rows.setdefault(example.label or "", [])) < _CENTROID_ROWS:
                kept.append(example)
            if len(rows) > _MAX_LABELS:
                raise FormatError(f"{train.name} has over {_MAX_LABELS:,} labels; check --label-column")
        if len(self.head.labels) < 2 or not rows.keys() <= set(self.head.labels):
            if len(rows) < 2:
                raise FormatError(
                    f"every row of {train.name} has the label {next(iter(rows))!r}; it takes two"
                )
            labels = sorted(
                rows, key=lambda label: (not label.isdecimal(), label.zfill(20 * label.isdecimal()))
            )
            self._adopt(self.outline().classifier_head(tuple(labels)))
            self._centroid_rows = rows
        self.identity["labels"] = self.labels

    def open(self, data: Data, *splits: Split, max_rows: int | None = None) -> Corpus[Texts]:
        """Rows to measure the model on. One whose label the model lacks counts as a mistake, without loss."""
        if len(self.head.labels) < 2:
            raise InvalidArgumentError(f"{self.name} is no classifier; train one with --objective classify")
        corpus = super().open(data, *splits, max_rows=max_rows)
        found = {corpus.source[index].label or "" for index in range(len(corpus.source))}
        if unknown := sorted(found - self._indices.keys()):
            message = printable(
                f"{corpus.source.name} has {len(unknown):,} labels that the model lacks, such as "
                f"{unknown[0]!r}; the model's begin {', '.join(map(repr, self.head.labels[:4]))}"
            )
            if len(unknown) == len(found):
                raise FormatError(message)
            warnings.warn(message, stacklevel=3)
        return corpus

    def load_head(self) -> None:
        """A new head's layers are the identity, and its last is filled by `before_training`."""
        if not self._centroid_rows:
            super().load_head()
            return
        for name, slot in head_slots(self.model).items():
            shape = slot.stored_shape
            set_values(slot, np.eye(*shape) if len(shape) == 2 else np.full(shape, name.endswith(".weight")))

    def make_trainable(self) -> None:
        """Also the head's last layer."""
        super().make_trainable()
        self._output.requires_grad_(True)

    def before_training(
        self, corpora: Sequence[Corpus[Texts]], ranks: Ranks, progress: ProgressDisplay
    ) -> None:
        """Fit a new head's last layer."""
        if not self._centroid_rows:
            return
        rows = [(self._indices[label], row) for label, some in self._centroid_rows.items() for row in some]
        texts = [(label, text) for label, row in rows if (text := self._tokens(row)).ids]
        self.model.pooled_head = dataclasses.replace(self.head, steps=self.head.steps[:-1])
        features = self.pipeline.run([text for _, text in texts]).astype(np.float64)
        self.model.pooled_head = self.head
        output, labels = self._output, np.array([label for label, _ in texts])
        weight, bias = nearest_centroid(features, labels, len(self.head.labels))
        if output.bias is None:  # every vector lies about as far along the mean as the mean does
            mean = features.mean(0)
            weight += np.outer(bias, mean / max((mean * mean).sum(), 1e-12))
        else:
            output.bias.detach().numpy()[...] = bias
        dense(output.weight).detach().numpy()[...] = weight

    @property
    def _output(self) -> nn.Linear:
        layer = self.model.get_submodule(self.head.steps[-1].path)
        assert isinstance(layer, nn.Linear)
        return layer

    def encode(self, example: Texts) -> Encoding:
        """A text or a pair as one sequence."""
        return self.encoding([self._tokens(example)])

    def _tokens(self, example: Texts) -> TextTokens:
        first, *others = example.texts
        return self.texts([(first, others[0]) if others else first], self.texts.prompt())[0]

    def losses(self, shard: Shard[Texts], step: int) -> Iterator[Loss]:
        """The summed cross-entropy of each micro-batch."""
        for texts in self.micro_batches(shard.rows):  # a row's only text has the row's number
            targets = np.array(
                [self._indices.get(shard.rows[id].example.label or "", _UNKNOWN) for id in texts]
            )
            logits = self.forward(texts, step)
            total = _core.cross_entropy(logits, from_numpy(targets), _UNKNOWN, False).sum()
            right = int((logits.detach().numpy().argmax(1) == targets).sum())
            tokens = sum(len(text.ids) for text in texts.values())
            yield Loss(total, int((targets != _UNKNOWN).sum()), tokens, {"accuracy": (right, len(targets))})

    def predict(self, rows: Sequence[EncodedRow[Texts]], config: GenerateConfig) -> list[Prediction]:
        """The likeliest label of each row."""
        rows, labels = [row for row in rows if row.sequences], self.head.labels
        predictions = []
        for row, best in zip(
            rows, self.pipeline.run([texts_of(row)[0] for row in rows]).argmax(1), strict=True
        ):
            index = self._indices.get(row.example.label or "")
            predictions.append(
                Prediction(row.index, row.example.label if index is None else labels[index], labels[best])
            )
        return predictions

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Also write the labels, in the order of the logits."""
        super().save(folder, facts)
        write_text(folder / LABELS_FILE, "".join(f"{label}\n" for label in self.head.labels))
        if self.config.full and self.texts.settings != TextSettings():
            copy_text_settings(folder, self.folder)


def nearest_centroid(features: _Floats, labels: NDArray[np.int64], count: int) -> tuple[_Floats, _Floats]:
    """The weight and bias of a Gaussian classifier whose classes share one diagonal covariance.

    Its temperature is the best for every other row under the centroids of the rest. Nothing here calls BLAS,
    whose sums depend on its threads.
    """

    def fit(x: _Floats, y: NDArray[np.int64]) -> tuple[_Floats, _Floats]:
        sums, sizes = np.zeros((count, x.shape[1])), np.bincount(y, minlength=count)[:, None]
        np.add.at(sums, y, x - (mean := x.mean(0)))
        centroids, variance = sums / np.maximum(sizes, 1), x.var(0)
        weight = centroids / (variance + np.median(variance) + 1e-12)
        return weight, -(weight * (mean + centroids / 2)).sum(1)

    def loss(logits: _Floats) -> float:
        logits = logits - logits.max(1, keepdims=True)
        return float((np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), labels[1::2]]).sum())

    weight, bias = fit(features[::2], labels[::2])
    held_out = np.einsum("rd,cd->rc", features[1::2], weight) + bias
    scales = _DEVIATIONS / max(held_out.std(1).mean(), 1e-6)
    scale = min(scales, key=lambda scale: loss(held_out * scale))
    weight, bias = fit(features, labels)
    return weight * scale, bias * scale
