"""Sampling from the model that is being trained.

The scheduler runs that very model, trainable adapter and all, so no weight is copied and none is stale.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from budwood.chat.loss_masks import Encoding, TokenRow
from budwood.generation import Completion, GenerateConfig
from budwood.generation.config import with_defaults
from budwood.generation.loop import EngineLoop
from budwood.tensors.random import derive_key
from budwood.training.answers import Prediction
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.prompts import Task, TaskParser
from budwood.training.objectives.base import Objective, Series


class OnPolicy(Objective[Task]):
    """An objective whose sequences are prompts, which the model completes as it trains."""

    parser_type = TaskParser
    parser: TaskParser

    def configure(self) -> None:
        """The settings of sampling decide the result too."""
        self.identity |= {name: getattr(self.config, name) for name in ("max_tokens", "temperature", "kv")}

    @cached_property
    def engine(self) -> EngineLoop:
        """It takes none of the model's own filters, which would make it another policy."""
        return self.make_engine(self.max_length, kv=self.config.kv, defaults=GenerateConfig())

    def encode(self, example: Task) -> Encoding:
        """The prompt's tokens."""
        return example.encode(self.renderer)

    def preview(self, row: EncodedRow[Task]) -> list[tuple[str, bool]]:
        """The prompt, and the place of the sample."""
        return [
            *super().preview(row),
            (f"the model's own reply, of up to {self.config.max_tokens:,} tokens", True),
        ]

    def for_reading(
        self,
        number: int,
        row: EncodedRow[Task],
        group: Sequence[Completion],
        columns: Mapping[str, list[Any]],
    ) -> list[dict[str, Any]]:
        """The lines of samples.jsonl, which has the first row of each step."""
        return [
            {"row": row.place, "prompt": row.example.prompt, "completion": sample.text}
            | {name: values[index] for name, values in columns.items() if index < len(values)}
            for index, sample in enumerate(group if number == 0 else ())
        ]

    def sample(
        self, rows: Sequence[EncodedRow[Task]], step: int, settings: GenerateConfig
    ) -> list[list[Completion]]:
        """Each row's samples, which depend on the weights, the seed, the step and that row alone."""
        engine, training = self.engine, self.model.training
        own = GenerateConfig(max_tokens=self.config.max_tokens, temperature=self.config.temperature)
        settings = with_defaults(settings, own)
        requests = [
            engine.scheduler.inputs.make_request(
                row.sequences[0].tokens,
                dataclasses.replace(settings, seed=derive_key(self.config.seed, step, row.index)),
                None,
                False,
            )
            for row in rows
        ]
        self.model.eval()
        try:
            found = engine.add(requests, stream=False).result()
        finally:
            self.model.train(training)
            engine.scheduler.clear_cache()  # the next update outdates every key and value
        size = settings.n or 1
        return [found[start : start + size] for start in range(0, len(found), size)]

    def predict(self, rows: Sequence[EncodedRow[Task]], config: GenerateConfig) -> list[Prediction]:
        """The greedy answers, beside the rows' own."""
        groups = self.sample(rows, 0, with_defaults(config, GenerateConfig(temperature=0)))
        return [
            Prediction(row.index, row.example.answer_text, answer.text.strip())
            for row, (answer,) in zip(rows, groups, strict=True)
        ]


def as_sequence(sample: Completion) -> TokenRow:
    """A sample after its prompt. Each token that it chose is a target, the end token too."""
    tokens = sample.prompt_token_ids + sample.token_ids
    return TokenRow(tokens, list(range(len(sample.prompt_token_ids), len(tokens))))


def length_figures(samples: Sequence[Completion]) -> dict[str, Series]:
    """The samples' lengths, under TRL's names."""
    lengths: list[float] = [len(sample.token_ids) for sample in samples]
    ended: list[float] = [len(sample.token_ids) for sample in samples if sample.finish_reason == "stop"]
    figures = {"completions/clipped_ratio": Series("mean", [s.finish_reason == "length" for s in samples])}
    for statistic in ("mean", "min", "max"):
        figures[f"completions/{statistic}_length"] = Series(statistic, lengths)
        figures[f"completions/{statistic}_terminated_length"] = Series(statistic, ended)
    return figures
