"""Supervised fine-tuning: the cross-entropy of the replies, or of all of a plain text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from budwood.chat.loss_masks import Encoding, Renderer
from budwood.chat.messages import Example, MessageError
from budwood.generation import GenerateConfig
from budwood.generation.config import ChatPrompt, with_defaults
from budwood.io.atomic import write_text
from budwood.io.paths import StrPath
from budwood.tensors.random import keyed
from budwood.training.config import FinetuneConfig
from budwood.training.data.batching import micro_batches
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.layouts import ExampleParser
from budwood.training.data.sources import Source
from budwood.training.data.steps import Shard
from budwood.training.labels import LABELS_FILE, find_labels
from budwood.training.objectives.base import Loss, Objective, Prediction
from budwood.training.tool_calls import calls_of, describe_reply, served_prompt

_SPARE_TOKENS = 16  # a model may spell the right reply in more tokens than the tokenizer does


class SupervisedTuning(Objective[Example]):
    """The loss is the mean over a step's target tokens."""

    def __init__(self, model: StrPath, config: FinetuneConfig, now: datetime | None = None) -> None:
        super().__init__(model, config, now)
        self.parser = ExampleParser(config.columns, self.tokenizer.templates.format)
        self.renderer = Renderer(self.tokenizer, self.max_length)

    def prepare(self, train: Source[Example]) -> None:
        """Find the labels, if that is what the replies are."""
        examples = map(train.__getitem__, range(len(train)))
        self.labels = find_labels(e.messages[-1]["content"].strip() if e.replies else "" for e in examples)

    def encode(self, example: Example) -> Encoding:
        """An example's tokens, and which of them carry loss."""
        return self.renderer(example)

    def predict(self, rows: Sequence[EncodedRow[Example]], config: GenerateConfig) -> list[Prediction]:
        """Generate each last reply that begins within the length limit."""
        asked = [(row, self.renderer.prompt(row.example)) for row in rows if row.example.replies]
        asked = [(row, prompt) for row, prompt in asked if 0 < len(prompt) < self.max_length]
        longest = max((len(row.sequences[-1].targets) for row, _ in asked if row.sequences), default=0)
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

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Also write the labels, one on each line, for `--choices-file`."""
        super().save(folder, facts)
        if self.labels:
            write_text(folder / LABELS_FILE, "".join(f"{label}\n" for label in self.labels))

    def losses(self, shard: Shard[Example], step: int) -> Iterator[Loss]:
        """The summed cross-entropy of each micro-batch."""
        for part in micro_batches(shard.sequences, shard.batch_size, self.share_prefixes):
            targets = part.targets
            with keyed(self.config.seed, step, row_keys=part.row_keys):
                total = self.model.loss(part.batch(self.adapter), targets)
            yield Loss(total, len(targets), part.tokens)
