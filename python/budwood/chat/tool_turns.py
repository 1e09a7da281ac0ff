"""Tools, calls and results as plain turns, for the chat templates that would leave them out."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from budwood.chat.messages import Message
from budwood.chat.replies.formats import CallFormat
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.style import ReplyStyle

# Adapters are trained on these words, so a change to them needs a new format's name.
_INSTRUCTIONS = """You have access to these functions:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
{example}
If no call is needed, answer in plain words."""
_RESULT = "The function returned: {}"
# Without this, SmolLM2-1.7B answers a result by making the same call again.
_AFTER_RESULTS = "Now answer me in plain words, or make the next call if one is needed."
_EXAMPLE = ToolCall("function_name", {"argument_name": "value"})


def with_tool_turns(turns: list[Message], tools: Any, style: ReplyStyle) -> list[Message]:
    """Normalised messages, with all that the template does not print written into their content."""
    if style.format is None or not (tools or any("tool_calls" in turn for turn in turns)):
        return turns
    if style.prints_calls:
        turns = style.format.for_template(turns)
    else:
        turns = [_with_written_calls(turn, style.format) for turn in turns]
    if not style.prints_results:
        turns = _with_results_from_user(turns)
    if style.prints_tools or not (tools and isinstance(tools, list | tuple)):
        return turns
    listed = json.dumps([_signature(tool) for tool in tools], ensure_ascii=False, default=str)
    text = _INSTRUCTIONS.format(tools=listed, example=style.format.write([_EXAMPLE]))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}".lstrip()}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _signature(tool: Any) -> Any:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else tool
    if not isinstance(function, Mapping):
        return function
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}


def _with_written_calls(turn: Message, format: CallFormat) -> Message:
    functions = [call.get("function") for call in turn.get("tool_calls", ()) if isinstance(call, Mapping)]
    calls = [ToolCall(f.get("name", ""), f.get("arguments", {})) for f in functions if isinstance(f, Mapping)]
    if not calls or not all(isinstance(call.arguments, dict) for call in calls):
        return turn
    return turn | {"content": "\n".join(filter(None, (turn["content"], format.write(calls))))}


def _with_results_from_user(turns: list[Message]) -> list[Message]:
    """Results, and what the user adds to them, make one turn: many templates want roles to alternate."""
    joined: list[Message] = []
    previous = None
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        group = list(run)
        if is_result:
            previous = [*(_RESULT.format(turn["content"]) for turn in group), _AFTER_RESULTS]
            joined.append({"role": "user", "content": "\n".join(previous)})
            continue
        if previous and group[0]["role"] == "user":
            joined[-1]["content"] = "\n".join([*previous[:-1], group.pop(0)["content"]])
        joined += group
    return joined
