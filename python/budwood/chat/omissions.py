"""Finding the parts of a conversation that its chat template leaves out."""

import itertools
from collections.abc import Callable, Iterator

from budwood.chat.messages import Example
from budwood.errors import BudwoodError

_CONTENT_KINDS = {"system": "a system prompt", "tool": "a tool's result"}


def find_omissions(example: Example, texts: list[str], prompt: Callable[[Example], str]) -> frozenset[str]:
    """The kinds of part that none of the rendered `texts` holds. `prompt` renders all but the last turn."""
    whole = _without_space("".join(texts))
    omitted = set()
    for kind, text, index in _parts(example):
        if kind in omitted or _without_space(text) in whole:
            continue
        if index is None or not _prints(example, index, prompt, unused_mark(whole)):  # it may only be escaped
            omitted.add(kind)
    return frozenset(omitted)


def unused_mark(text: str) -> str:
    """A character of Unicode's private area that the text lacks."""
    return next(mark for mark in map(chr, itertools.count(0xE000)) if mark not in text)


def _parts(example: Example) -> Iterator[tuple[str, str, int | None]]:
    """Each part's kind and text, and the message whose content it is, if that comes before the last."""
    for index, message in enumerate(example.messages):
        kind = _CONTENT_KINDS.get(message["role"], "a message's text")
        yield kind, message["content"], index if index + 1 < len(example.messages) else None
        yield "reasoning", message.get("reasoning_content", ""), None
        yield from (("a tool call", call["function"]["name"], None) for call in message.get("tool_calls", ()))
    for tool in example.tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        yield "the list of tools", str(function.get("name", "")) if isinstance(function, dict) else "", None


def _prints(example: Example, index: int, prompt: Callable[[Example], str], mark: str) -> bool:
    messages = list(example.messages)
    messages[index] = messages[index] | {"content": mark + messages[index]["content"]}
    try:
        return mark in prompt(example._replace(messages=tuple(messages)))
    except BudwoodError:
        return True  # the template reads it


def _without_space(text: str) -> str:
    return "".join(text.split())
