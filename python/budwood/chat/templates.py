"""A model's chat templates, with the options of transformers' `apply_chat_template`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from budwood.chat.messages import Messages
from budwood.errors import InvalidArgumentError, UnsupportedError

Span = tuple[int, int]

_CONTINUE = "\ue000continue\ue000 "  # the space shows whether the template trims a message


@dataclass(frozen=True)
class ChatTemplates:
    """Jinja sources by name, and the special tokens by role ("bos_token", ...), which they may print."""

    sources: Mapping[str, str]
    named_tokens: Mapping[str, str]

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

    def render(self, messages: Messages, add_generation_prompt: bool = True, **options: Any) -> str:
        """The conversation as the template writes it."""
        if not options.pop("continue_final_message", False):
            return self.render_with_spans(messages, add_generation_prompt, **options)[0]
        self.render(messages, False, **options)  # refuses malformed messages
        *earlier, last = messages
        if not isinstance(last.get("content"), str):
            raise InvalidArgumentError("continue_final_message needs a last message whose content is text")
        text = self.render([*earlier, {**last, "content": last["content"] + _CONTINUE}], False, **options)
        before, marker, after = text.rpartition(_CONTINUE.rstrip())
        if not marker:
            raise InvalidArgumentError("the chat template drops the last message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()

    def render_with_spans(
        self, messages: Messages, add_generation_prompt: bool = False, **options: Any
    ) -> tuple[str, list[Span]]:
        """The text, and the spans inside `{% generation %}` tags."""
        from budwood.chat.sandbox import render  # jinja2 is slow to import

        source = self.source(options.pop("chat_template", None), options.get("tools") is not None)
        variables = {**self.named_tokens, **options, "add_generation_prompt": add_generation_prompt}
        return render(source, messages, variables)
