"""The settings with which rows are read. Each has the name of its command-line flag."""

import dataclasses
import difflib
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from budwood import checks
from budwood.chat.prompt_format import PromptFormat
from budwood.errors import DTypeError, InvalidArgumentError
from budwood.io.tables.table import FormatName
from budwood.training.data.columns import NAMEABLE


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How rows are read and rendered.

    Attributes:
        format: The file's format; by default, told from its name and first lines.
        sample_by: What makes one row of a plain text file.
        text_column: The column of plain text, if it is not `text`. The others are alike.
        system, prompt_template, chat_template_kwargs: Those of `PromptFormat`, over what the model keeps.
        max_length: The most tokens of a row; by default 2,048, or the model's context if that is less.
        chat_template: Whether to use the model's, if it has one. Without, a completion follows its prompt.
    """

    format: FormatName = "auto"
    sample_by: Literal["line", "paragraph"] = "line"
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    system_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    label_column: str | None = None
    system: str | None = None
    prompt_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_length: int | None = None
    chat_template: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            choices = typing.get_args(field.type) if typing.get_origin(field.type) is Literal else None
            if choices:
                checks.one_of(field.name, getattr(self, field.name), choices)
        self._check(checks.whole_number, "max_length", least=2)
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
    def columns(self) -> dict[str, str]:
        """The columns that were named, by the part that each holds."""
        return {part: name for part in NAMEABLE if (name := getattr(self, f"{part}_column"))}

    def prompt_format(self, kept: PromptFormat) -> PromptFormat:
        """These settings, over those that a model or an adapter keeps."""
        format = kept.updated(self.system, self.prompt_template, self.chat_template_kwargs)
        columns = {**kept.columns, **self.columns} if self.columns.keys() & kept.columns else None
        return dataclasses.replace(
            format,
            chat_template=self.chat_template and kept.chat_template,
            columns=columns or self.columns or kept.columns,
        )

    def _check(self, check: Callable[..., object], *names: str, **bounds: float) -> None:
        """Replace each setting that is given by its checked value, since NumPy's numbers are not JSON."""
        for name in names:
            if getattr(self, name) is not None or getattr(type(self), name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name), **bounds))


def flag(name: str) -> str:
    """A setting's spelling on the command line."""
    return "--" + name.replace("_", "-")
