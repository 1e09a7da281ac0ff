"""Finding the parts of a conversation that its chat template leaves out."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from budwood.chat.messages import Example, Message
from budwood.errors import BudwoodError

_CONTENT_KINDS = {"system": "a system prompt", "tool": "a tool's result"}
_INDENTED = re.compile(r"\n*((?:  |\t)[ \t]*\S+)")


def find_omissions(
    example: Example, texts: list[str], render: Callable[[Sequence[Message], bool], str]
) -> frozenset[str]:
    """The kinds of part that none of the rendered `texts` holds. `render` takes `add_generation_prompt`."""
    printed = "".join(texts)
    whole = _without_space(printed)
    mark, messages = unused_mark(whole), example.messages

    def prints(messages: Sequence[Message], prompt: bool) -> bool:
        try:
            return mark in render(messages, prompt)
        except BudwoodError:
            return True  # the template reads what was marked

    def omitted() -> Iterator[str]:
        for index, message in enumerate(messages):
            if _without_space(message["content"]) not in whole:  # or it is only escaped, as JSON is
                marked = message | {"content": mark + message["content"]}
                if not prints([*messages[:index], marked, *messages[index + 1 :]][:-1], True):
                    yield _CONTENT_KINDS.get(message["role"], "a message's text")
            indented = index in example.replies and _INDENTED.match(message["content"])
            if indented and indented[1] not in printed:
                yield "a reply's indentation"
            if _without_space(message.get("reasoning_content", "")) not in whole:
                yield "reasoning"
            if calls := message.get("tool_calls"):
                last = calls[-1] | {"function": calls[-1]["function"] | {"name": mark}}
                if not prints([*messages[:index], message | {"tool_calls": [*calls[:-1], last]}], False):
                    yield "a tool call"
        functions = (tool.get("function", tool) for tool in example.tools or () if isinstance(tool, dict))
        if any(isinstance(each, dict) and str(each.get("name", "")) not in whole for each in functions):
            yield "the list of tools"

    return frozenset(omitted())


def unused_mark(text: str) -> str:
    """A character of Unicode's private area that the text lacks."""
    return next(mark for mark in map(chr, itertools.count(0xE000)) if mark not in text)


def _without_space(text: str) -> str:
    return "".join(text.split())
