"""The contract between an objective and the training loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple

from budwood import _core
from budwood.errors import InvalidArgumentError
from budwood.io.hub import find_model
from budwood.io.paths import StrPath
from budwood.io.tables import Split, find_split
from budwood.lora.adapter import Adapter
from budwood.models import CausalLM, Tokenizer, load_model
from budwood.models.architectures import build
from budwood.models.config import read_config
from budwood.models.loading.weights import WeightFormat
from budwood.tensors import Tensor
from budwood.training.adapters import add_adapter, continue_adapter, save_adapter
from budwood.training.config import FinetuneConfig
from budwood.training.data.columns import E, RowParser
from budwood.training.data.corpus import Corpus, Encoding
from budwood.training.data.sources import Data, open_source
from budwood.training.data.steps import Shard

DEFAULT_MAX_LENGTH = 2048


class Loss(NamedTuple):
    """One micro-batch's part of a step's loss, which is the sum of all totals over the sum of all counts."""

    total: Tensor
    count: int
    tokens: int  # all that it read, for the speed


class Objective(ABC, Generic[E]):
    """One way to train or measure a model. Making one reads no weights.

    Attributes:
        parser: Makes an example of a row.
        model: What `load` loaded.
        identity: What decides the result, besides the loop's settings, the data and the model.
        adapter: A frozen adapter that is measured with the model, where no adapter is being trained.
    """

    parser: RowParser[E]
    model: CausalLM

    def __init__(self, model: StrPath, config: FinetuneConfig) -> None:
        self.name = os.fspath(model)
        self.folder = folder = find_model(model)
        self.config = config
        self.tokenizer = Tokenizer(folder)
        self.adapter: _core.Adapter | None = None
        self.identity: dict[str, Any] = {}
        context = build(read_config(folder / "config.json"), folder).context_length
        self.max_length = config.max_length or min(DEFAULT_MAX_LENGTH, context)
        if self.max_length > context:
            raise InvalidArgumentError(
                f"--max-length is {self.max_length:,}, but the model reads at most {context:,} tokens"
            )
        self.share_prefixes = not config.dropout  # with dropout, each row's prefix has its own mask

    @abstractmethod
    def encode(self, example: E) -> Encoding:
        """An example's tokens. Worker threads call this, ahead of the step."""

    @abstractmethod
    def losses(self, shard: Shard[E], step: int) -> Iterator[Loss]:
        """A rank's losses, a micro-batch at a time: each is differentiated and freed before the next.

        Random numbers must follow from the seed and `step`, which is 0 in evaluation. The caller may leave
        off after any loss, so collectives belong before the first.
        """

    def load(self, weights: WeightFormat) -> None:
        """Read the weights."""
        self.model = load_model(self.folder, weights, trainable=self.config.full)

    def make_trainable(self, start: Adapter | None) -> None:
        """Unless every weight is trained, attach a new adapter or a copy of `start`."""
        self.model.checkpointing = self.config.checkpointing
        if start:
            self.identity |= continue_adapter(self.model, self.config, start)
        elif not self.config.full:
            self.identity |= add_adapter(self.model, self.config)

    def save(self, folder: Path, facts: Mapping[str, object]) -> None:
        """Write the adapter or the model into an empty folder, with the facts of its training."""
        if self.config.full:
            self.model.save_pretrained(folder)
        else:
            save_adapter(self.model, folder, self.name, self.config.dropout, facts)

    def open(self, data: Data, *splits: Split) -> Corpus[E]:
        """Check and survey rows, a file, or a folder's file for the first of `splits` that it has."""
        return Corpus(
            open_source(data, self.config, *splits, parser=self.parser), self.encode, self.max_length
        )

    def open_corpora(self, data: Data, valid: Data | None) -> tuple[Corpus[E], Corpus[E] | None]:
        """The training rows, and the validation rows that are named or lie beside them in a folder."""
        train = self.open(data, "train")
        if valid is None and isinstance(data, str | os.PathLike):
            valid = find_split(data, "valid")
        return train, None if valid is None else self.open(valid, "valid")
