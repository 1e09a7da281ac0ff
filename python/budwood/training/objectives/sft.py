"""Supervised fine-tuning: the cross-entropy of the replies, or of all of a plain text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from budwood.chat.loss_masks import Encoding
from budwood.chat.messages import Example, MessageError
from budwood.errors import MissingExtraError
from budwood.generation import GenerateConfig
from budwood.generation.config import ChatPrompt, with_defaults
from budwood.progress import ProgressDisplay
from budwood.tensors.random import keyed
from budwood.training.answers import Prediction, find_labels
from budwood.training.data.batching import micro_batches
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.layouts import ExampleParser
from budwood.training.data.sources import Source
from budwood.training.data.steps import Shard, map_rows
from budwood.training.objectives.base import Loss, Objective
from budwood.training.tool_calls import (
    CallCounts,
    calling_turns,
    calls_of,
    count_right_calls,
    describe_reply,
    served_prompt,
)

_SPARE_TOKENS = 16  # a model may spell the right reply in more tokens than the tokenizer does


class SupervisedTuning(Objective[Example]):
    """The loss is the mean over a step's target tokens."""

    parser_type = ExampleParser

    def prepare(self, train: Source[Example]) -> None:
        """Find the labels, if that is what the replies are."""
        self.labels = find_labels(e.messages[-1]["content"].strip() if e.replies else "" for e in train)

    def encode(self, example: Example) -> Encoding:
        """An example's tokens, and which of them carry loss."""
        return self.renderer(example)

    def predict(self, rows: Sequence[EncodedRow[Example]], config: GenerateConfig) -> list[Prediction]:
        """Generate each last reply that begins within the length limit."""
        asked = [(row, self.renderer.prompt(row.example)) for row in rows if row.example.replies]
        asked = [(row, prompt) for row, prompt in asked if 0 < len(prompt) < self.max_length]
        longest = max((len(row.sequences[-1].targets) for row, _ in asked), default=0)
        spare = max(map(len, config.choices)) if config.choices else _SPARE_TOKENS
        config = with_defaults(config, GenerateConfig(max_tokens=longest + spare, temperature=0))
        prompts = [self._as_served(row.example, prompt) for row, prompt in asked]
        results = self.engine.submit([(prompt, None) for prompt in prompts], config, stream=False).result()
        predictions = []
        for (row, _), result in zip(asked, results, strict=True):
            last = row.example.messages[-1]
            expected = describe_reply(last["content"], calls_of(last) if row.example.tools else [])
            predictions.append(
                Prediction(row.index, expected, describe_reply(result.content, result.tool_calls))
            )
        return predictions

    def _as_served(self, example: Example, tokens: list[int]) -> list[int] | ChatPrompt:
        """A row with tools is answered under their grammar, if a server would take them."""
        if example.tools:
            with suppress(MessageError):
                return served_prompt(self.tokenizer, example, -1, self.max_length)
        return tokens

    def further_metrics(
        self, corpus: Corpus[Example], max_tokens: int | None, progress: ProgressDisplay
    ) -> dict[str, float]:
        """`tool_call_accuracy`, if the rows call their tools. Tools that cannot be served cost only that."""
        if not any(map(calling_turns, corpus.source)):
            return {}

        def count(rows: list[EncodedRow[Example]]) -> Sequence[CallCounts | str]:
            examples = [row.example for row in rows]
            try:
                return count_right_calls(examples, self.tokenizer, self.engine, self.max_length, max_tokens)
            except (MessageError, MissingExtraError) as error:
                return [str(error)]  # every rank must learn of it

        found = map_rows(count, corpus, self.ranks, "call tools", progress)
        counts = [each for each in found if isinstance(each, CallCounts)]
        if problems := [each for each in found if isinstance(each, str)]:
            progress.say(f"the tool calls were not judged: {problems[0]}")
        if problems or not counts:
            return {}
        return {"tool_call_accuracy": sum(c.right for c in counts) / sum(c.total for c in counts)}

    def losses(self, shard: Shard[Example], step: int) -> Iterator[Loss]:
        """The summed cross-entropy of each micro-batch."""
        for part in micro_batches(shard.sequences, shard.batch_size, self.share_prefixes):
            targets = part.targets
            with keyed(self.config.seed, step, row_keys=part.row_keys):
                total = self.model.loss(part.batch(self.adapter), targets)
            yield Loss(total, len(targets), part.tokens)
