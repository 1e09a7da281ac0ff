"""From OpenAI's messages to those that a chat template expects."""

from typing import Any

from budwood.server.openai import limits
from budwood.server.openai.errors import ApiError
from budwood.server.openai.fields import Fields, shown, too_many, wrong

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED: dict[str, tuple[str, list[Any]]] = {
    "tool_calls": ("tool calling", [[]]),
    "function_call": ("tool calling", []),
    "audio": ("audio input", []),
}
# With these, a request could run Jinja of its own, or go around the checks on its other fields.
_RESERVED_VARIABLES = ("chat_template", "messages", "self", "tools")


def read_messages(fields: Fields) -> list[dict[str, str]]:
    """The conversation, with each message's content as one string."""
    messages = fields.required("messages", list)
    if not messages:
        raise wrong("messages", "an array of at least one message", messages)
    if len(messages) > limits.MAX_MESSAGES:
        raise too_many("messages", len(messages), "messages", limits.MAX_MESSAGES)
    return [_message(Fields(message, f"messages[{index}]")) for index, message in enumerate(messages)]


def read_template_variables(fields: Fields) -> dict[str, Any]:
    """`chat_template_kwargs`."""
    variables = fields.optional("chat_template_kwargs", dict) or {}
    for name in _RESERVED_VARIABLES:
        if name in variables:
            message = f"chat_template_kwargs holds a template's own variables, and cannot set {name}"
            raise ApiError(message, "chat_template_kwargs", "unsupported_parameter")
    return variables


def _message(fields: Fields) -> dict[str, str]:
    role = fields.required("role", str)
    if role in ("tool", "function"):
        problem = f"a {role} message cannot be honoured: Budwood has no tool calling; leave it out"
        raise ApiError(problem, fields.path("role"), "unsupported_value")
    if role not in _ROLES:
        raise wrong(fields.path("role"), f"one of {', '.join(_ROLES)}", role)
    fields.unsupported(_UNSUPPORTED)
    refusal = fields.optional("refusal", str)
    content = fields.take("content", required=refusal is None)
    text = _text(fields.path("content"), refusal if content is None else content)
    message = {"role": _ROLES[role], "content": text}
    for name in ("name", "reasoning_content"):
        if (value := fields.optional(name, str)) is not None:
            message[name] = value
    for name in ("annotations", "parsed"):  # clients send an answer back as they received it
        fields.take(name)
    fields.finish()
    return message


def _text(path: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise wrong(path, "a string or an array of text parts", content)
    return "\n".join(_part(Fields(part, f"{path}[{index}]")) for index, part in enumerate(content))


def _part(fields: Fields) -> str:
    kind = fields.required("type", str)
    if kind not in ("text", "refusal"):
        problem = f"a content part of type {shown(kind)} cannot be honoured: the model reads only text"
        raise ApiError(problem, fields.path("type"), "unsupported_value")
    text = fields.required(kind, str)
    fields.finish()
    return text
