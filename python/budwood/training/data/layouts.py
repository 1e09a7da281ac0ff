"""The layouts in which people keep texts and conversations, and the one form that they are brought to."""

import json
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from budwood.chat.messages import Example, Message, MessageError, check_template_kwargs, normalize_messages
from budwood.errors import FormatError, InvalidArgumentError
from budwood.io.tables.cells import is_nan
from budwood.io.text import parse_json
from budwood.training.data.columns import Cells, Layout, RowParser

CONTEXT = ("system", "tools", "chat_template_kwargs")  # the optional parts of any conversation
_MESSAGE_LIST = re.compile(r'\s*\[\s*\{\s*["\']')
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class ExampleParser(RowParser[Example]):
    """Reads plain text, and conversations with their replies."""

    layouts = (
        Layout(("messages",), CONTEXT),
        Layout(("conversations",), CONTEXT),
        Layout(("prompt", "completion"), CONTEXT),
        Layout(("instruction", "output"), (*CONTEXT, "input", "history")),
        Layout(("text",)),  # last, since Alpaca files often have this column too
    )

    def build(self, cells: Cells) -> Example:
        """The example in a row."""
        part = next(iter(cells.columns))
        if part == "text":
            return Example(cells.text(part))
        if part == "prompt":
            return conversation(cells, turns(cells, part, "user"), turns(cells, "completion", "assistant"))
        return conversation(cells, [], _alpaca(cells) if part == "instruction" else messages(cells, part))

    def serialize(self, example: Example) -> str:
        """What identifies an example, however it was written down."""
        parts = [example.text, repr(example.replies), json.dumps(example.tools) if example.tools else ""]
        if example.chat_template_kwargs:
            parts.append(json.dumps(example.chat_template_kwargs))
        for message in example.messages:
            parts += message.values() if len(message) == 2 else [json.dumps(message, ensure_ascii=False)]
        return "\0".join(parts)

    def shape(self, example: Example) -> Hashable:
        """The order of the roles."""
        return tuple([message["role"] for message in example.messages]) if example.replies else None


def conversation(cells: Cells, context: list[Message], rest: list[Message]) -> Example:
    """A row's conversation, with its system prompt and tools. No turn of `context` carries loss."""
    if not any(message["role"] == "assistant" for message in rest):
        raise FormatError("the conversation has no assistant turn, so there is nothing to learn from it")
    example = in_context(cells, context + rest)
    whole = example.messages
    if not all(message.get("train", True) in (True, False) for message in whole):
        raise FormatError("a message's `train` must be true or false")
    weights = [message.pop("weight", 1) if message.pop("train", True) else 0 for message in whole]
    if not all(weight in (0, 1) for weight in weights):
        raise FormatError("the weight of a message must be 0 (no loss) or 1")
    replies = tuple(
        index
        for index, message in enumerate(rest, len(whole) - len(rest))
        if message["role"] == "assistant"
        and weights[index]
        and (message["content"].strip() or message.get("tool_calls"))
    )
    return example._replace(messages=whole[: replies[-1] + 1] if replies else whole, replies=replies)


def in_context(cells: Cells, said: list[Message]) -> Example:
    """Messages with a row's system prompt, tools and template variables. None of them carries loss."""
    system = cells.text("system", optional=True)
    if system and not any(message["role"] == "system" for message in said):
        said = [{"role": "system", "content": system}, *said]
    tools = cells.items("tools") if cells.get("tools") else None
    return Example("", tuple(said), (), tools, _variables(cells))


def _variables(cells: Cells) -> dict[str, Any] | None:
    given = cells.get("chat_template_kwargs") or None
    if isinstance(given, str):
        given = parse_json(given, "chat_template_kwargs")
    try:
        return check_template_kwargs(given) or None
    except InvalidArgumentError as error:
        raise FormatError(str(error)) from None


def turns(cells: Cells, part: str, role: str) -> list[Message]:
    """A part that is a list of messages, or the text of one."""
    if _holds_parts(parts := cells.get(part)):
        return normalized([{"role": role, "content": parts}], cells.columns[part])
    return _as_messages(cells, part) or [{"role": role, "content": cells.text(part)}]


def is_conversation(cells: Cells, part: str) -> bool:
    """Whether a part is a list of messages, rather than text."""
    return bool(_as_messages(cells, part))


def _holds_parts(value: Any) -> bool:
    """Whether it is one message's content, as a list such as [{"type": "text", "text": ...}]."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "type" in first and first.keys().isdisjoint(("role", *_SHAREGPT_KEYS))


def _as_messages(cells: Cells, part: str) -> list[Message] | None:
    value = cells.get(part)
    if isinstance(value, list) and value and isinstance(value[0], dict) and not _holds_parts(value):
        return messages(cells, part)
    if isinstance(value, str) and _MESSAGE_LIST.match(value):
        with suppress(FormatError):  # otherwise it is JSON for the model to read or write
            return messages(cells, part)
    return None


def messages(cells: Cells, part: str) -> list[Message]:
    """A part that is a list of messages."""
    items = [_standard_keys(item) if isinstance(item, dict) else item for item in cells.items(part)]
    return normalized(items, cells.columns[part])


def normalized(items: list[Any], name: str) -> list[Message]:
    """A row's messages in the one form that templates get."""
    try:
        return normalize_messages(items, name)
    except MessageError as error:
        raise FormatError(str(error)) from None


def _standard_keys(message: dict[Any, Any]) -> Message:
    fields = {
        str(key).lower(): value for key, value in message.items() if value is not None and not is_nan(value)
    }
    for theirs, standard in _SHAREGPT_KEYS.items():
        fields.setdefault(standard, fields.pop(theirs, None))
    return dict(sorted(fields.items()))


def alpaca_request(cells: Cells) -> str:
    """The instruction, and after it the input."""
    return "\n\n".join(filter(None, (cells.text("instruction"), cells.text("input", optional=True))))


def _alpaca(cells: Cells) -> list[Message]:
    request, found = alpaca_request(cells), []
    for pair in (*(cells.items("history") if cells.get("history") else ()), [request, cells.text("output")]):
        if not (isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise FormatError("`history` must be a list of [request, reply] pairs")
        found += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return found
