"""Bare JSON: Llama 3.1 to 3.3."""

from collections.abc import Sequence

from budwood.chat.replies.formats.base import CallFormat, Tools, json_call, json_calls, to_json
from budwood.chat.replies.formats.pythonic import read_python_calls
from budwood.chat.replies.grammar import ANY_TEXT, Grammar, either, quoted
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import MalformedError, Reading, Scanner
from budwood.chat.replies.values import read_value
from budwood.chat.tools import ToolUse

_FIRST_KEYS = ('"name"', '"type"', '"parameters"', '"arguments"')


class Llama3(CallFormat):
    """`{"name": "f", "parameters": {"x": 1}}` or `[f(x=1)]`, at the start of a reply or after a tag."""

    name = "llama3"
    openers = ("<|python_tag|>", "<|python_start|>")
    marks = (*openers, "<|python_end|>")
    trims = False

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """Semicolons may part several objects."""
        yield from scanner.space()
        if (yield from scanner.sees("[")):
            yield from read_python_calls(scanner, calls)
        else:
            yield from _read_objects(scanner, calls, unmarked=False)
        yield from scanner.close(self.marks[-1])

    def read_unmarked(self, scanner: Scanner, tools: Tools) -> Reading[list[ToolCall]]:
        """An answer may be JSON too, so such a call must name one of the tools, if they are known."""
        calls: list[ToolCall] = []
        if (yield from scanner.sees("[")):
            yield from read_python_calls(scanner, calls)
        elif (yield from _sees_call(scanner)):
            yield from _read_objects(scanner, calls, unmarked=True)
        return calls if not tools or all(call.name in tools for call in calls) else []

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Without a tag."""
        return "; ".join(to_json({"name": call.name, "parameters": call.arguments}) for call in calls)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """One call, since the template refuses a turn with more."""
        return json_calls(grammar, use, "parameters")

    def reply(self, grammar: Grammar, use: ToolUse) -> str:
        """Text may not begin as a call does."""
        call = self.block(grammar, use)
        if use.required:
            return f"({grammar.literal(self.openers[0])})? {call}"
        names = either(quoted(tool.name) for tool in use.tools)
        start = rf'/\s*/ ("{{" /\s*/ {either(map(quoted, _FIRST_KEYS))} | "[" /\s*/ {names} /\s*/ "(")'
        text = grammar.free_text(self.openers, f"~({start} {ANY_TEXT})")
        return f"{text} | ({grammar.up_to(text, self.openers[0])})? {call}"


def _sees_call(scanner: Scanner) -> Reading[bool]:
    start, found = scanner.at, ""
    if (yield from scanner.accept("{")):
        yield from scanner.space()
        found = yield from scanner.sees(*_FIRST_KEYS)
    scanner.at = start
    return bool(found)


def _read_objects(scanner: Scanner, calls: list[ToolCall], unmarked: bool) -> Reading[None]:
    while True:
        value = yield from read_value(scanner)
        if unmarked and not value.keys() & {"parameters", "arguments", "function"}:
            raise MalformedError
        calls.append(json_call(value))
        end = scanner.at
        yield from scanner.space()
        yield from scanner.accept(";")
        yield from scanner.space()
        if not (yield from _sees_call(scanner)):
            scanner.at = end
            return
