"""The settings of fine-tuning and evaluation. Each has the name of its command-line flag."""

import dataclasses
import difflib
import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from budwood.errors import DTypeError, InvalidArgumentError
from budwood.training.data.layouts import Columns

_LORA_SHAPE = ("rank", "alpha", "target_modules", "layers", "rslora", "dora")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How rows are read and rendered.

    Attributes:
        format: The file's format; by default, told from its name and first lines.
        sample_by: What makes one row of a plain text file.
        text_column: The column of plain text, if it is not `text`. The other four are alike.
        max_length: The most tokens of a row; by default 2,048, or the model's context if that is less.
        chat_template: Whether to use the model's, if it has one. Without, a completion follows its prompt.
    """

    format: Literal["auto", "jsonl", "json", "csv", "tsv", "text"] = "auto"
    sample_by: Literal["line", "paragraph"] = "line"
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    system_column: str | None = None
    max_length: int | None = None
    chat_template: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            choices = typing.get_args(field.type) if typing.get_origin(field.type) is Literal else None
            if choices and getattr(self, field.name) not in choices:
                raise InvalidArgumentError(
                    f"{field.name} must be one of {', '.join(choices)}; got {getattr(self, field.name)!r}"
                )
        self._check_integers(max_length=2)
        pair = self.prompt_column or self.completion_column
        if sum(map(bool, (self.text_column, self.messages_column, pair))) > 1:
            raise InvalidArgumentError(
                "name the columns of one layout only: text, messages, or prompt and completion"
            )

    @classmethod
    def from_keywords(cls, config: Self | None, keywords: Mapping[str, Any]) -> Self:
        """`config`, or the defaults, with the keywords laid over it."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                hint = "".join(
                    f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1)
                )
                raise DTypeError(f"there is no setting {name!r}{hint}")
        return cls(**keywords) if config is None else dataclasses.replace(config, **keywords)

    @property
    def columns(self) -> Columns:
        """The five column names together."""
        return Columns(
            self.text_column,
            self.prompt_column,
            self.completion_column,
            self.messages_column,
            self.system_column,
        )

    def _check_integers(self, **minimums: int) -> None:
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is None and getattr(type(self), name) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
                raise InvalidArgumentError(f"{name} must be a whole number, {minimum} or more; got {value!r}")
            object.__setattr__(self, name, int(value))  # NumPy's integers are not JSON

    def _check_reals(self, *names: str, positive: bool = False, below: float = math.inf) -> None:
        for name in names:
            value = getattr(self, name)
            if value is None and getattr(type(self), name) is None:
                continue
            if (
                not isinstance(value, numbers.Real)
                or not 0 <= float(value) < below
                or (positive and not value)
            ):
                bounds = ("above 0" if positive else "0 or more") + (
                    f", and below {below}" * (below < math.inf)
                )
                raise InvalidArgumentError(f"{name} must be a number, {bounds}; got {value!r}")
            object.__setattr__(self, name, float(value))


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(DataConfig):
    """Everything that `finetune` can be told; `budwood finetune --help` describes each setting."""

    # What is trained
    rank: int | None = None  # 8
    alpha: float | None = None  # twice the rank
    dropout: float = 0.0
    target_modules: str | Sequence[str] | None = None  # every linear layer but the head
    layers: str | Sequence[int] | None = None  # all
    rslora: bool = False
    dora: bool = False
    adapter: str | os.PathLike[str] | None = None
    full: bool = False
    weights: Literal["auto", "f32", "int8", "int4"] = "auto"
    # How
    lr: float | None = None  # 5e-4, or 5e-5 for full fine-tuning
    batch_size: int = 4
    accumulate: int = 1
    epochs: float | None = None
    steps: int | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = 0.0  # steps; below 1, a fraction of the run
    weight_decay: float = 0.0
    clip: float = 1.0
    shuffle: bool = True
    seed: int = 0
    # Validation and checkpoints
    eval_every: int = 100
    eval_rows: int = 500
    keep_best: bool = True
    save_every: int = 50
    stop_after: int | None = None
    resume: bool = False
    allow_changes: bool = False
    overwrite: bool = False
    plot: bool | None = None  # if the extra is installed
    # Resources, none of which changes the result
    checkpointing: bool = False
    threads: int | None = None
    workers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(rank=1, batch_size=1, accumulate=1, steps=1, stop_after=1, threads=1)
        self._check_integers(seed=0, eval_every=0, eval_rows=0, save_every=0, workers=0)
        self._check_reals("alpha", "lr", "epochs", positive=True)
        self._check_reals("warmup", "weight_decay", "clip")
        self._check_reals("dropout", below=1)
        if self.warmup > 1 and not self.warmup.is_integer():
            raise InvalidArgumentError(
                f"warmup must be whole steps, or a fraction below 1; got {self.warmup}"
            )
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgumentError("give --epochs or --steps, not both")
        if self.resume and self.overwrite:
            raise InvalidArgumentError(
                "--resume goes on with a run and --overwrite starts it again; give one. "
                "To resume with other data or settings, add --allow-changes"
            )
        if self.allow_changes and not self.resume:
            raise InvalidArgumentError("--allow-changes needs --resume")
        if self.full:
            self._refuse((*_LORA_SHAPE, "dropout", "adapter"), "--full trains the weights themselves")
            if self.weights in ("int8", "int4"):
                raise InvalidArgumentError(f"--full trains in f32; leave out --weights {self.weights}")
        elif self.adapter is not None:
            self._refuse(("target_modules", "layers"), "--adapter is continued in the layers that it has")

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise InvalidArgumentError(f"{reason}; leave out {flag(name)}")

    @property
    def peak_lr(self) -> float:
        """The learning rate after warm-up."""
        return self.lr or (5e-5 if self.full else 5e-4)

    @property
    def rows_per_step(self) -> int:
        """The rows behind one update, over all ranks."""
        return self.batch_size * self.accumulate


def flag(name: str) -> str:
    """A setting's spelling on the command line."""
    return "--" + name.replace("_", "-")
