"""Writing grammars in llguidance's Lark, with JSON schemas for their values."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from budwood.chat.replies.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
# One fixed layout, json.dumps's: given free whitespace, a model may write it until it runs out of tokens.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Rules under construction. Methods return expressions, from which further rules are made.

    llguidance matches a special token only by its id, and never by its text.

    Args:
        special: The ids of the marks that are special tokens.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._names: dict[str, str] = {}  # by body
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        """The whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, kind: str = "r") -> str:
        """A name for an expression."""
        if body not in self._names:
            self._names[body] = name = f"{kind}{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
        return self._names[body]

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """A rule whose `body` may ask for the same key."""
        if key not in self._names:
            place = len(self._lines)
            self._names[key] = f"r{place}"
            self._lines.append("")
            self._lines[place] = f"r{place}: {body()}"
        return self._names[key]

    def terminal(self, body: str) -> str:
        """A name for a regular expression, which is then matched as one lexeme."""
        return self.rule(body, "T")

    def literal(self, text: str) -> str:
        """Exactly this text, with its marks as the model writes them."""
        parts = filter(None, self._splitter.split(text))
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else quoted(part) for part in parts
        )

    def json(self, schema: Schema, root: Schema | None = None, lenient: bool = False) -> str:
        """JSON that fits a schema, or a part of `root`. `lenient` skips what cannot be enforced."""
        shared = root if root and '"$ref"' in json.dumps(schema) else {}
        definitions = {key: shared[key] for key in ("$defs", "definitions") if key in shared}
        options = JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule("%json " + json.dumps({**definitions, **schema, "x-guidance": options}))

    def free_text(self, without: Iterable[str], *conditions: str) -> str:
        """A terminal for any text that holds none of these marks, and meets the conditions."""
        excluded = f"~({ANY_TEXT} {either(map(quoted, without))} {ANY_TEXT})"
        return self.terminal(" & ".join([ANY_TEXT, excluded, *conditions]))

    def up_to(self, text: str, end: str) -> str:
        """A terminal, then `end`. The lexer never backs up, so plain text after it must join its lexeme."""
        plain, *rest = self._splitter.split(end)
        return f"{self.terminal(f'{text} {quoted(plain)}') if plain else text} {self.literal(''.join(rest))}"

    def fields(self, fields: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in order with separators between them. Each comes with whether it is required."""
        first = rest = ""  # for the later fields: if none came before them, and if one did
        for field, required in reversed(fields):
            first = self.rule(f"{field} {rest}" if required else f"{field} {rest} | {first or quoted('')}")
            rest = self.rule(f"({separator} {field}){'' if required else '?'} {rest}")
        return first


def quoted(text: Any) -> str:
    """A string as a Lark literal."""
    return json.dumps(text, ensure_ascii=False)


def either(alternatives: Iterable[str]) -> str:
    """One of these expressions."""
    return f"({' | '.join(dict.fromkeys(alternatives))})"
