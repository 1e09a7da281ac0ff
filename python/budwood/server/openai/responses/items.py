"""The items of a response's input, as chat messages."""

from collections.abc import Iterable

from budwood.chat.messages import Message, normalize_message
from budwood.server.errors import invalid
from budwood.server.openai.translation import objects, string, unreadable
from budwood.server.writer import Json


def to_messages(items: Iterable[tuple[str, Json]]) -> list[Message]:
    """Items come with their paths. A run of reasoning, text and calls is one turn of the assistant."""
    messages: list[Message] = []

    def open_turn(*without: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for path, item in items:
        match item.get("type") or "message":
            case "message":
                message = normalize_message({"role": item.get("role"), "content": item.get("content")}, path)
                if message["role"] == "assistant":
                    open_turn("content").update(message)
                else:
                    messages.append(message)
            case "reasoning":
                field = "content" if item.get("content") else "summary"
                parts = objects(item.get(field) or [], f"{path}.{field}")
                if text := "\n".join(string(part, place, "text") for place, part in parts):
                    open_turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = text
            case "function_call":
                function = {key: string(item, path, key) for key in ("name", "arguments")}
                call = {"id": string(item, path, "call_id"), "function": function}
                open_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append(_result(item, path))
            case kind:
                raise unreadable(path, kind)
    return messages


def _result(item: Json, path: str) -> Message:
    output = item.get("output")
    if isinstance(output, list):
        output = normalize_message({"role": "user", "content": output}, path)["content"]
    if not isinstance(output, str):
        raise invalid(f"{path}.output", "a string or an array of text parts", output)
    return {"role": "tool", "tool_call_id": string(item, path, "call_id"), "content": output}
