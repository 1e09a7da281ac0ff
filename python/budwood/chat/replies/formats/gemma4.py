"""Gemma 4's notation, with bare keys and a token for quotes."""

from collections.abc import Iterable, Sequence
from typing import Any

from budwood.chat.messages import Message
from budwood.chat.replies.formats.base import CallFormat, Tools, checked_call, repeated, to_json
from budwood.chat.replies.grammar import Grammar, either, quoted
from budwood.chat.replies.notation import Notation
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import Reading, Scanner
from budwood.chat.replies.schemas import Schema
from budwood.chat.replies.values import RAW_QUOTE, read_value
from budwood.chat.tools import NAME_CHARACTERS, ToolUse

_OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"


class Gemma4(CallFormat):
    """`<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:3}<tool_call|>` for each call."""

    name = "gemma4"
    openers = (_OPEN,)
    marks = (_OPEN, _CLOSE, RAW_QUOTE)
    trims = False

    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """It also takes JSON's quotes."""
        yield from scanner.expect("call:")
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.expect("{")
        scanner.at -= 1
        calls.append(checked_call(name, (yield from read_value(scanner, closer=_CLOSE))))
        yield from scanner.close(_CLOSE)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """A block for each call."""
        return "".join(f"{_OPEN}call:{call.name}{_spelled(call.arguments)}{_CLOSE}" for call in calls)

    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """Keys come in alphabetical order, as the template prints them."""
        named = (f"{quoted(f'call:{tool.name}{{')} {_Gemma(grammar, tool).arguments()}" for tool in use.tools)
        call = grammar.rule(f"{either(named)} {grammar.literal('}' + _CLOSE)}")
        return repeated(call, grammar.literal(_OPEN), use)

    def for_template(self, turns: list[Message]) -> list[Message]:
        """The template prints the tool's name with a result. A result without an id answers the next call."""
        named: list[Message] = []
        unanswered: list[Message] = []
        for turn in turns:
            if turn["role"] != "tool":
                calls = turn.get("tool_calls", ())
                unanswered = [call for call in calls if isinstance(call, dict) and "function" in call]
            elif unanswered:
                by_id = (call for call in unanswered if call.get("id") == turn.get("tool_call_id"))
                unanswered.remove(call := next(by_id, unanswered[0]))
                turn = {"name": call["function"].get("name")} | turn
            named.append(turn)
        return named


class _Gemma(Notation):
    comma = ","

    def string(self, schema: Schema) -> str:
        text = self.raw_text(schema, (RAW_QUOTE,))
        return f"{self.grammar.literal(RAW_QUOTE)} {self.grammar.up_to(text, RAW_QUOTE)}"

    def constant(self, value: Any) -> str:
        return self.grammar.literal(_spelled(value))

    def member(self, name: str | None, schema: Any) -> str:
        key = "/[A-Za-z0-9_][A-Za-z0-9_ .-]*:/" if name is None else quoted(name + ":")
        return f"{key} {self.value(schema)}"

    def order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower)


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    return RAW_QUOTE + value + RAW_QUOTE if isinstance(value, str) else to_json(value)
