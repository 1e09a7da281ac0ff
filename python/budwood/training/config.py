"""The settings of fine-tuning. Each has the name of its command-line flag."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from budwood.checks import real_number, refusal, whole_number
from budwood.errors import InvalidArgumentError
from budwood.training.data.config import DataConfig, flag

_LORA_SHAPE = ("rank", "alpha", "target_modules", "layers", "rslora", "dora")
_PROMPTING = ("system", "prompt_template", "chat_template_kwargs", "messages_column", "system_column")
_SAMPLING = ("max_tokens", "kv")
_OWN_SETTINGS = {
    "dpo": ("beta", "loss_type", "sft_weight", "reference", "chosen_column", "rejected_column"),
    "grpo": ("beta", "reward", "reward_weights", "num_generations", "temperature", *_SAMPLING),
    "distill": ("beta", "teacher", "teacher_weights", "on_policy", "temperature", *_SAMPLING),
    "classify": ("label_column",),
    "embed": ("label_column",),
}

RewardChoice: TypeAlias = str | Callable[..., Any]


class Recipe(NamedTuple):
    """An objective's defaults.

    Attributes:
        lr: The peak rate for LoRA; `full_lr` and `full_warmup` are for training every weight.
        epochs: The passes over the data, but a small set is repeated towards `min_steps`.
        max_steps: Where a large set is left off.
    """

    lr: float = 5e-4
    full_lr: float = 5e-5
    full_warmup: float = 0.0
    batch_size: int = 4
    epochs: int = 1
    min_steps: int = 100
    max_steps: int | None = None


RECIPES = {
    "sft": Recipe(),
    "dpo": Recipe(lr=2e-4, full_lr=5e-6),
    "grpo": Recipe(lr=5e-4, full_lr=5e-6, max_steps=100),
    "distill": Recipe(),
    "classify": Recipe(lr=2e-3, full_lr=2e-4, full_warmup=0.1, batch_size=32, epochs=3),
    "embed": Recipe(full_lr=2e-5, batch_size=64),
}


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(DataConfig):
    """Everything that `finetune` can be told; `budwood finetune --help` describes each setting."""

    # What is trained
    objective: Literal["sft", "dpo", "grpo", "distill", "classify", "embed"] = "sft"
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
    compute: Literal["precise", "fast"] = "precise"
    # The objective's own
    beta: float | None = None  # 0.1 for dpo, 0 for grpo, 1 for distill
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    sft_weight: float = 0.0
    reference: str | os.PathLike[str] | None = None
    reward: RewardChoice | Sequence[RewardChoice] | None = None
    reward_weights: Sequence[float] | None = None
    num_generations: int = 8
    teacher: str | os.PathLike[str] | None = None
    teacher_weights: Literal["auto", "f32", "int8", "int4"] = "auto"
    on_policy: bool = True
    temperature: float = 1.0
    max_tokens: int = 256
    kv: Literal["f16", "f32"] = "f32"
    # How
    lr: float | None = None  # this, the batch and the length of the run default to the objective's recipe
    batch_size: int | None = None
    accumulate: int = 1
    epochs: float | None = None
    steps: int | None = None
    max_minutes: float | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float | None = None  # steps; below 1, a fraction of the run
    weight_decay: float = 0.0
    clip: float = 1.0
    shuffle: bool = True
    seed: int = 0
    # Validation and checkpoints
    valid_fraction: float | None = None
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
        if self.batch_size is None:
            object.__setattr__(self, "batch_size", self.recipe.batch_size)
        self._check(
            whole_number, "rank", "batch_size", "accumulate", "steps", "stop_after", "threads", least=1
        )
        self._check(whole_number, "seed", "eval_every", "eval_rows", "save_every", "workers", least=0)
        self._check(_positive, "alpha", "lr", "epochs", "max_minutes", "valid_fraction")
        if self.valid_fraction and self.valid_fraction >= 1:
            raise refusal("valid_fraction", "below 1", self.valid_fraction)
        self._check(real_number, "warmup", "weight_decay", "clip", "dropout", least=0)
        if self.dropout >= 1:
            raise refusal("dropout", "below 1", self.dropout)
        if self.warmup and self.warmup > 1 and not self.warmup.is_integer():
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
        self._check_objective()
        if self.full:
            self._refuse((*_LORA_SHAPE, "dropout", "adapter"), "--full trains the weights themselves")
            if self.weights in ("int8", "int4"):
                raise InvalidArgumentError(f"--full trains in f32; leave out --weights {self.weights}")
        elif self.adapter is not None:
            self._refuse(("target_modules", "layers"), "--adapter is continued in the layers that it has")

    @classmethod
    def from_keywords(cls, config: Self | None, keywords: Mapping[str, Any]) -> Self:
        """The keywords over `config` or the defaults. A default batch follows the objective."""
        if config and config.batch_size == config.recipe.batch_size:
            keywords = {"batch_size": None, **keywords}
        return super().from_keywords(config, keywords)

    def _check_objective(self) -> None:
        own = _OWN_SETTINGS.get(self.objective, ())
        others = [name for names in _OWN_SETTINGS.values() for name in names if name not in own]
        self._refuse(others, f"the objective {self.objective} has no such setting")
        if self.is_pooled:
            self._refuse(_PROMPTING, f"{self.objective} reads texts as they are")
        if not self.on_policy:
            self._refuse(_SAMPLING, "--no-on-policy samples nothing")
        self._check(real_number, "beta", "sft_weight", least=0)
        self._check(_positive, "temperature")
        self._check(whole_number, "max_tokens", least=1)
        self._check(whole_number, "num_generations", least=2, most=1 << 16)
        if self.objective == "dpo" and self.beta == 0:
            raise refusal("beta", "above 0", self.beta)
        if self.objective == "distill" and (self.beta or 0) > 1:
            raise refusal("beta", "from 0 (forward KL) to 1 (reverse KL)", self.beta)

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise InvalidArgumentError(f"{reason}; leave out {flag(name)}")

    @property
    def recipe(self) -> Recipe:
        """The objective's defaults."""
        return RECIPES[self.objective]

    @property
    def is_pooled(self) -> bool:
        """Whether the model gives one row for a whole text, and writes none."""
        return self.objective in ("classify", "embed")

    @property
    def samples(self) -> bool:
        """Whether the model writes the replies that it is trained on."""
        return self.objective in ("grpo", "distill") and self.on_policy

    @property
    def peak_lr(self) -> float:
        """The learning rate after warm-up."""
        return self.lr or (self.recipe.full_lr if self.full else self.recipe.lr)

    @property
    def warmup_length(self) -> float:
        """Steps of warm-up, or below 1 a fraction of the run."""
        return self.recipe.full_warmup * self.full if self.warmup is None else self.warmup

    @property
    def rows_per_batch(self) -> int:
        """The rows of one batch, over all ranks."""
        return self.batch_size or self.recipe.batch_size

    @property
    def rows_per_step(self) -> int:
        """The rows behind one update, over all ranks."""
        return self.rows_per_batch * self.accumulate


def _positive(name: str, value: object) -> float:
    if (number := real_number(name, value)) <= 0:
        raise refusal(name, "above 0", value)
    return number
