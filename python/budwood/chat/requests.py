"""From a conversation with its tools and options, to a prompt and the plan of its reply."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from budwood.chat.messages import MessageError, Messages, wrong_value
from budwood.chat.replies.formats import FORMATS
from budwood.chat.replies.plan import ReplyPlan
from budwood.chat.templates import ChatTemplates
from budwood.chat.thoughts import EMPTY_THOUGHT, THOUGHT_MARKS
from budwood.chat.tools import ToolUse, normalize_tools
from budwood.checks import whole_number
from budwood.errors import BudwoodError

# The most tokens of a thought. Few templates know of an effort, so the budget is what honours it.
EFFORT_BUDGETS = {
    "none": 0,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
    "high": None,
    "xhigh": None,
    "max": None,
}

_TAIL_CHARACTERS = 64


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a request says besides its messages.

    Attributes:
        tools: The functions that the model may call, in OpenAI's form.
        tool_choice: "auto", "none", "required", or the name of the one tool to call.
        parallel_tool_calls: Whether a reply may make several calls.
        reasoning_effort: One of `EFFORT_BUDGETS`. It has no effect on a model that does not reason.
        thinking_token_budget: The most tokens of a thought, in place of the effort's.
        variables: For the chat template.
    """

    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def render(self, templates: ChatTemplates, messages: Messages) -> tuple[str, ReplyPlan]:
        """The text of the prompt, and the rules for its reply."""
        tools, budget = normalize_tools(self.tools), self._budget()
        use = ToolUse.of(tools, self.tool_choice, self.parallel_tool_calls)
        style = templates.style(self.variables.get("chat_template"), bool(use.tools))
        if use.tools and style.format is None:
            problem = (
                "cannot be honoured: this model writes its calls in a format that Budwood does not know; "
                f"if it is one of {', '.join(FORMATS)}, name it as the reply format"
            )
            raise MessageError("tools", problem, unsupported=True)
        # A small model that sees tools tries to call them, so "none" hides them.
        variables: dict[str, Any] = {"tool_turns": True}
        if use.tools:
            variables["tools"] = [tool.to_dict() for tool in tools]
        if style.thought and (self.reasoning_effort or budget is not None):
            variables["enable_thinking"] = budget != 0
        text = self._text(templates, messages, variables | dict(self.variables), bool(style.thought))

        tail = text[-_TAIL_CHARACTERS:]
        known = [*THOUGHT_MARKS.items(), *filter(None, [style.thought])]
        opened = next((marks for marks in known if tail.rstrip().endswith(marks[0])), None)
        is_past = self.variables.get("continue_final_message") or any(
            match.end() == len(tail) for match in EMPTY_THOUGHT.finditer(tail)
        )
        thought = opened or (None if is_past else style.thought)
        return text, ReplyPlan(style.format if use.tools else None, use, thought, bool(opened), budget)

    def _budget(self) -> int | None:
        effort = self.reasoning_effort
        if effort is not None and not (isinstance(effort, str) and effort in EFFORT_BUDGETS):
            raise wrong_value("reasoning_effort", f"one of {', '.join(EFFORT_BUDGETS)}", effort)
        if self.thinking_token_budget is not None:
            return whole_number("thinking_token_budget", self.thinking_token_budget, least=0)
        return EFFORT_BUDGETS[effort] if effort else None

    def _text(
        self, templates: ChatTemplates, messages: Messages, variables: dict[str, Any], thinks: bool
    ) -> str:
        if thinks and self.reasoning_effort:
            # A template that reads the effort refuses all but its own few levels.
            for effort in (self.reasoning_effort, "high" if self._budget() != 0 else "low"):
                with suppress(BudwoodError):
                    asked: dict[str, Any] = {"reasoning_effort": effort, **variables}
                    return templates.render(messages, **asked)[0]
        return templates.render(messages, **variables)[0]


# The keywords of `LLM.chat`, and the fields of a request's body, that go by these names.
CHAT_OPTIONS = tuple(option.name for option in fields(ChatOptions) if option.name != "variables")
