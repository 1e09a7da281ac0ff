"""A tag for each argument: Qwen3-Coder, Qwen3.5 and later."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from budwood.chat.replies.formats.base import CallFormat, Tools, to_json
from budwood.chat.replies.grammar import Grammar, either, quoted
from budwood.chat.replies.notation import Notation
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import CutOffError, MalformedError, Reading, Scanner
from budwood.chat.replies.schemas import Schema, branches, listed_values, type_of, types
from budwood.chat.replies.values import as_object, parse_value
from budwood.chat.tools import NAME_CHARACTERS, ToolUse

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_KEY = re.compile(r"[^<>\n]*")


class Qwen3Xml(CallFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, each tag on its own line.

    Strings have no quotes, so only the tool's schema tells "1" from 1.
    """

    name = "qwen3_xml"
    openers = (_OPEN, _FUNCTION)  # Qwen3-Coder often leaves the first out
    marks = (_OPEN, _CLOSE, _FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER)
    calls_end_thoughts = True

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """It forgives one missing tag at the end of a value, a function or the block."""
        if opener == _OPEN:
            yield from scanner.expect(_FUNCTION)
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.expect(">")
        root = tools[name].parameters if name in tools else {}
        listed = [branch.get("properties") for branch in branches(root, root)]
        schemas = {key: value for each in listed if isinstance(each, dict) for key, value in each.items()}
        pairs = []
        while (tag := (yield from scanner.expect(_PARAMETER, _END_FUNCTION, _CLOSE))) == _PARAMETER:
            key = yield from scanner.word(_KEY)
            yield from scanner.expect(">")
            text = yield from _read_text(scanner, schemas)
            pairs.append((key, _typed(text, types(schemas.get(key), root))))
        calls.append(ToolCall(name, as_object(pairs)))
        if tag != _CLOSE:
            yield from scanner.close(_CLOSE)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """A block for each call."""
        lines = []
        for call in calls:
            lines += [_OPEN, f"{_FUNCTION}{call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"{_PARAMETER}{key}>", _spelled(value), _END_PARAMETER]
            lines += [_END_FUNCTION, _CLOSE]
        return "\n".join(lines)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """The template's own layout."""
        return grammar.literal("\n" + _FUNCTION) + self._functions(grammar, use)

    def reply(self, grammar: Grammar, use: ToolUse) -> str:
        """A call may also begin with its function."""
        if use.required:
            return super().reply(grammar, use)
        unmarked = grammar.up_to(grammar.free_text(self.openers), _FUNCTION)
        return f"{super().reply(grammar, use)} | {unmarked} {self._functions(grammar, use)}"

    def _functions(self, grammar: Grammar, use: ToolUse) -> str:
        named = (f"{quoted(tool.name + '>')} {_Parameters(grammar, tool).arguments()}" for tool in use.tools)
        call = grammar.rule(either(named) + grammar.literal(f"\n{_END_FUNCTION}\n{_CLOSE}"))
        between = grammar.literal(f"\n{_OPEN}\n{_FUNCTION}")
        return f" {call} ({between} {call})*" if use.parallel else f" {call}"


class _Parameters(Notation):
    """Only the top level has tags. Inside an argument, all is JSON."""

    comma = ""

    def string(self, schema: Schema) -> str:
        text = self.raw_text(schema, (_PARAMETER, _END_PARAMETER, _END_FUNCTION))
        return self.grammar.up_to(text, "\n" + _END_PARAMETER)

    def constant(self, value: Any) -> str:
        return self.grammar.literal(f"{_spelled(value)}\n{_END_PARAMETER}")

    def member(self, name: str | None, schema: Any) -> str:
        key = "/[A-Za-z0-9_]+/" if name is None else quoted(name)
        head = self.grammar.literal("\n" + _PARAMETER) + f' {key} ">\\n"'
        return f"{head} {self._any_of(map(self._closed_value, self.branches(schema)))}"

    def _closed_value(self, schema: Schema) -> str:
        if (values := listed_values(schema)) is not None:
            return self._any_of(map(self.constant, values))
        if schema.get("type", "string") == "string":
            return self.string(schema)
        # Some templates print constants as Python does.
        python = {"boolean": ['"True"', '"False"'], "null": ['"None"']}.get(schema["type"], [])
        return either([self.json(schema), *python]) + " " + self.grammar.literal("\n" + _END_PARAMETER)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _read_text(scanner: Scanner, schemas: Schema) -> Reading[str]:
    """An argument's text. A tag is part of it, unless what follows the tag shows that the text has ended."""
    pieces: list[str] = []
    marks = (_END_PARAMETER, "\n" + _PARAMETER, "\n" + _END_FUNCTION)
    while mark := (yield from scanner.until(marks, pieces.append)):
        after = scanner.at
        if mark == marks[1]:
            key = yield from scanner.run(_KEY)
            ends = key in schemas or not schemas
        else:
            yield from scanner.space()
            following = (_PARAMETER, _END_FUNCTION, _CLOSE) if mark == _END_PARAMETER else (_CLOSE,)
            ends = bool((yield from scanner.sees(*following)))
        if ends:
            text = "".join(pieces).removeprefix("\n")
            scanner.at = after if mark == _END_PARAMETER else after - len(mark)
            return text.removesuffix("\n") if mark == _END_PARAMETER else text
        scanner.at = after
        pieces.append(mark)
    raise CutOffError


def _typed(text: str, kinds: set[str]) -> Any:
    """The value that the text spells, if the schema takes one of that type; otherwise the text."""
    with suppress(MalformedError):
        value = parse_value(text)
        if not isinstance(value, str) and ("string" not in kinds or type_of(value) in kinds):
            return value
    return text
