"""Embedding: texts that belong together get vectors that lie close, and the rest of the batch lies far."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.checks import refusal
from budwood.encoding.pipeline import Rows, text_settings
from budwood.errors import InvalidArgumentError
from budwood.generation import GenerateConfig
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead, unit_vectors
from budwood.models.loading.pooled import embedding_head, save_sentence_head, sentence_folder
from budwood.models.loading.sentence_files import TextSettings
from budwood.models.pooling import TextTokens
from budwood.tensors import Tensor, from_numpy, set_grad_enabled, tensor
from budwood.training.answers import Judgement, Prediction, share_right
from budwood.training.data.batching import sequence_id
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.steps import Shard
from budwood.training.data.texts import MatchParser, Texts
from budwood.training.objectives.base import Loss
from budwood.training.objectives.contrastive import Part, multiple_negatives, pearson, supervised_contrastive
from budwood.training.objectives.pooled import PooledObjective

_Batch = Mapping[int, EncodedRow[Texts]]  # by the rows' numbers in the step

_QUERIES_AT_ONCE = 256


class Embedding(PooledObjective):
    """The loss is the mean over a step's rows. A row's negatives come from its whole batch, on every rank.

    A large batch takes little memory, as in GradCache: its vectors are computed without a tape, the loss
    gives their gradients, and each micro-batch is then computed again to carry those back.
    """

    parser_type = MatchParser

    def configure(self) -> None:
        """Rows are measured in the batches that they are trained in."""
        super().configure()
        self.rows_measured_together = self.config.rows_per_batch
        if self.config.rows_per_batch < 2:
            raise refusal("batch_size", "at least 2, since a row's negatives are the rest of its batch", 1)

    def choose_head(self, body: PreTrainedModel) -> tuple[PooledHead, TextSettings]:
        """The model's own pooling, dense layers and prompts."""
        if self.start and self.start.config.get("task_type") == "SEQ_CLS":
            raise InvalidArgumentError(
                f"{self.start.path} is a classifier; use --objective classify, or its base"
            )
        return embedding_head(body, self.start), text_settings(body, self.start, classifies=False)

    def tokenize(self, example: Texts) -> list[TextTokens]:
        """A sequence for each text. An anchor is prompted as a query, and its candidates as documents."""
        texts, tokenize = example.texts, self.texts
        if example.label is not None or example.score is not None:
            return tokenize(texts, tokenize.prompt())
        anchor = tokenize(texts[:1], tokenize.prompt_for("query"))
        return anchor + tokenize(texts[1:], tokenize.prompt_for("document"))

    def losses(self, shard: Shard[Texts], step: int) -> Iterator[Loss]:
        """The first rank reports the loss. The others' totals are zero, but have their gradients."""
        size, rows = self.config.rows_per_batch, list(enumerate(shard.whole_step))
        batches = [
            {n: row for n, row in rows[at : at + size] if row.sequences} for at in range(0, len(rows), size)
        ]
        if not _core.is_grad_enabled():  # the ranks take whole batches in turn, and need not meet
            for batch in filter(None, batches[self.ranks.rank :: self.ranks.size]):
                total, count, _ = _batch_loss(batch, self.outputs(batch.values()))
                tokens = sum(len(text.tokens) for row in batch.values() for text in row.sequences)
                yield Loss(tensor(total), count, tokens)
            return
        parts = list(self.micro_batches(shard.rows))
        with set_grad_enabled(len(parts) == 1):  # then nothing needs computing twice
            outputs = [self.forward(part, step) for part in parts]
        mine = {
            id: vector
            for part, output in zip(parts, outputs, strict=True)
            for id, vector in zip(part, output.detach().numpy(), strict=True)
        }
        known = {id: vector for theirs in self.ranks.all_gather(mine) for id, vector in theirs.items()}
        gradients: dict[int, Rows] = {}
        for batch in filter(None, batches):
            ids = [sequence_id(n, index) for n, row in batch.items() for index in range(len(row.sequences))]
            total, count, gradient = _batch_loss(batch, np.stack([known[id] for id in ids]))
            gradients.update(zip(ids, gradient, strict=True))
            if self.ranks.is_first:
                yield Loss(tensor(total), count, 0)
        for part, output in zip(parts, outputs, strict=True):
            output = output if output.requires_grad else self.forward(part, step)
            surrogate = (output * from_numpy(np.stack([gradients[id] for id in part]))).sum()
            yield Loss(surrogate - surrogate.detach(), 0, sum(len(text.ids) for text in part.values()))

    def predict(self, rows: Sequence[EncodedRow[Texts]], config: GenerateConfig) -> list[Prediction]:
        """Each row's example and its unit vectors, for `judge`."""
        vectors = unit_vectors(from_numpy(self.outputs(rows)))
        each = np.split(vectors.numpy(), np.cumsum([len(row.sequences) for row in rows]))
        return [Prediction(row.index, row.example, own) for row, own in zip(rows, each, strict=False)]

    def judge(self, found: list[Prediction], config: GenerateConfig) -> Judgement:
        """Spearman's correlation for scored pairs. Other rows look for their nearest among all the rows."""
        metrics, answers = {}, []
        if scored := [each for each in found if each.expected.score is not None]:
            answers += [Prediction(row, x.score, float((v[0] * v[1]).sum())) for row, x, v in scored]
            metrics["spearman"] = spearman(*zip(*(answer[1:] for answer in answers), strict=True))
        if labelled := [each for each in found if each.expected.label is not None]:
            vectors = np.concatenate([each.predicted for each in labelled])
            nearest = (labelled[index].expected.label for index in _nearest(vectors, vectors, others=True))
            own = [
                Prediction(row, x.label, label) for (row, x, _), label in zip(labelled, nearest, strict=True)
            ]
            metrics["neighbor_accuracy"] = share_right(own)
            answers += own
        if matched := [each for each in found if each.expected.label is None and each.expected.score is None]:
            texts = [text for each in matched for text in each.expected.texts[1:]]
            anchors = np.stack([each.predicted[0] for each in matched])
            best = _nearest(anchors, np.concatenate([each.predicted[1:] for each in matched]))
            own = [
                Prediction(row, x.texts[1], texts[i]) for (row, x, _), i in zip(matched, best, strict=True)
            ]
            metrics["retrieval_accuracy"] = share_right(own)
            answers += own
        return Judgement(answers, metrics)

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Also write what sentence-transformers needs."""
        super().save(folder, facts)
        save_sentence_head(self.model, folder, sentence_folder(self.model, self.start))


def _batch_loss(batch: _Batch, vectors: Rows) -> tuple[float, int, Rows]:
    """The summed loss, its count, and if gradients are on, its gradient for each text's vector."""
    leaf = from_numpy(vectors).requires_grad_(_core.is_grad_enabled())
    total, count = 0.0, 0
    for part in _parts([row.example for row in batch.values()], unit_vectors(leaf)):
        if part.total.requires_grad:
            part.total.backward(retain_graph=True)  # the parts share the normalisation
        total, count = total + part.total.item(), count + part.rows
    return total, count, np.zeros_like(vectors) if leaf.grad is None else leaf.grad.numpy()


