"""The contract between an objective and the training loop."""

import dataclasses
import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias

from budwood import _core
from budwood.chat.loss_masks import Encoding, Renderer, TokenRow
from budwood.errors import InvalidArgumentError
from budwood.generation import BatchScheduler, GenerateConfig, SchedulerLimits
from budwood.generation.engine.runner import BoundAdapter
from budwood.generation.loop import EngineLoop
from budwood.io.atomic import write_text
from budwood.io.companions import LABELS_FILE, copy_companions
from budwood.io.paths import StrPath
from budwood.io.tables import Split, find_split
from budwood.io.text import read_text
from budwood.lora.adapter import Adapter
from budwood.models import CausalLM, load_model
from budwood.models.adapters import bind_adapter
from budwood.models.architectures import build
from budwood.models.base import PreTrainedModel
from budwood.models.config import read_config, save_end_tokens
from budwood.models.loading.weights import WeightFormat
from budwood.models.replacing import share_weights
from budwood.mpi import Ranks
from budwood.progress import ProgressDisplay
from budwood.tensors import Tensor
from budwood.training.adapters import add_adapter, choose_layers, continue_adapter, save_adapter
from budwood.training.answers import Judgement, Prediction, judge_answers
from budwood.training.config import FinetuneConfig
from budwood.training.data.columns import E, RowParser
from budwood.training.data.corpus import Corpus, EncodedRow
from budwood.training.data.sources import Data, Source, open_files, open_source
from budwood.training.data.steps import Shard
from budwood.training.objectives.policy import SecondModel, find_parts

Metrics: TypeAlias = Mapping[str, tuple[float, float]]  # each is a sum, and the count that makes it a mean

DEFAULT_MAX_LENGTH = 2048


class Series(NamedTuple):
    """Values that are gathered over a step and its ranks, and the statistic that is reported of them."""

    statistic: Literal["mean", "min", "max", "std"]
    values: list[float]


@dataclasses.dataclass(frozen=True)
class Loss:
    """One micro-batch's part of a step's loss, which is the sum of all totals over the sum of all counts."""

    total: Tensor
    count: int
    tokens: int  # all that it read, for the speed
    metrics: Metrics = dataclasses.field(default_factory=dict)
    series: Mapping[str, Series] = dataclasses.field(default_factory=dict)
    samples: Sequence[dict[str, Any]] = ()  # for samples.jsonl


