"""How a model was prompted in training. Its folder keeps that, so that it is prompted alike in use."""

import dataclasses
import json
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from budwood.chat.messages import Message, check_template_kwargs
from budwood.checks import refusal
from budwood.errors import BudwoodError, FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.atomic import write_json
from budwood.io.companions import PROMPT_FILE
from budwood.io.text import read_json_object

VERSION = 1


class PromptTemplate:
    """Text with columns' names in braces, such as "Route this: {text}". `{{` and `}}` are plain braces."""

    def __init__(self, source: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(source))
        except ValueError as error:
            raise InvalidArgumentError(
                f"the prompt template is malformed ({error}); write a plain brace as {{{{ or }}}}"
            ) from None
        self.columns = list(dict.fromkeys(name for _, name, _, _ in self._parts if name is not None))
        if not self.columns or any(name == "" or spec or how for _, name, spec, how in self._parts):
            raise InvalidArgumentError(
                'a prompt template names columns in braces, as in "Route this: {text}"; '
                "write a plain brace as {{ or }}"
            )

    def fill(self, cells: Mapping[str, str]) -> str:
        """The text, with each column's cell in its place."""
        return "".join(text + (cells[name] if name else "") for text, name, _, _ in self._parts)


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """What is added to a conversation before its chat template renders it.

    Attributes:
        system: The system prompt of a conversation that has none.
        prompt_template: With one column, it wraps each user message. With more, a table's reader fills it.
        chat_template_kwargs: Defaults for the chat template's variables.
        chat_template: False if a completion simply follows its prompt.
        columns: The columns that training read, by the part that each held.
    """

    system: str | None = None
    prompt_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template: bool = True
    columns: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("system", "prompt_template"):
            if not isinstance(getattr(self, name), str | None):
                raise refusal(name, "text", getattr(self, name))
        if not isinstance(self.chat_template, bool):
            raise refusal("chat_template", "true or false", self.chat_template)
        if not isinstance(self.columns, Mapping) or not all(type(c) is str for c in self.columns.values()):
            raise refusal("columns", "a mapping of names", self.columns)
        object.__setattr__(self, "chat_template_kwargs", check_template_kwargs(self.chat_template_kwargs))
        _ = self.template

    @classmethod
    def load(cls, folder: Path, default: Self | None = None) -> Self:
        """What a folder keeps. Most keep nothing."""
        if not (path := folder / PROMPT_FILE).is_file():
            return default or cls()
        fields = read_json_object(path)
        if (version := fields.pop("version", None)) != VERSION:
            raise UnsupportedError(f"{path} has version {version!r:.20}; this Budwood reads {VERSION}")
        try:
            return cls(**fields)
        except (BudwoodError, TypeError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None

    def save(self, folder: Path) -> None:
        """Write what `load` reads."""
        write_json(folder / PROMPT_FILE, {"version": VERSION, **dataclasses.asdict(self)})

    def updated(
        self,
        system: str | None = None,
        prompt_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """With what is given in place of what was kept. An empty text removes it, and variables add up.

        Where none was kept, an empty system prompt is sent as one, which silences the template's own.
        """
        variables = check_template_kwargs(chat_template_kwargs)
        try:
            json.dumps(variables, allow_nan=False)
        except (TypeError, ValueError):
            raise refusal("chat_template_kwargs", "plain JSON values", variables) from None
        return dataclasses.replace(
            self,
            system=self.system if system is None else None if self.system and not system else system,
            prompt_template=self.prompt_template if prompt_template is None else prompt_template or None,
            chat_template_kwargs={**self.chat_template_kwargs, **variables},
        )

    @property
    def template(self) -> PromptTemplate | None:
        """The prompt template, parsed."""
        return PromptTemplate(self.prompt_template) if self.prompt_template else None

    def apply(self, messages: list[Message]) -> list[Message]:
        """Normalised messages, as the chat template gets them."""
        if (template := self.template) and len(template.columns) == 1:
            messages = [
                m | {"content": template.fill({template.columns[0]: m["content"]})}
                if m["role"] == "user"
                else m
                for m in messages
            ]
        if self.system is not None and not any(message["role"] == "system" for message in messages):
            return [{"role": "system", "content": self.system}, *messages]
        return messages