def _parts(examples: Sequence[Texts], vectors: Tensor) -> Iterator[Part]:
    """Each kind of row has its own loss. `vectors` has a row for each text of each example."""

    def chosen(rows: Sequence[int]) -> Tensor:
        return vectors.index_select(0, from_numpy(np.array(rows, np.int64)))

    starts = dict(zip(np.cumsum([0, *(len(x.texts) for x in examples)]).tolist(), examples, strict=False))
    if scores := {at: x.score for at, x in starts.items() if x.score is not None}:
        yield from pearson(chosen([*scores]), chosen([at + 1 for at in scores]), [*scores.values()])
    if labels := {at: x.label for at, x in starts.items() if x.label is not None}:
        yield from supervised_contrastive(chosen([*labels]), [*labels.values()])
    if anchors := {at: x.texts for at, x in starts.items() if at not in scores and at not in labels}:
        candidates = {at + 1: texts[1] for at, texts in anchors.items()}
        candidates |= {i: text for at, texts in anchors.items() for i, text in enumerate(texts[2:], at + 2)}
        yield from multiple_negatives(chosen([*anchors]), chosen([*candidates]), [*candidates.values()])


def _nearest(queries: Rows, candidates: Rows, *, others: bool = False) -> Iterator[int]:
    """Each query's best candidate. With `others`, the two are the same, and none may choose itself."""
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        cosines = (from_numpy(queries[start : start + _QUERIES_AT_ONCE]) @ from_numpy(candidates).T).numpy()
        if others:
            np.fill_diagonal(cosines[:, start:], -np.inf)
        yield from cosines.argmax(1).tolist()


def spearman(first: Sequence[float], second: Sequence[float]) -> float:
    """The correlation of the ranks, where ties share their mean rank; 0 if either side is constant."""

    def centred_ranks(values: Sequence[float]) -> NDArray[np.float64]:
        ordered = np.sort(values)
        ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - len(values)
        return np.asarray(ranks, np.float64)

    a, b = centred_ranks(first), centred_ranks(second)
    return float((a * b).sum() / (np.sqrt((a * a).sum() * (b * b).sum()) or 1))
