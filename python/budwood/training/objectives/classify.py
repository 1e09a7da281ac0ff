"""Classification: the cross-entropy of a text's label, under the head that transformers gives the model."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from budwood import _core, nn
from budwood.encoding.pipeline import text_settings
from budwood.errors import FormatError, InvalidArgumentError
from budwood.generation import GenerateConfig
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead
from budwood.models.loading.pooled import find_head, head_slots, set_values
from budwood.models.loading.sentence_files import TextSettings, copy_text_settings
from budwood.models.pooling import TextTokens
from budwood.nn.parameter import dense
from budwood.progress import ProgressDisplay
from budwood.tensors import from_numpy
from budwood.terminal import printable
from budwood.training.answers import Prediction
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.sources import Source
from budwood.training.data.steps import Shard
from budwood.training.data.texts import LabelParser, Texts, plain_label
from budwood.training.objectives.base import Loss
from budwood.training.objectives.pooled import PooledObjective

_Floats = NDArray[np.float64]

_MAX_LABELS = 10_000
_CENTROID_ROWS = 16  # of each label
_DEVIATIONS = 2.0 ** np.arange(-4, 1.5, 0.5)  # that a new head's logits may have; it starts unsure
_HELD_OUT_ROWS = 1024  # choose the temperature; each has a logit for every label
_UNKNOWN = -100


class Classification(PooledObjective):
    """The loss is the mean over a step's rows.

    A head that already has the data's labels is trained further. A new one passes the pooled vector through
    unchanged, and starts as the nearest-centroid classifier of a few rows, so no step is spent on a random
    head. Beside an adapter, only the head's last layer is trained.
    """

    parser_type = LabelParser
    headline = "accuracy"

    def configure(self) -> None:
        """Take the labels that the model or the adapter has."""
        super().configure()
        self._centroid_rows: dict[str, list[int]] = {}  # if the head is new
        self._adopt(self.head)

    def choose_head(self, body: PreTrainedModel) -> tuple[PooledHead, TextSettings]:
        """It has no labels until `prepare`, unless the model or the adapter is a classifier."""
        head = body.classifier_head(find_head(body, self.start).labels)
        return head, text_settings(body, self.start, classifies=True)

    def _adopt(self, head: PooledHead) -> None:
        self.head, self.labels = head, list(head.labels)
        self._indices = {plain_label(label): index for index, label in enumerate(head.labels)}
        if not any(map(str.isdecimal, self._indices)):  # data sets often give a label's number for its name
            self._indices |= {str(index): index for index in range(len(head.labels))}

    def prepare(self, train: Source[Texts]) -> None:
        """Find the labels."""
        rows: dict[str, list[int]] = {}
        for index, example in enumerate(train):
            if (
                not example.has_blank
                and len(kept := rows.setdefault(example.label or "", [])) < _CENTROID_ROWS
            ):
                kept.append(index)
            if len(rows) > _MAX_LABELS:
                raise FormatError(f"{train.name} has over {_MAX_LABELS:,} labels; check --label-column")
        if len(self.head.labels) < 2 or not rows.keys() <= set(map(plain_label, self.head.labels)):
            if len(rows) < 2:
                found = f"has the label {next(iter(rows))!r}; it takes two" if rows else "has a blank text"
                raise FormatError(f"every row of {train.name} {found}")
            labels = sorted(
                rows, key=lambda label: (not label.isdecimal(), label.zfill(20 * label.isdecimal()))
            )
            self._adopt(self.outline().classifier_head(tuple(labels)))
            self._centroid_rows = rows
        self.identity["labels"] = self.labels

    def corpus(self, source: Source[Texts]) -> Corpus[Texts]:
        """A row whose label the model lacks counts as a mistake, without loss."""
        if len(self.head.labels) < 2:
            raise InvalidArgumentError(f"{self.name} is no classifier; train one with --objective classify")
        found = {example.label or "" for example in source if not example.has_blank}
        if unknown := sorted(found - self._indices.keys()):
            message = printable(
                f"{source.name} has {len(unknown):,} labels that the model lacks, such as "
                f"{unknown[0]!r}; the model's begin {', '.join(map(repr, self.head.labels[:4]))}"
            )
            if len(unknown) == len(found):
                raise FormatError(message)
            warnings.warn(message, stacklevel=4)
        return super().corpus(source)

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

    def before_training(self, corpora: Sequence[Corpus[Texts]], progress: ProgressDisplay) -> None:
        """Fit a new head's last layer."""
        if not self._centroid_rows:
            return
        rows = [corpora[0].source_row(index) for some in self._centroid_rows.values() for index in some]
        rows = [row for row in rows if row.sequences]
        self.model.pooled_head = dataclasses.replace(self.head, steps=self.head.steps[:-1])
        features = self.outputs(rows).astype(np.float64)
        self.model.pooled_head = self.head
        output, labels = self._output, self._targets(rows)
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

    def _targets(self, rows: Iterable[EncodedRow[Texts]]) -> NDArray[np.int64]:
        return np.array([self._indices.get(row.example.label or "", _UNKNOWN) for row in rows])

    def tokenize(self, example: Texts) -> list[TextTokens]:
        """A text or a pair as one sequence."""
        first, *others = example.texts
        return self.texts([(first, others[0]) if others else first], self.texts.prompt())

    def losses(self, shard: Shard[Texts], step: int) -> Iterator[Loss]:
        """The summed cross-entropy of each micro-batch."""
        for texts in self.micro_batches(shard.rows):  # a row's only text has the row's number
            targets = self._targets(shard.rows[id] for id in texts)
            logits = self.forward(texts, step)
            total = _core.cross_entropy(logits, from_numpy(targets), _UNKNOWN, False).sum()
            right = int((logits.detach().numpy().argmax(1) == targets).sum())
            tokens = sum(len(text.ids) for text in texts.values())
            yield Loss(total, int((targets != _UNKNOWN).sum()), tokens, {"accuracy": (right, len(targets))})

    def predict(self, rows: Sequence[EncodedRow[Texts]], config: GenerateConfig) -> list[Prediction]:
        """The likeliest label of each row."""
        labels = self.head.labels
        return [
            Prediction(row.index, row.example.label if target == _UNKNOWN else labels[target], labels[best])
            for row, target, best in zip(rows, self._targets(rows), self.outputs(rows).argmax(1), strict=True)
        ]

    def save_model(self, folder: Path) -> None:
        """Also write how texts are prepared, if the model says."""
        super().save_model(folder)
        if self.texts.settings != TextSettings():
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
        return float((np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), labels[held]]).sum())

    held = slice(1, None, 2 * -(-len(labels) // 2 // _HELD_OUT_ROWS))
    weight, bias = fit(features[::2], labels[::2])
    held_out = np.einsum("rd,cd->rc", features[held], weight) + bias
    scales = _DEVIATIONS / max(held_out.std(1).mean(), 1e-6)
    scale = min(scales, key=lambda scale: loss(held_out * scale))
    weight, bias = fit(features, labels)
    return weight * scale, bias * scale
