"""Group relative policy optimisation (Shao et al., 2024), averaged over a step's tokens as in DAPO."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from budwood.errors import InvalidArgumentError
from budwood.generation import Completion, GenerateConfig
from budwood.models import load_model
from budwood.tensors import Tensor, from_numpy, no_grad, tensor
from budwood.training.data.batching import MICRO_BATCH_TOKENS, MicroBatch, micro_batches, sequence_id
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.prompts import Task
from budwood.training.data.steps import Shard
from budwood.training.objectives.base import Loss, Series
from budwood.training.objectives.policy import Policy, Scores, entropies, token_log_probs
from budwood.training.objectives.rewards import Grades, Rewards
from budwood.training.objectives.rollouts import OnPolicy, as_sequence, length_figures


def group_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each sample's reward, standardised within its group. One that has no reward gets 0."""
    given = rewards[~np.isnan(rewards)]
    if len(set(given)) < 2:
        return np.zeros_like(rewards)
    advantages: NDArray[np.float64] = np.nan_to_num((rewards - given.mean()) / (given.std(ddof=1) + 1e-4))
    return advantages


def policy_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss. A sample serves one update, so the ratio is 1, and PPO's clipping never binds."""
    return -_ratio(log_probs) * advantages


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Each token's estimate of KL(policy ‖ reference). The ratio unbiases its gradient."""
    return ((reference - log_probs).exp() - (reference - log_probs) - 1) * _ratio(log_probs)


def _ratio(log_probs: Tensor) -> Tensor:
    return (log_probs - log_probs.detach()).exp()


class GroupRelativePolicyOptimization(OnPolicy):
    """Evaluation takes one greedy answer to each prompt, and its loss is minus their mean reward."""

    headline = "reward"

    def configure(self) -> None:
        """Find the rewards."""
        super().configure()
        config = self.config
        if not config.reward:
            raise InvalidArgumentError(f"--objective grpo needs a --reward: {Rewards.CHOICES}")
        self.rewards = Rewards(config.reward, config.reward_weights, self.tokenizer)
        self.parser.check = self.rewards.check
        self.beta = config.beta or 0.0
        self.reference: Policy | None = None
        self.identity |= {"beta": self.beta, "num_generations": config.num_generations}
        self.identity |= {"reward": self.rewards.identity, "reward_weights": self.rewards.weights}

    def make_trainable(self) -> None:
        """With a KL term, also keep the model as it is now."""
        if self.beta:
            frozen = load_model(self.folder) if self.config.full else self.starting_model()
            self.reference = Policy(frozen)
        super().make_trainable()

    def losses(self, shard: Shard[Task], step: int) -> Iterator[Loss]:
        """Sample every group at once, and then grade and differentiate one after another."""
        learn = GenerateConfig(n=self.config.num_generations, logprobs=0)
        groups = self.sample(
            list(shard.rows.values()), step, learn if step else GenerateConfig(temperature=0)
        )
        for (number, row), group in zip(shard.rows.items(), groups, strict=True):
            grades = self.rewards.grade(row, group, step)
            if step:
                yield from self._group_losses(number, row, group, grades, step)
            else:
                series = grades.series() | length_figures(group)
                reward = float(np.nansum(grades.rewards))
                yield Loss(tensor(-reward), 1, _tokens_read(group), series=series)

    def _group_losses(
        self, number: int, row: EncodedRow[Task], group: Sequence[Completion], grades: Grades, step: int
    ) -> Iterator[Loss]:
        advantages = group_advantages(grades.rewards)
        yield Loss(
            tensor(0.0),
            sum(len(sample.token_ids) for sample in group),
            _tokens_read(group),
            {"frac_reward_zero_std": (float(not advantages.any()), 1)},
            grades.series() | length_figures(group),
            self.for_reading(number, row, group, grades.columns() | {"advantage": advantages.tolist()}),
        )
        # Equal samples have equal gradients, unless dropout tells them apart; each is computed once.
        alike: dict[object, list[int]] = {}
        for index, sample in enumerate(group):
            if advantages.any() or self.reference:
                alike.setdefault(index if self.config.dropout else tuple(sample.token_ids), []).append(index)
        copies = {sequence_id(number, indices[0]): indices for indices in alike.values()}
        sequences = {id: as_sequence(group[indices[0]]) for id, indices in copies.items()}
        budget = len(row.sequences[0].tokens) + MICRO_BATCH_TOKENS
        for part in micro_batches(sequences, len(group), self.share_prefixes, budget):
            members = [copies[id] for id in part.sequences]
            lengths = [len(sequence.targets) for sequence in part.sequences.values()]
            yield self._loss(
                part,
                step,
                advantages=np.repeat([advantages[indices].sum() for indices in members], lengths),
                counts=np.repeat([len(indices) for indices in members], lengths),
                sampled=np.concatenate([group[indices[0]].logprobs or [] for indices in members]),
            )

    def _loss(
        self,
        part: MicroBatch,
        step: int,
        advantages: NDArray[np.float64],
        counts: NDArray[np.int64],
        sampled: NDArray[np.float64],
    ) -> Loss:
        """Each array has an entry for each target. It stands for `counts` tokens, whose advantages add up."""
        targets, temperature = part.targets, self.config.temperature

        def score(logits: Tensor, rows: slice) -> Scores:
            tempered = logits if temperature == 1 else logits / temperature
            log_probs = token_log_probs(tempered, targets[rows])
            # The sampler reports log-probabilities as they are before the temperature.
            plain = log_probs if temperature == 1 else token_log_probs(logits.detach(), targets[rows])
            return Scores(log_probs, {"entropy": entropies(tempered), "untempered": plain.detach().numpy()})

        log_probs, figures = Policy(self.model).scores(part, score, (self.config.seed, step))
        total = policy_loss(log_probs, from_numpy(advantages.astype(np.float32))).sum()
        gaps = np.abs(figures["untempered"] - sampled.astype(np.float32))
        means = {"entropy": figures["entropy"], "sampling/sampling_logp_difference/mean": gaps}
        if self.reference:
            with no_grad():
                reference = self.reference.scores(part, score).values
            kl = kl_estimate(log_probs, reference)
            total = total + self.beta * (kl * from_numpy(counts.astype(np.float32))).sum()
            means["kl"] = kl.detach().numpy()
        metrics = {
            name: (float((values * counts).sum()), int(counts.sum())) for name, values in means.items()
        }
        largest = {"sampling/sampling_logp_difference/max": Series("max", [float(gaps.max())])}
        return Loss(total, 0, 0, metrics, largest)


def _tokens_read(group: Sequence[Completion]) -> int:
    return sum(len(sample.prompt_token_ids) + len(sample.token_ids) for sample in group)
