"""The formats of tool calls, by name, and how a checkpoint's files give one away."""

from budwood.chat.replies.formats.base import CallFormat
from budwood.chat.replies.formats.gemma4 import Gemma4
from budwood.chat.replies.formats.hermes import Hermes, SmolLM2
from budwood.chat.replies.formats.llama3 import Llama3
from budwood.chat.replies.formats.mistral import Mistral
from budwood.chat.replies.formats.pythonic import Lfm2
from budwood.chat.replies.formats.qwen3_xml import Qwen3Xml
from budwood.checks import one_of

__all__ = ["FORMATS", "CallFormat", "Hermes", "find_format", "recognize"]

FORMATS = {
    each.name: each for each in (Hermes(), Qwen3Xml(), Llama3(), Mistral(), Gemma4(), Lfm2(), SmolLM2())
}

# The first entry whose signs all occur decides. None is a format that only looks like a later one.
_SIGNS: list[tuple[tuple[str, ...], str | None]] = [
    (("<|tool_call>",), "gemma4"),
    (("<|tool_call_start|>",), "lfm2"),
    (("<|tool_list_start|>",), "lfm2"),
    (("[TOOL_CALLS]",), "mistral"),
    (("<function=", "<parameter="), "qwen3_xml"),
    (("<arg_key>",), None),
    (("<tool_call>[",), "smollm2"),
    (("<tool_call>",), "hermes"),
    (("<|python_tag|>",), "llama3"),
    (("<|start_header_id|>", '"parameters"'), "llama3"),
    (("List of tools: [",), "lfm2"),
]


def find_format(name: str, option: str = "format") -> CallFormat:
    """The format of this name."""
    return FORMATS[one_of(option, name, FORMATS)]


def recognize(text: str) -> CallFormat | None:
    """The format whose marks a chat template or a response template holds."""
    text = text.replace("\\", "")  # the marks may stand in regular expressions
    name = next((name for signs, name in _SIGNS if all(sign in text for sign in signs)), None)
    return FORMATS[name] if name else None
