"""A model's chat templates, with the options of transformers' `apply_chat_template`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from budwood.chat.messages import Message, Messages, normalize_messages
from budwood.chat.prompt_format import PromptFormat
from budwood.chat.replies.style import ReplyStyle, reply_style
from budwood.chat.tool_turns import with_tool_turns
from budwood.errors import InvalidArgumentError, UnsupportedError

Span = tuple[int, int]

_CONTINUE = "\ue000continue\ue000 "  # the space shows whether the template trims a message


@dataclass(frozen=True)
class ChatTemplates:
    """All that decides the text of a conversation.

    Attributes:
        sources: Jinja, by name.
        named_tokens: The special tokens by role ("bos_token", ...), which a template may print.
        format: What is added to every conversation.
        now: The time that a template prints, if that is not to be the present.
        response_template: The checkpoint's own description of its replies, as JSON.
        reply_format: The name of the format of its tool calls, in place of what its files tell.
    """

    sources: Mapping[str, str]
    named_tokens: Mapping[str, str]
    format: PromptFormat = field(default_factory=PromptFormat)
    now: datetime | None = None
    response_template: str | None = None
    reply_format: str | None = None

    def source(self, choice: str | None = None, has_tools: bool = False) -> str:
        """The Jinja that `choice` names or is; by default the model's usual one, or its one for tools."""
        if choice is None:
            choice = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if not isinstance(choice, str):
            raise InvalidArgumentError("chat_template must be a template's name or its source")
        if choice in self.sources:
            return self.sources[choice]
        if "{" in choice:
            return choice
        if not self.sources:
            raise UnsupportedError(
                "this model has no chat template; give it a plain prompt, or use an instruction-tuned model"
            )
        raise InvalidArgumentError(
            f"this model has no chat template called {choice!r}; pass one of {sorted(self.sources)} "
            "as chat_template"
        )

    def style(self, choice: str | None = None, has_tools: bool = False) -> ReplyStyle:
        """How the model writes its replies under the template that `source` gives."""
        is_plain = choice is None and not self.format.chat_template
        source = "" if is_plain else self.source(choice, has_tools)
        return reply_style(source, self.response_template, self.reply_format)

    def render(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        tool_turns: bool = False,
        **variables: Any,
    ) -> tuple[str, list[Span]]:
        """The conversation as the template writes it, and the spans inside `{% generation %}` tags.

        With `tool_turns`, any tools, calls and results that the template would leave out go into the turns.
        """
        from budwood.chat.sandbox import render  # jinja2 is slow to import

        turns = self.format.apply(normalize_messages(messages, any_role=True, lenient=True))
        tools = variables.get("tools")
        if tool_turns:
            turns = with_tool_turns(turns, tools, self.style(chat_template, tools is not None))
        if not self.format.chat_template and chat_template is None:
            return _plain(turns), []
        source = self.source(chat_template, tools is not None)
        if continue_final_message:
            turns[-1]["content"] += _CONTINUE
            add_generation_prompt = False
        defaults: dict[str, Any] = {
            "tools": None,
            "documents": None,
            "strftime_now": (self.now or datetime.now()).strftime,
            **self.named_tokens,
            **self.format.chat_template_kwargs,
        }
        text, spans = render(
            source, defaults | variables | {"messages": turns, "add_generation_prompt": add_generation_prompt}
        )
        return _before_marker(text) if continue_final_message else text, spans


def _plain(turns: list[Message]) -> str:
    """With no template, a reply follows its prompt directly."""
    reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
    if [turn["role"] for turn in turns] not in (["user"], ["system", "user"]):
        raise UnsupportedError(
            "a conversation of several turns needs a chat template; use a model that has one, "
            "or write the rows as `prompt` and `completion`, or as `text`"
        )
    return "\n\n".join(filter(None, (turn["content"] for turn in turns))) + reply


def _before_marker(text: str) -> str:
    before, marker, after = text.rpartition(_CONTINUE.rstrip())
    if not marker:
        raise InvalidArgumentError("the chat template drops the last message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
