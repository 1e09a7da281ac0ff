"""Rows that hold a prompt for the model to complete, and perhaps what its reply is judged by."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from budwood.chat.loss_masks import Encoding, Renderer, TokenRow
from budwood.chat.messages import Example, Message
from budwood.errors import FormatError
from budwood.training.data.columns import Cells, Layout, RowParser
from budwood.training.data.layouts import (
    CONTEXT,
    alpaca_request,
    in_context,
    is_conversation,
    messages,
    turns,
)

_ANSWERS = ("completion", "answer", "solution", "output")  # by precedence


class Task(NamedTuple):
    """A prompt, with the rest of its row.

    Attributes:
        conversation: What the model is asked. It has no replies.
        prompt: The same as the row gives it: text, or messages.
        answer: The row's own reply, as text or as a message, or None.
        columns: Every other cell.
    """

    conversation: Example
    prompt: str | list[Message]
    answer: Any
    columns: dict[str, Any]

    @property
    def answer_text(self) -> str:
        """The answer, if there is one, without outer white space."""
        return "" if self.answer is None else text_of(self.answer).strip()

    def encode(self, renderer: Renderer) -> Encoding:
        """The prompt's tokens, unless it is blank or they leave no room for a reply."""
        if isinstance(self.prompt, str) and not self.prompt.strip():
            return Encoding([])
        tokens = renderer.prompt(self.conversation, None)
        cut = len(tokens) >= renderer.max_length
        return Encoding([TokenRow(tokens, [])] if tokens and not cut else [], cut)


class TaskParser(RowParser[Task]):
    """Reads prompts. A conversation's last reply is its answer. `check` may refuse a task."""

    layouts = (
        Layout(("prompt",), (*CONTEXT, *_ANSWERS)),
        Layout(("messages",), (*CONTEXT, *_ANSWERS)),
        Layout(("conversations",), (*CONTEXT, *_ANSWERS)),
        Layout(("instruction",), (*CONTEXT, *_ANSWERS, "input")),
    )
    check: Callable[[Task], None] | None = None

    def build(self, cells: Cells) -> Task:
        """The task in a row."""
        part = next(iter(cells.columns))
        if part == "instruction":
            asked = [{"role": "user", "content": alpaca_request(cells)}]
        else:
            asked = turns(cells, part, "user") if part == "prompt" else messages(cells, part)
        answer = next((cells.get(name) for name in _ANSWERS if cells.get(name) not in (None, "")), None)
        if asked[-1]["role"] == "assistant":
            reply = asked.pop()
            answer = [reply] if answer is None else answer
        if not asked:
            raise FormatError("the conversation has a reply, and no prompt before it")
        as_text = part == "instruction" or (part == "prompt" and not is_conversation(cells, part))
        columns = {name: value for name, value in cells.row.items() if name != cells.columns[part]}
        if part != "prompt":
            columns[cells.columns[part]] = cells.get(part)
        task = Task(in_context(cells, asked), asked[0]["content"] if as_text else asked, answer, columns)
        if self.check:
            self.check(task)
            self.unused.clear()  # the columns are a reward's to use
        return task

    def shape(self, example: Task) -> Hashable:
        """The order of the roles."""
        return tuple(message["role"] for message in example.conversation.messages)


def text_of(reply: Any) -> str:
    """The text of a reply that may be a list of messages, or a number."""
    if isinstance(reply, list) and reply and isinstance(reply[-1], dict) and "role" in reply[-1]:
        return str(reply[-1].get("content") or "")
    return str(reply)
