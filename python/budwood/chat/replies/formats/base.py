"""What a format of tool calls supplies, and the parts that several formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from budwood.chat.messages import Message
from budwood.chat.replies.grammar import Grammar, either
from budwood.chat.replies.reply import ToolCall
from budwood.chat.replies.scanner import MalformedError, Reading, Scanner
from budwood.chat.replies.schemas import closed
from budwood.chat.replies.values import has_item, parse_value, read_value
from budwood.chat.tools import NAME_CHARACTERS, Tool, ToolUse

Tools = Mapping[str, Tool]  # by name


class CallFormat(ABC):
    """How one family of models writes tool calls.

    Attributes:
        openers: The marks with which a block of calls begins. The first is the usual one.
        marks: All of its marks that may be special tokens.
        trims: Whether the white space before a block belongs to the block.
        calls_end_thoughts: Whether its models may begin a call without closing their thought.
    """

    name: str
    openers: tuple[str, ...]
    marks: tuple[str, ...]
    trims = True
    calls_end_thoughts = False

    @abstractmethod
    def read(self, scanner: Scanner, opener: str, tools: Tools, calls: list[ToolCall]) -> Reading[None]:
        """Read the block after an opener. Each call is added to `calls` as soon as it is beyond doubt."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """The calls as the model would write them."""

    @abstractmethod
    def block(self, grammar: Grammar, use: ToolUse) -> str:
        """The grammar of everything after the first opener."""

    def read_unmarked(self, scanner: Scanner, tools: Tools) -> Reading[list[ToolCall]]:
        """The calls with which a reply begins, if this format lets them stand without an opener."""
        yield from ()
        return []

    def for_template(self, turns: list[Message]) -> list[Message]:
        """Normalised messages, with what this format's chat templates need of calls and results."""
        return turns

    def reply(self, grammar: Grammar, use: ToolUse) -> str:
        """The grammar of a reply: text, calls, or text and then calls."""
        block = self.block(grammar, use)
        if use.required:
            return f"{grammar.literal(self.openers[0])} {block}"
        text = grammar.free_text(self.openers)
        return f"{text} | {grammar.up_to(text, self.openers[0])} {block}"


def to_json(value: Any) -> str:
    """JSON as chat templates print it."""
    return json.dumps(value, ensure_ascii=False)


def json_call(value: Any) -> ToolCall:
    """The call that a JSON object describes. A field that has no place in a call leaves a doubt."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict) and "name" not in value:
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise MalformedError
    keys = list(value.keys() - {"name", "type", "id"})
    if keys not in ([], ["arguments"], ["parameters"]):
        raise MalformedError
    return checked_call(name, value[keys[0]] if keys else None)


def checked_call(name: str, arguments: Any) -> ToolCall:
    """The arguments are an object, which may have been written inside a string, or nothing."""
    if isinstance(arguments, str):
        arguments = parse_value(arguments or "{}")
    if not name or not NAME_CHARACTERS.fullmatch(name) or not isinstance(arguments, dict | None):
        raise MalformedError
    return ToolCall(name, arguments or {})


def read_json_calls(scanner: Scanner, calls: list[ToolCall], closer: str = "") -> Reading[None]:
    """One call as a JSON object, or a list of them."""
    if (yield from scanner.expect("{", "[")) == "{":
        scanner.at -= 1
        calls.append(json_call((yield from read_value(scanner, closer=closer))))
        return
    before = len(calls)
    while (yield from has_item(scanner, "]", len(calls) > before, closer)):
        calls.append(json_call((yield from read_value(scanner))))


def json_arguments(grammar: Grammar, tool: Tool) -> str:
    """The grammar of a tool's arguments as a JSON object."""
    return grammar.json(closed(tool.parameters), lenient=not tool.strict)


def json_calls(grammar: Grammar, use: ToolUse, key: str = "arguments") -> str:
    """The grammar of one call as a JSON object."""
    heads = (grammar.literal(f'{{"name": "{tool.name}", "{key}": ') for tool in use.tools)
    calls = (f"{head} {json_arguments(grammar, tool)}" for head, tool in zip(heads, use.tools, strict=True))
    return grammar.rule(either(calls) + ' "}"')


def repeated(item: str, separator: str, use: ToolUse) -> str:
    """One item, or several if calls may be parallel."""
    return f"{item} ({separator} {item})*" if use.parallel else item
