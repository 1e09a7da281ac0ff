"""The layouts in which people keep training rows, and the one form that they are all brought to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from budwood.errors import FormatError
from budwood.io.text import parse_json

Message = dict[str, Any]

# Each layout's columns, by precedence: Alpaca files often carry a `text` column too.
_LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"), ("text",))
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}
_JSON_NAMES = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}

COLUMN_CURE = (
    "Rows need `messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`, "
    "or `text`; name other columns with --prompt-column and --completion-column, --messages-column "
    "or --text-column"
)


class Example(NamedTuple):
    """A row: plain text, or a conversation that ends with a reply."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    replies: tuple[int, ...] = ()  # the messages that carry loss
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Columns:
    """The user's names for the columns, where they are not the usual ones."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    system: str | None = None

    def match(self, names: Iterable[str]) -> dict[str, str] | None:
        """The column that fills each part of a layout, ignoring letter case; None if no layout fits."""
        names = list(names)
        spellings = {column_key(name): name for name in names}

        def find(part: str) -> str | None:
            wanted = getattr(self, part, None) or part
            return wanted if wanted in names else spellings.get(column_key(wanted))

        if self.system and find("system") is None:
            return None
        named = [layout for layout in _LAYOUTS if any(getattr(self, part, None) for part in layout)]
        for layout in named or _LAYOUTS:
            if all(find(part) is not None for part in layout):
                extras: tuple[str, ...] = () if layout == ("text",) else ("system", "tools")
                extras += ("input", "history") if "instruction" in layout else ()
                return {part: name for part in (*layout, *extras) if (name := find(part)) is not None}
            if layout == ("instruction", "output") and any(map(find, ("prompt", "completion", *layout))):
                break  # half a pair is a mistake, not a reason to train on `text`
        return None

    def mismatch(self, names: Iterable[str]) -> str:
        """Why `match` found nothing."""
        names = list(names)
        present = {column_key(name) for name in names}
        found = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
        for wanted in vars(self).values():
            if wanted and column_key(wanted) not in present:
                return f"there is no column {wanted!r} (found: {found})"
        for pair in ((self.prompt or "prompt", self.completion or "completion"), ("instruction", "output")):
            if len(missing := [name for name in pair if column_key(name) not in present]) == 1:
                return f"there is no column {missing[0]!r} (found: {found}). {COLUMN_CURE}"
        return f"no known columns (found: {found}). {COLUMN_CURE}"


def column_key(name: str) -> str:
    """What the spellings of one header have in common."""
    return " ".join(name.replace("_", " ").casefold().split())


class ExampleParser:
    """Turns rows into examples. Its `FormatError`s do not say where the row came from."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._last_match: tuple[tuple[Any, ...], dict[str, str] | None] = ((), None)

    def __call__(self, row: Any) -> Example:
        """The example in one JSON value or table row."""
        if not isinstance(row, dict | Mapping):
            raise FormatError(f"a row must be an object with named columns, not {_kind(row)}")
        parts = self._match(row)
        if "text" in parts:
            return Example(_text(row, parts["text"]))
        context: list[Message] = []  # turns that carry no loss, whoever speaks
        if column := parts.get("messages", parts.get("conversations")):
            turns = _messages(row[column], column)
        elif "instruction" in parts:
            turns = _alpaca(row, parts)
        else:
            context, turns = (
                _turns(row, parts["prompt"], "user"),
                _turns(row, parts["completion"], "assistant"),
            )
        system = _optional_text(row, parts.get("system"))
        if system and not any(message["role"] == "system" for message in context + turns):
            context.insert(0, {"role": "system", "content": system})
        tools = row[parts["tools"]] if "tools" in parts else None
        return _conversation(context, turns, _list(tools, parts["tools"]) if tools else None)

    def _match(self, row: Mapping[Any, Any]) -> dict[str, str]:
        names, parts = self._last_match
        if parts is None or names != tuple(row):
            parts = self._columns.match(name for name in row if isinstance(name, str))
            if parts is None:
                raise FormatError(self._columns.mismatch(map(str, row)))
            self._last_match = (tuple(row), parts)
        if None in row.values():
            # Tools that merge data sets fill the other layouts' columns with nulls.
            return self._columns.match(str(name) for name in row if row[name] is not None) or parts
        return parts


def _conversation(context: list[Message], turns: list[Message], tools: list[Any] | None) -> Example:
    if not any(message["role"] == "assistant" for message in turns):
        raise FormatError("the conversation has no assistant turn, so there is nothing to learn from it")
    messages = context + turns
    weights = [message.pop("weight", 1) for message in messages]
    replies = tuple(
        index
        for index, message in enumerate(turns, len(context))
        if message["role"] == "assistant"
        and weights[index]
        and (message["content"].strip() or message.get("tool_calls"))
    )
    return Example("", tuple(messages[: replies[-1] + 1] if replies else messages), replies, tools)


def _alpaca(row: Mapping[str, Any], parts: dict[str, str]) -> list[Message]:
    request = (_text(row, parts["instruction"]), _optional_text(row, parts.get("input")))
    history = _list(row[parts["history"]] or [], parts["history"]) if "history" in parts else []
    turns = []
    for pair in (*history, ["\n\n".join(filter(None, request)), _text(row, parts["output"])]):
        if not (isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise FormatError("`history` must be a list of [request, reply] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns


def _turns(row: Mapping[str, Any], column: str, role: str) -> list[Message]:
    value = row[column]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _messages(value, column)
    return [{"role": role, "content": _text(row, column)}]


def _messages(value: Any, column: str) -> list[Message]:
    return [_message(item, number, column) for number, item in enumerate(_list(value, column), 1)]


def _message(item: Any, number: int, column: str) -> Message:
    where = f"message {number} of {column!r}"
    if not isinstance(item, dict):
        raise FormatError(f"{where} is {_kind(item)}, not an object with `role` and `content`")
    fields = {str(key).lower(): value for key, value in item.items() if value is not None}
    speaker = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if speaker is None or content is None:
        raise FormatError(f"{where} needs `role` and `content` (or `from` and `value`)")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise FormatError(f"{where} has the role {speaker!r:.40}; use system, user, assistant or tool")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise FormatError(f"{where} has a part that is not text; only text can be trained on")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise FormatError(f"the content of {where} is {_kind(content)}; it must be text")
    if fields.get("weight", 1) not in (0, 1):
        raise FormatError(f"the weight of {where} must be 0 (no loss) or 1")
    return {"role": role, "content": content, **dict(sorted(fields.items()))}


def _list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str):  # as a table's cell holds one
        value = parse_json(value, f"the list in {column!r}")
    if not isinstance(value, list):
        raise FormatError(f"{column!r} is {_kind(value)}; it must be a list")
    return value


def _text(row: Mapping[str, Any], column: str) -> str:
    value = row[column]
    if not isinstance(value, str):
        raise FormatError(f"{column!r} is {_kind(value)}; it must be text")
    return value


def _optional_text(row: Mapping[str, Any], column: str | None) -> str:
    return "" if column is None or row[column] is None else _text(row, column)


def _kind(value: Any) -> str:
    if value is None:
        return "missing"
    return "text" if isinstance(value, str) else _JSON_NAMES.get(type(value), type(value).__name__)
