"""Supervised fine-tuning: the cross-entropy of the replies, or of all of a plain text."""

from collections.abc import Iterator

from budwood.chat.loss_masks import Renderer
from budwood.chat.messages import Example
from budwood.io.paths import StrPath
from budwood.tensors.random import keyed
from budwood.training.config import FinetuneConfig
from budwood.training.data.batching import micro_batches, sequence_id
from budwood.training.data.corpus import Encoding
from budwood.training.data.layouts import ExampleParser
from budwood.training.data.steps import Shard
from budwood.training.objectives.base import Loss, Objective


class SupervisedTuning(Objective[Example]):
    """The loss is the mean over a step's target tokens."""

    def __init__(self, model: StrPath, config: FinetuneConfig) -> None:
        super().__init__(model, config)
        self.parser = ExampleParser(config.columns)
        self.renderer = Renderer(self.tokenizer, self.max_length, config.chat_template)

    def encode(self, example: Example) -> Encoding:
        """An example's tokens, and which of them carry loss."""
        row = self.renderer(example)
        return Encoding([row] if row.targets else [], row.cut)

    def losses(self, shard: Shard[Example], step: int) -> Iterator[Loss]:
        """The summed cross-entropy of each micro-batch."""
        sequences = {
            sequence_id(number, index): sequence
            for number, row in shard.rows.items()
            for index, sequence in enumerate(row.sequences)
        }
        for part in micro_batches(sequences, shard.batch_size, self.share_prefixes):
            targets = part.targets
            with keyed(self.config.seed, step, row_keys=part.row_keys):
                total = self.model.loss(part.batch(self.adapter), targets)
            yield Loss(total, len(targets), part.tokens)
