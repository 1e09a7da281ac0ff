"""Messages in the one form that chat templates expect, whichever client or data set wrote them."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from budwood.checks import refusal
from budwood.errors import FormatError, InvalidArgumentError
from budwood.io.text import parse_json

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# With these, a request could run Jinja of its own, or go around the checks on its other fields.
_RESERVED_VARIABLES = ("chat_template", "messages", "self", "tools")


class Example(NamedTuple):
    """A training row: plain text, or a conversation that ends with a reply."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    replies: tuple[int, ...] = ()  # the messages that carry loss
    tools: list[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class MessageError(InvalidArgumentError):
    """A fault in a conversation or its tools.

    Attributes:
        path: The field at fault, such as "messages[0].role".
        unsupported: The value is valid, but asks for what a text model cannot do.
    """

    def __init__(self, path: str, problem: str, unsupported: bool = False) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path
        self.unsupported = unsupported


def wrong_value(path: str, expected: str, value: object) -> MessageError:
    """The error for a field that is missing, or holds something else than it should."""
    if value is None:
        return MessageError(path, f"is required, and must be {expected}")
    return MessageError(path, f"must be {expected}, not {reprlib.repr(value)}")


def normalize_messages(
    messages: Any, name: str = "messages", *, any_role: bool = False, lenient: bool = False
) -> list[Message]:
    """Copies of the messages, with a standard role, text as content, and arguments as objects.

    Null fields are left out and unknown ones are kept. `any_role` admits the roles of a template's own,
    and `lenient` leaves a tool call that has no normal form for the template to print as it can.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise wrong_value(name, 'a list of at least one {"role": ..., "content": ...}', messages)
    return [
        normalize_message(given, f"{name}[{index}]", any_role, lenient)
        for index, given in enumerate(messages)
    ]


def check_template_kwargs(variables: Any) -> dict[str, Any]:
    """A template's own variables, as a dict."""
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise refusal("chat_template_kwargs", "a mapping of the template's own variables", variables)
    for name in _RESERVED_VARIABLES:
        if name in variables:
            problem = f"holds a template's own variables, and cannot set {name}"
            raise MessageError("chat_template_kwargs", problem, unsupported=True)
    return dict(variables)


def normalize_message(given: Any, path: str, any_role: bool = False, lenient: bool = False) -> Message:
    """One message, as in `normalize_messages`. `path` names it in errors."""
    if not isinstance(given, Mapping):
        raise wrong_value(path, "an object with `role` and `content`", given)
    fields = {key: value for key, value in given.items() if value is not None}
    speaker = fields.pop("role", None)
    role = isinstance(speaker, str) and _ROLES.get(speaker.strip().lower(), any_role and speaker)
    if not role:
        raise wrong_value(f"{path}.role", "system, user, assistant or tool", speaker)
    if "function_call" in fields:
        fields.setdefault("tool_calls", [fields.pop("function_call")])
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise wrong_value(f"{path}.tool_calls", "a list", calls)
        fields["tool_calls"] = [
            _tool_call(call, f"{path}.tool_calls[{index}]", lenient) for index, call in enumerate(calls)
        ]
    reasoning = next((fields[key] for key in REASONING_KEYS if key in fields), None)
    if reasoning is not None:
        if not isinstance(reasoning, str):
            raise wrong_value(f"{path}.reasoning_content", "text", reasoning)
        fields |= dict.fromkeys(REASONING_KEYS, reasoning)  # each has templates that read it
    content = fields.pop("content", fields.pop("refusal", "" if calls or reasoning else None))
    return {"role": role, "content": _text(content, f"{path}.content", role), **fields}


def _text(content: Any, path: str, role: str) -> str:
    if isinstance(content, str):
        return content
    is_list, is_result = isinstance(content, list | tuple), role == "tool"
    if is_list and (not is_result or (content and all(map(_is_part, content)))):
        return "\n".join(_part(part, f"{path}[{index}]") for index, part in enumerate(content))
    if content is not None and (is_result or (role == "assistant" and isinstance(content, int | float))):
        try:
            return json.dumps(content, ensure_ascii=False)
        except (TypeError, ValueError):
            raise wrong_value(path, "text or plain JSON", content) from None
    raise wrong_value(path, "text or a list of text parts", content)


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a content part, rather than data."""
    kind = item.get("type") if isinstance(item, Mapping) else None
    return kind in ("text", "image_url") and kind in item and len(item.keys() - {"cache_control"}) == 2


def _part(part: Any, path: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise wrong_value(path, 'an object such as {"type": "text", "text": ...}', part)
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        problem = f"is {reprlib.repr(kind)}, which is not text; the model reads only text"
        raise MessageError(f"{path}.type", problem, unsupported=True)
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(text := part.get(key), str):
        raise wrong_value(f"{path}.{key}", "text", text)
    return text


def _tool_call(call: Any, path: str, lenient: bool) -> Any:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        if lenient:
            return call
        raise wrong_value(path, 'a tool call: {"function": {"name": ..., "arguments": ...}}', call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(FormatError):
            arguments = parse_json(arguments, "the arguments")
    if not (isinstance(arguments, Mapping) or lenient):
        raise wrong_value(f"{path}.function.arguments", "a JSON object", arguments)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
