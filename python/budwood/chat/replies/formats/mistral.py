"""Mistral's control tokens."""

from collections.abc import Sequence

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
        between = f"({grammar.literal(_ID)} /[0-9A-Za-z]{{9}}/)? {grammar.literal(_ARGS)}"
        named = (f"{quoted(tool.name)} {between} {json_arguments(grammar, tool)}" for tool in use.tools)
        newer = repeated(grammar.rule(either(named)), grammar.literal(_CALLS), use)
        older = repeated(json_calls(grammar, use), '", "', use)
        return f'({newer} | " "? "[" {older} "]")'
