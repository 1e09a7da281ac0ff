"""Calls as Python writes them: LFM2, and Llama's models from 3.2 on."""

import re
from collections.abc import Sequence
from typing import Any

from budwood.chat.replies.formats.base import CallFormat, Tools, read_json_calls, repeated, to_json
from budwood.chat.replies.grammar import Grammar, either, quoted
from budwood.chat.replies.notation import Notation
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import Reading, Scanner
from budwood.chat.replies.schemas import Schema
from budwood.chat.replies.values import as_object, has_item, read_value
from budwood.chat.tools import NAME_CHARACTERS, ToolUse

_KEYWORD = re.compile(r"[^=,()\[\]{}\"'\n]*")
_PLAIN_STRING = r"/'([^'\\\x00-\x1f]|\\['\"\\nrt])*'/"


class Lfm2(CallFormat):
    """`<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`."""

    name = "lfm2"
    openers = ("<|tool_call_start|>",)
    marks = (*openers, "<|tool_call_end|>")

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """It also takes a lone call without brackets, and JSON, which a system prompt can ask for."""
        yield from scanner.space()
        start, listed = scanner.at, (yield from scanner.accept("["))
        yield from scanner.space()
        is_json = yield from scanner.sees("{")
        scanner.at = start
        if is_json:
            yield from read_json_calls(scanner, calls, self.marks[1])
        elif listed:
            yield from read_python_calls(scanner, calls, self.marks[1])
        else:
            calls.append((yield from _read_call(scanner)))
        yield from scanner.close(self.marks[1])

    def write(self, calls: Sequence[ToolCall]) -> str:
        """One block for all the calls."""
        written = (
            f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"
            for call in calls
        )
        return f"[{', '.join(written)}]".join(self.marks)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """Values may be spelled as in Python or as in JSON, since the templates mix the two."""
        named = (f"{quoted(tool.name + '(')} {_Python(grammar, tool).arguments()}" for tool in use.tools)
        calls = repeated(grammar.rule(either(named) + ' ")"'), '", "', use)
        return f'"[" {calls} "]" {grammar.literal(self.marks[1])}'


class _Python(Notation):
    comma = ", "

    def string(self, schema: Schema) -> str:
        if "format" in schema:
            return self.json(schema)
        if schema.keys() & {"pattern", "minLength", "maxLength"}:
            text = self.raw_text(schema, ("'", "\\", "\n"))
            return either([self.json(schema), self.grammar.terminal(f'"\'" {text} "\'"')])
        return either([self.json(schema), self.grammar.terminal(_PLAIN_STRING)])

    def constant(self, value: Any) -> str:
        return either(map(quoted, (repr(value), to_json(value))))

    def member(self, name: str | None, schema: Any) -> str:
        key = self.string({"type": "string"}) if name is None else self.constant(name)
        return f'{key} ": " {self.value(schema)}'

    def argument(self, name: str | None, schema: Any) -> str:
        key = "/[A-Za-z_][A-Za-z0-9_]*=/" if name is None else quoted(name + "=")
        return f"{key} {self.value(schema)}"


def read_python_calls(scanner: Scanner, calls: list[ToolCall], closer: str = "") -> Reading[None]:
    """A list of calls in brackets."""
    yield from scanner.expect("[")
    while (yield from has_item(scanner, "]", bool(calls), closer)):
        calls.append((yield from _read_call(scanner)))


def _read_call(scanner: Scanner) -> Reading[ToolCall]:
    name = yield from scanner.word(NAME_CHARACTERS)
    yield from scanner.expect("(")
    pairs: list[tuple[str, Any]] = []
    while (yield from has_item(scanner, ")", bool(pairs))):
        key = yield from scanner.word(_KEYWORD)
        yield from scanner.expect("=")
        pairs.append((key.rstrip(), (yield from read_value(scanner))))
    return ToolCall(name, as_object(pairs))
