"""How one model writes its replies, as its checkpoint's files tell."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from budwood.chat.replies.formats import FORMATS, CallFormat, Hermes, find_format, recognize
from budwood.chat.thoughts import THOUGHT_MARKS


@dataclass(frozen=True)
class ReplyStyle:
    """A model's format, and what its chat template prints by itself.

    Attributes:
        format: None if it writes calls in some way that is not known here.
        thought: The marks around its reasoning, if it reasons.
    """

    format: CallFormat | None
    thought: tuple[str, str] | None
    prints_tools: bool
    prints_calls: bool
    prints_results: bool


@functools.lru_cache(32)
def reply_style(template: str, response_template: str | None, override: str | None) -> ReplyStyle:
    """From `override`, else the response template (as JSON), else the chat template's source.

    A model that knows nothing of tools is given SmolLM2's convention.
    """
    fields = _section(json.loads(response_template or "{}"), "fields")
    calls = _section(fields, "tool_calls")
    prints_calls = "tool_calls" in template
    format: CallFormat | None
    if override is not None:
        format = find_format(override, "reply_format")
    elif calls:
        tags = _literal_marks(calls) if calls.get("content") == "json" else None
        format = recognize(response_template or "") or (Hermes(*tags) if tags else recognize(template))
    else:
        format = recognize(template) or (None if prints_calls else FORMATS["smollm2"])

    thinking = _section(fields, "reasoning_content") or _section(fields, "thinking")
    sources = template + json.dumps(thinking).replace("\\", "")
    known = (marks for marks in THOUGHT_MARKS.items() if any(mark in sources for mark in marks))
    # Of a template that prints neither calls nor their marks, the model learns no way to make one.
    prints_tools = bool(re.search(r"\btools\b", template)) and (prints_calls or bool(recognize(template)))
    return ReplyStyle(
        format,
        _literal_marks(thinking) or next(known, None),
        prints_tools,
        prints_calls,
        prints_results=prints_calls or prints_tools,
    )


def _section(parent: Any, name: str) -> dict[str, Any]:
    section = parent.get(name) if isinstance(parent, dict) else None
    return section if isinstance(section, dict) else {}


def _literal_marks(field: dict[str, Any]) -> tuple[str, str] | None:
    """The `open` and `close` of a field of a response template, unless they are patterns."""
    marks = [mark.strip() for mark in (field.get("open"), field.get("close")) if isinstance(mark, str)]
    return (marks[0], marks[1]) if len(marks) == 2 and all(marks) else None
