"""Mistral's control tokens."""

import hashlib
from collections.abc import Sequence
from typing import Any

from budwood.chat.messages import Message
from budwood.chat.replies.formats.base import (
    CallFormat,
    Tools,
    checked_call,
    json_arguments,
    json_calls,
    read_json_calls,
    repeated,
    to_json,
)
from budwood.chat.replies.grammar import Grammar, either, quoted
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import Reading, Scanner
from budwood.chat.replies.values import read_value
from budwood.chat.tools import NAME_CHARACTERS, ToolUse

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9


class Mistral(CallFormat):
    """`[TOOL_CALLS]f[ARGS]{"x": 1}` for each call; in older models, `[TOOL_CALLS]` and a JSON list."""

    name = "mistral"
    openers = (_CALLS,)
    marks = (_CALLS, _ID, _ARGS)
    trims = False

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """The model's own id for a call is dropped."""
        yield from scanner.space()
        if (yield from scanner.sees("[", "{")):
            yield from read_json_calls(scanner, calls)
            return
        name = yield from scanner.word(NAME_CHARACTERS)
        if (yield from scanner.sees("{")):
            mark = _ARGS
        else:
            mark = yield from scanner.expect(_ID, _ARGS)
        if mark == _ID:
            yield from scanner.word(NAME_CHARACTERS)
            yield from scanner.expect(_ARGS)
        calls.append(checked_call(name, (yield from read_value(scanner))))

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The newer form."""
        return "".join(f"{_CALLS}{call.name}{_ARGS}{to_json(call.arguments)}" for call in calls)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """Either form."""
        between = f"({grammar.literal(_ID)} /[0-9A-Za-z]{{{_ID_LENGTH}}}/)? {grammar.literal(_ARGS)}"
        named = (f"{quoted(tool.name)} {between} {json_arguments(grammar, tool)}" for tool in use.tools)
        newer = repeated(grammar.rule(either(named)), grammar.literal(_CALLS), use)
        older = repeated(json_calls(grammar, use), '", "', use)
        return f'({newer} | " "? "[" {older} "]")'

    def for_template(self, turns: list[Message]) -> list[Message]:
        """The templates refuse any id but one of nine letters and digits."""
        return [_with_short_ids(turn) for turn in turns]


def _with_short_ids(turn: Message) -> Message:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short(turn.get("tool_call_id"))}
    calls = [call for call in turn.get("tool_calls", ()) if isinstance(call, dict)]
    return turn | {"tool_calls": [call | {"id": _short(call.get("id"))} for call in calls]} if calls else turn


def _short(given: Any) -> str:
    if isinstance(given, str) and len(given) == _ID_LENGTH:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]