class Objective(ABC, Generic[E]):
    """One way to train or measure a model. Making one reads no weights.

    Attributes:
        parser: Makes an example of a row. It is a `parser_type`.
        renderer: Makes tokens of a conversation.
        model: What `load` loaded.
        identity: What decides the result, besides the loop's settings, the data and the model.
        labels: Every answer, if they are few.
        start: The adapter that is measured, or trained further.
        adapter: Its frozen form, once it is to be measured.
        second_models: A teacher or a reference that it reads too.
        empty_rows: What is said of the rows that have no sequence though they fit the length limit.
        headline: The metric that is shown beside the validation loss, and plotted.
        rows_measured_together: By one rank. Where rows are each other's negatives, it decides the loss.
    """

    parser_type: type[RowParser[E]]
    model: CausalLM
    empty_rows: ClassVar[str] = "empty"
    headline: ClassVar[str | None] = None
    rows_measured_together = 16

    def __init__(
        self, model: StrPath, config: FinetuneConfig, now: datetime | None = None, ranks: Ranks | None = None
    ) -> None:
        """`now` is the time that a chat template prints."""
        self.name, self.folder, self.start, tokenizer = find_parts(model, config.adapter, whole=config.full)
        self.config = config
        self.ranks = ranks or Ranks()
        format = config.prompt_format(tokenizer.templates.format)
        format = dataclasses.replace(
            format, chat_template=format.chat_template and tokenizer.has_chat_template
        )
        self.tokenizer = tokenizer.with_templates(format=format, now=now)
        self.adapter: _core.Adapter | None = None
        self.identity: dict[str, Any] = {}
        self.second_models: list[SecondModel] = []
        kept = tokenizer.folder / LABELS_FILE
        self.labels = read_text(kept).splitlines() if kept.is_file() else None
        outline = self.outline()
        if not (config.full or self.start):
            choose_layers(outline, config)
        context = outline.context_length
        self.max_length = config.max_length or min(DEFAULT_MAX_LENGTH, context)
        if self.max_length > context:
            raise InvalidArgumentError(
                f"--max-length is {self.max_length:,}, but the model reads at most {context:,} tokens"
            )
        self.share_prefixes = not config.dropout  # with dropout, each row's prefix has its own mask
        self.parser = self.parser_type(config.columns, format)
        self.renderer = Renderer(self.tokenizer, self.max_length)
        self.configure()

    def configure(self) -> None:
        """Take up the objective's own settings, and add them to `identity`."""

    def outline(self) -> PreTrainedModel:
        """The model, with placeholders for its weights."""
        return build(read_config(self.folder / "config.json"), self.folder)

    @abstractmethod
    def encode(self, example: E) -> Encoding:
        """An example's tokens. Worker threads call this, ahead of the step."""

    @abstractmethod
    def losses(self, shard: Shard[E], step: int) -> Iterator[Loss]:
        """A rank's losses, a micro-batch at a time: each is differentiated and freed before the next.

        Random numbers must follow from the seed and `step`, which is 0 in evaluation. The caller may leave
        off after any loss, so collectives belong before the first.
        """

    def preview(self, row: EncodedRow[E]) -> list[tuple[str, bool]]:
        """What a dry run shows of a row."""
        return self.pieces(row.sequences[0])

    def pieces(self, sequence: TokenRow) -> list[tuple[str, bool]]:
        """A sequence as runs of text, each with whether it carries loss."""
        targets, spell = set(sequence.targets), self.tokenizer.token_bytes
        runs = itertools.groupby(enumerate(sequence.tokens), key=lambda item: item[0] in targets)
        return [
            (b"".join(spell(token) for _, token in run).decode(errors="replace"), has_loss)
            for has_loss, run in runs
        ]

    @abstractmethod
    def predict(self, rows: Sequence[EncodedRow[E]], config: GenerateConfig) -> list[Prediction]:
        """The model's answers to some rows, each of which has a sequence."""

    def judge(self, found: list[Prediction], config: GenerateConfig) -> Judgement:
        """Compare the answers to all the rows with those that were expected."""
        return judge_answers(found, config.choices or self.labels)

    def further_metrics(
        self, corpus: Corpus[E], max_tokens: int | None, progress: ProgressDisplay
    ) -> dict[str, float]:
        """What `evaluate` measures besides the losses, and validation does not."""
        return {}

    @cached_property
    def engine(self) -> EngineLoop:
        """Generates with the loaded model and `adapter`."""
        return self.make_engine()

    def make_engine(self, max_length: int | None = None, **options: Any) -> EngineLoop:
        """A loop for any number of requests. The options are `BatchScheduler`'s."""
        model, tokenizer = self.model, self.tokenizer
        if self.adapter is not None:
            options["adapters"] = {None: BoundAdapter(self.adapter, "start", model, tokenizer)}
        limits = SchedulerLimits(max_queued=sys.maxsize, max_sequence_length=max_length)
        return EngineLoop(BatchScheduler(model, limits, tokenizer=tokenizer, **options))

    def load(self, weights: WeightFormat) -> None:
        """Read the weights."""
        self.model = load_model(self.folder, weights, trainable=self.config.full, compute=self.config.compute)

    def start_changes(self) -> Adapter | None:
        """What `start` does to the loaded model."""
        return self.start

    def apply_start(self) -> None:
        """Have the loaded model run with `start`, frozen."""
        if (changes := self.start_changes()) and changes.modules:
            self.model, self.adapter = bind_adapter(self.model, changes)
            vars(self).pop("engine", None)

    def make_trainable(self) -> None:
        """Unless every weight is trained, attach a new adapter or a copy of `start`."""
        self.model.checkpointing = self.config.checkpointing
        if changes := self.start_changes():
            self.identity |= continue_adapter(self.model, self.config, changes)
        elif not self.config.full:
            self.identity |= add_adapter(self.model, self.config)

    def starting_model(self) -> CausalLM:
        """Before `make_trainable`: a model that stays as training finds it, on the same frozen weights."""
        twin = share_weights(self.model)
        if self.start:
            continue_adapter(twin, self.config, self.start)
        return twin.eval()

    def before_training(self, corpora: Sequence[Corpus[E]], progress: ProgressDisplay) -> None:
        """Take what is needed of the weights before a checkpoint or a step changes them."""

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Write the adapter or the model into an empty folder, with the facts of its training."""
        if self.config.full:
            self.save_model(folder)
        else:
            save_adapter(self.model, folder, self.name, self.config.dropout, facts)
            copy_companions(self.folder, folder)
            copy_companions(self.tokenizer.folder, folder)
        if self.tokenizer.templates.format.chat_template and not self.model.pooled_head:
            save_end_tokens(self.folder, folder, self.tokenizer.stop_token_ids)
        (folder / LABELS_FILE).unlink(missing_ok=True)  # an earlier run's
        if self.labels:
            write_text(folder / LABELS_FILE, "".join(f"{label}\n" for label in self.labels))
        self.tokenizer.templates.format.save(folder)

    def save_model(self, folder: Path) -> None:
        """Write every weight, and the files that a model has beside them."""
        self.model.save_pretrained(folder)

    def open(self, data: Data, *splits: Split, max_rows: int | None = None) -> Corpus[E]:
        """Check and survey rows, a file, or a folder's file for the first of `splits` that it has."""
        return self.corpus(open_source(data, self.config, *splits, parser=self.parser).thinned(max_rows))

    def open_corpora(self, data: Data, valid: Data | None) -> tuple[Corpus[E], Corpus[E] | None]:
        """The training rows, and the validation rows that are named or lie beside them in a folder."""
        source = open_source(data, self.config, "train", parser=self.parser)
        held = None if valid is None else open_source(valid, self.config, "valid", parser=self.parser)
        if self.config.valid_fraction:
            if held:
                raise InvalidArgumentError("give --valid or --valid-fraction, not both")
            source, held = source.split(self.config.valid_fraction, self.config.seed)
        elif not held and isinstance(data, str | os.PathLike) and (files := find_split(data, "valid")):
            held = open_files(files, self.config, self.parser)
        self.prepare(source)
        return self.corpus(source), self.corpus(held) if held else None

    def corpus(self, source: Source[E]) -> Corpus[E]:
        """A source's rows, as this objective encodes them."""
        return Corpus(source, self.encode, self.max_length, self.empty_rows)

    def prepare(self, train: Source[E]) -> None:
        """Learn what must be known of the training rows before any is encoded, such as their labels."""
        self.labels = None
