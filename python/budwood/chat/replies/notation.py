"""A JSON schema as a grammar, for the formats whose values are not written as JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from budwood.chat.replies.grammar import ANY_TEXT, Grammar, either, quoted
from budwood.chat.replies.schemas import Schema, branches, closed, listed_values
from budwood.chat.tools import Tool
from budwood.errors import UnsupportedError

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "contains", "prefixItems", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


class Notation(ABC):
    """The grammar of one tool's arguments. A subclass says how its format spells keys and strings."""

    comma: ClassVar[str]

    def __init__(self, grammar: Grammar, tool: Tool) -> None:
        self.grammar = grammar
        self.tool = tool
        self.root = closed(tool.parameters)

    @abstractmethod
    def string(self, schema: Schema) -> str:
        """Any string that fits."""

    @abstractmethod
    def constant(self, value: Any) -> str:
        """Exactly this value."""

    @abstractmethod
    def member(self, name: str | None, schema: Any) -> str:
        """A key of an object, or any key, with its value."""

    def argument(self, name: str | None, schema: Any) -> str:
        """As `member`, at the top level."""
        return self.member(name, schema)

    def arguments(self) -> str:
        """All the arguments, without any brackets."""
        return self._any_of(self._members(branch, top=True) for branch in self.branches(self.root))

    def value(self, schema: Any) -> str:
        """Any value that fits."""
        key = json.dumps([self.tool.name, schema])
        return self.grammar.recursive(key, lambda: self._any_of(map(self._branch, self.branches(schema))))

    def json(self, schema: Schema) -> str:
        """A value that fits, as JSON."""
        return self.grammar.json(schema, self.root, lenient=not self.tool.strict)

    def branches(self, schema: Any) -> list[Schema]:
        """The schema's alternatives. Under `strict`, each must be enforceable."""
        found = branches(schema, self.root)
        for branch in found if self.tool.strict else ():
            unenforced = {"uniqueItems"} if branch.get("uniqueItems") else _UNENFORCED & branch.keys()
            if unenforced:
                raise UnsupportedError(f"{min(unenforced)} is beyond the grammar of this model's calls")
        return found

    def raw_text(self, schema: Schema, without: Iterable[str]) -> str:
        """A terminal for the characters of a string that fits, if none is escaped."""
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            conditions.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{most}}}/")
        if pattern := schema.get("pattern"):
            inner = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/")
            inner = inner.replace("\\d", "[0-9]").replace("\\w", "[0-9A-Za-z_]")  # ASCII, as in JSON Schema
            parts = [ANY_TEXT * (pattern[0] != "^"), f"/{inner}/", ANY_TEXT * (pattern[-1] != "$")]
            conditions.append(f"({' '.join(parts)})")
        return self.grammar.free_text(without, *conditions)

    def order(self, names: Iterable[str]) -> list[str]:
        """The order in which the model writes keys."""
        return list(names)

    def _any_of(self, alternatives: Iterable[str]) -> str:
        if not (listed := [each or quoted("") for each in alternatives]):
            raise UnsupportedError("no value fits a part of it")
        return either(listed)

    def _branch(self, schema: Schema) -> str:
        if (values := listed_values(schema)) is not None:
            return self._any_of(map(self.constant, values))
        match schema.get("type"):
            case "string":
                return self.string(schema)
            case "integer" | "number":
                return self.json(schema)
            case "boolean":
                return either(map(self.constant, (True, False)))
            case "null":
                return self.constant(None)
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        return either(self._branch({**schema, "type": kind}) for kind in _TYPES)

    def _items(self, schema: Schema) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return ""
        item, further = self.value(schema.get("items", {})), "" if most is None else int(most) - 1
        more = "" if further == 0 else f"({quoted(self.comma)} {item}){{{max(0, least - 1)},{further}}}"
        return f"({item} {more}){'' if least else '?'}"

    def _members(self, schema: Schema, top: bool = False) -> str:
        member, comma = self.argument if top else self.member, quoted(self.comma)
        required, others = schema.get("required", ()), schema.get("additionalProperties", {})
        listed = {**schema.get("properties", {})}
        listed |= {name: others for name in required if name not in listed}
        if listed or not (others is True or isinstance(others, Mapping)):
            names = self.order(name for name in listed if listed[name] is not False)
            return self.grammar.fields(
                [(member(name, listed[name]), name in required) for name in names], comma
            )
        return f"({member(None, others)} ({comma} {member(None, others)})*)?"
