"""Distillation: matching a teacher's next-token distributions (Agarwal et al., 2024)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from budwood.chat.loss_masks import TokenRow
from budwood.errors import InvalidArgumentError
from budwood.generation import GenerateConfig
from budwood.io.paths import StrPath
from budwood.models.loading.weights import WeightFormat
from budwood.tensors import Tensor, no_grad, stack, tensor
from budwood.training.config import FinetuneConfig
from budwood.training.data.batching import MicroBatch, micro_batches, sequence_id
from budwood.training.data.prompts import Task
from budwood.training.data.steps import Shard
from budwood.training.objectives.base import Loss, Objective
from budwood.training.objectives.policy import Policy, Scores, SecondModel
from budwood.training.objectives.rollouts import OnPolicy, as_sequence, length_figures
from budwood.training.objectives.sft import SupervisedTuning


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """For each row of log-probabilities: forward KL at beta 0, reverse KL at 1, Jensen-Shannon between."""
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher)
    mixture = stack([student + math.log(1 - beta), teacher + math.log(beta)]).logsumexp(0)
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)


class Distillation(Objective[Any]):
    """The loss is the mean divergence over a step's target tokens, whoever wrote them."""

    teacher: Policy

    def configure(self) -> None:
        """Check the teacher."""
        super().configure()
        config = self.config
        if not config.teacher:
            raise InvalidArgumentError("--objective distill needs a --teacher with the model's tokenizer")
        self._named = SecondModel("teacher", config.teacher, self.tokenizer)
        self.second_models.append(self._named)
        self.beta = 1.0 if config.beta is None else config.beta
        names = ("teacher_weights", "on_policy", "temperature")
        self.identity |= {"beta": self.beta} | {name: getattr(config, name) for name in names}

    def load(self, weights: WeightFormat) -> None:
        """Read the teacher's weights too."""
        self.teacher = self._named.load(self.config.teacher_weights, self.config.compute, self.max_length)
        super().load(weights)

    def divergences(self, sequences: Mapping[int, TokenRow], most: int, step: int) -> Iterator[Loss]:
        """The summed divergence of each micro-batch."""
        for part in micro_batches(sequences, most, self.share_prefixes):
            values, figures = self._score(part, step)
            metrics = {"entropy": (float(figures["entropy"].sum()), len(values))}
            yield Loss(values.sum(), len(values), part.tokens, metrics)

    def _score(self, part: MicroBatch, step: int) -> Scores:
        with no_grad():
            hidden = self.teacher.hidden(part)
        width = min(self.model.vocab_size, self.teacher.model.vocab_size)  # what lies beyond is padding
        temperature = self.config.temperature

        def log_probs(logits: Tensor) -> Tensor:
            logits = logits if logits.shape[1] == width else logits[:, :width]
            return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

        def score(logits: Tensor, rows: slice) -> Scores:
            student = log_probs(logits)
            with no_grad():
                teacher = log_probs(self.teacher.logits(hidden[rows]))
                entropy = -(student.exp() * student).sum(-1)
            return Scores(divergence(student, teacher, self.beta), {"entropy": entropy.numpy()})

        return Policy(self.model, self.adapter).scores(part, score, (self.config.seed, step))


class DistillationOnData(Distillation, SupervisedTuning):
    """On the tokens that supervised tuning would learn."""

    def losses(self, shard: Shard[Any], step: int) -> Iterator[Loss]:
        """The summed divergence of each micro-batch."""
        return self.divergences(shard.sequences, shard.batch_size, step)


class DistillationOnPolicy(Distillation, OnPolicy):
    """On one sample of the student's for each prompt."""

    def losses(self, shard: Shard[Task], step: int) -> Iterator[Loss]:
        """Sample for every row at once, and then differentiate."""
        groups = self.sample(list(shard.rows.values()), step, GenerateConfig())
        sequences = {
            sequence_id(number, 0): as_sequence(sample)
            for number, (sample,) in zip(shard.rows, groups, strict=True)
        }
        yield from self.divergences(sequences, shard.batch_size, step)
        for (number, row), group in zip(shard.rows.items(), groups, strict=True):
            yield Loss(tensor(0.0), 0, 0, {}, length_figures(group), self.for_reading(number, row, group, {}))


def distillation(model: StrPath, config: FinetuneConfig, *others: Any) -> Distillation:
    """The kind that the settings ask for."""
    return (DistillationOnPolicy if config.on_policy else DistillationOnData)(model, config, *others)
