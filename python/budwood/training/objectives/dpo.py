"""Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.chat.loss_masks import Encoding
from budwood.generation import GenerateConfig
from budwood.models.loading.weights import WeightFormat
from budwood.nn.functional import logsigmoid
from budwood.progress import ProgressDisplay
from budwood.tensors import Tensor, from_numpy, no_grad, stack
from budwood.training.answers import Prediction
from budwood.training.data.batching import MicroBatch, collate, sequence_id
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.preferences import Preference, PreferenceParser
from budwood.training.data.steps import Shard, map_rows
from budwood.training.objectives.base import Loss, Objective
from budwood.training.objectives.policy import Policy, Scores, SecondModel, entropies, token_log_probs

Row = EncodedRow[Preference]


def preference_loss(log_ratios: Tensor, lengths: Sequence[int], beta: float, loss_type: str) -> Tensor:
    """A pair's loss, from log(policy / reference) of its chosen and its rejected reply."""
    chosen, rejected = log_ratios
    if loss_type == "ipo":
        return (chosen / lengths[0] - rejected / lengths[1] - 1 / (2 * beta)) ** 2
    return -logsigmoid(beta * (chosen - rejected))


class PreferenceOptimization(Objective[Preference]):
    """The loss is the mean over a step's pairs. The reference is the model as training found it."""

    parser_type = PreferenceParser
    empty_rows = "with equal replies"
    headline = "reward_accuracy"
    reference: Policy

    def configure(self) -> None:
        """Check the reference, if one is named."""
        config = self.config
        self.beta = 0.1 if config.beta is None else config.beta
        self.identity |= {"beta": self.beta, "loss_type": config.loss_type, "sft_weight": config.sft_weight}
        self.identity["reference"] = None
        self._named = SecondModel("reference", config.reference, self.tokenizer) if config.reference else None
        self.second_models += [self._named] if self._named else []
        self._known: dict[tuple[str, int], NDArray[np.float32]] = {}  # the reference's log-probabilities

    def encode(self, example: Preference) -> Encoding:
        """Both sides' tokens."""
        return example.encode(self.renderer)

    def preview(self, row: Row) -> list[tuple[str, bool]]:
        """The chosen side, then the rejected one."""
        split = self._chosen_count(row)
        chosen, rejected = self.pieces(row.sequences[split - 1]), self.pieces(row.sequences[-1])
        return [("chosen:\n", False), *chosen, ("\n\nrejected:\n", False), *rejected]

    def load(self, weights: WeightFormat) -> None:
        """When an adapter is only measured, the reference is the model without it."""
        super().load(weights)
        self.reference = Policy(self.model)
        if self._named:
            self.reference = self._named.load(weights, self.config.compute, self.max_length)

    def make_trainable(self) -> None:
        """Also keep the model as it is now, which for an adapter costs no memory."""
        if not (self._named or self.config.full):
            self.reference = Policy(self.starting_model())
        super().make_trainable()

    def before_training(self, corpora: Sequence[Corpus[Preference]], progress: ProgressDisplay) -> None:
        """Training every weight overwrites the reference, so it scores all the rows first."""

        def score(rows: list[Row]) -> list[tuple[tuple[str, int], NDArray[np.float32]]]:
            return [(row.key, self._reference_log_probs(row)) for row in rows]

        for corpus in corpora if self.reference.model is self.model else ():
            self._known.update(map_rows(score, corpus, self.ranks, "reference row", progress))

    def losses(self, shard: Shard[Preference], step: int) -> Iterator[Loss]:
        """One pair at a time, in which the prompt is computed once."""
        # The supervised term is a mean over the step's chosen tokens, and the loop divides by its pairs.
        lengths = [self._lengths(row)[0] for row in shard.whole_step if row.sequences]
        sft_weight = self.config.sft_weight * len(lengths) / max(sum(lengths), 1)
        for number, row in shard.rows.items():
            part, sides = self._collate(row, number)
            scores = self._score(part, step)
            log_probs = _sum_by_side(scores.values, sides)
            log_ratios = log_probs - from_numpy(self._reference_log_probs(row))
            loss = preference_loss(log_ratios, self._lengths(row), self.beta, self.config.loss_type)
            rewards = self.beta * log_ratios.detach().numpy()
            metrics = _metrics(rewards, log_probs.detach().numpy(), scores.figures, sides)
            yield Loss(loss - sft_weight * log_probs[0], 1, part.tokens, metrics)

    def predict(self, rows: Sequence[Row], config: GenerateConfig) -> list[Prediction]:
        """Which reply of each pair gets the greater reward."""
        policy, found = Policy(self.model, self.adapter), []
        for row in rows:
            chosen, rejected = self._log_probs(policy, row) - self._reference_log_probs(row)
            preferred = "chosen" if chosen > rejected else "rejected" if rejected > chosen else "neither"
            found.append(Prediction(row.index, "chosen", preferred))
        return found

    def _score(self, part: MicroBatch, step: int) -> Scores:
        targets = part.targets

        def score(logits: Tensor, rows: slice) -> Scores:
            table = logits.detach().numpy()
            hits = (table.argmax(1) == targets[rows].numpy()).astype(np.float32)
            figures = {"entropy": entropies(logits), "logits": table.mean(1), "hits": hits}
            return Scores(token_log_probs(logits, targets[rows]), figures)

        return Policy(self.model, self.adapter).scores(part, score, (self.config.seed, step))

    def _reference_log_probs(self, row: Row) -> NDArray[np.float32]:
        if row.key not in self._known:
            self._known[row.key] = self._log_probs(self.reference, row)
        return self._known[row.key]

    def _log_probs(self, policy: Policy, row: Row) -> NDArray[np.float32]:
        part, sides = self._collate(row, 0)
        with no_grad():
            return _sum_by_side(policy.log_probs(part), sides).numpy().copy()

    def _collate(self, row: Row, number: int) -> tuple[MicroBatch, NDArray[np.bool_]]:
        """A pair's micro-batch, and for each side which of the targets are its own."""
        ids = [sequence_id(number, index) for index in range(len(row.sequences))]
        part = collate(dict(zip(ids, row.sequences, strict=True)), self.share_prefixes)
        ours = ids[: self._chosen_count(row)]
        chosen = np.array([id in ours for id, sequence in part.sequences.items() for _ in sequence.targets])
        return part, np.stack([chosen, ~chosen])

    def _lengths(self, row: Row) -> tuple[int, int]:
        counts, split = [len(sequence.targets) for sequence in row.sequences], self._chosen_count(row)
        return sum(counts[:split]), sum(counts[split:])

    def _chosen_count(self, row: Row) -> int:
        """A side has several sequences only where a template rewrites its earlier replies."""
        return 1 if len(row.sequences) == 2 else len(self.renderer(row.example.chosen).sequences)


def _sum_by_side(values: Tensor, sides: NDArray[np.bool_]) -> Tensor:
    return stack([values[from_numpy(np.flatnonzero(side))].sum() for side in sides])


def _metrics(
    rewards: NDArray[Any], log_probs: NDArray[Any], figures: dict[str, NDArray[Any]], sides: NDArray[np.bool_]
) -> dict[str, tuple[float, float]]:
    """TRL's, under its names."""
    chosen, rejected = sides
    values = {
        "reward_accuracy": rewards[0] > rewards[1],
        "rewards/accuracies": rewards[0] > rewards[1],
        "rewards/margins": rewards[0] - rewards[1],
        "rewards/chosen": rewards[0],
        "rewards/rejected": rewards[1],
        "logps/chosen": log_probs[0],
        "logps/rejected": log_probs[1],
        "logits/chosen": figures["logits"][chosen],
        "logits/rejected": figures["logits"][rejected],
        "entropy": figures["entropy"],
        "mean_token_accuracy": figures["hits"][chosen],
    }
    return {name: (float(value.sum()), value.size) for name, value in values.items()}
