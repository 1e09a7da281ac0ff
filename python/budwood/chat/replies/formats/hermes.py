"""JSON between tags: Hermes, Qwen2.5, Qwen3 and SmolLM3, and SmolLM2's variant with a list."""

from collections.abc import Sequence

from budwood.chat.replies.formats.base import (
    CallFormat,
    Tools,
    json_calls,
    read_json_calls,
    repeated,
    to_json,
)
from budwood.chat.replies.grammar import Grammar
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import Reading, Scanner
from budwood.chat.tools import ToolUse


class Hermes(CallFormat):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>` for each call, or with other tags."""

    name = "hermes"

    def __init__(self, opener: str = "<tool_call>", closer: str = "</tool_call>") -> None:
        self.openers, self.marks = (opener,), (opener, closer)

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """It forgives a code fence, several objects in one block, and a last brace too few or too many."""
        closer = self.marks[1]
        yield from scanner.space()
        fence = yield from scanner.accept("```json", "```")
        while True:
            yield from read_json_calls(scanner, calls, closer)
            end = scanner.at
            yield from scanner.space()
            stray = yield from scanner.accept(",", "```" if fence else "}")
            yield from scanner.space()
            if not (yield from scanner.sees('{"')):
                break
        if stray:  # anything but the closer might be arguments after a brace that came too early
            yield from scanner.expect(closer)
        else:
            scanner.at = end
            yield from scanner.close(closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """A block for each call."""
        return "\n".join(f"{self.marks[0]}\n{to_json(vars(call))}\n{self.marks[1]}" for call in calls)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """The line feeds are optional."""
        opener, closer = map(grammar.literal, self.marks)
        call = grammar.rule(f'"\\n"? {json_calls(grammar, use)} "\\n"? {closer}')
        return repeated(call, f'"\\n"? {opener}', use)


class SmolLM2(Hermes):
    """`<tool_call>[{"name": "f", "arguments": {"x": 1}}, ...]</tool_call>`. The list may be empty."""

    name = "smollm2"

    def write(self, calls: Sequence[ToolCall]) -> str:
        """One block for all the calls."""
        return to_json([vars(call) for call in calls]).join(self.marks)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """After an empty list, the model must answer in words."""
        closer = grammar.literal(self.marks[1])
        calls = repeated(json_calls(grammar, use), '"," (" " | "\\n")', use)
        block = f'"\\n"? {calls} "\\n"? "]" {closer}'
        words = grammar.free_text(self.marks, r"/\s{0,2}\S(?s:.*)/")
        return f'"[" {block}' if use.required else f'"[" ({block} | "]" {closer} {words})'
