"""The built-in rewards. Each gives a reply 1 or 0, and is named as NAME or NAME:ARGUMENT.

Each is a function that makes a test of replies from a row, or raises `FormatError` if the row does not say.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from budwood.chat.messages import Message
from budwood.chat.requests import ChatOptions
from budwood.errors import FormatError, InvalidArgumentError, import_extra
from budwood.generation import Completion
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.generation.sampling.reply_constraint import mark_tokens
from budwood.io.paths import as_path
from budwood.io.tables import find_column
from budwood.io.tables.cells import parse_cell
from budwood.io.text import parse_json, read_json_object
from budwood.models import Tokenizer
from budwood.training.data.layouts import normalized
from budwood.training.data.prompts import Task, text_of
from budwood.training.tool_calls import calls_of, compare_calls

# A dash is a sign unless it follows a word or a number, as in "3-4".
_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212])?\$?"
    r"((?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?)"
)
# A whole cell as spreadsheets write -3, 2.5 or 1234 in some places, which is something else in others.
_AMBIGUOUS = re.compile(r"\([\d.,]+\)|[\d.,]+-|-?\d[\d. ]*,(\d\d?|\d{4,})|-?0,\d+|-?\d+(\s\d{3})+[.,\d]*")


class Written(NamedTuple):
    """A sample's whole text, and the same as a message, with its reasoning and its tool calls apart."""

    text: str
    message: Message


Test: TypeAlias = Callable[[Written], bool]


def exact_match(task: Task) -> Test:
    """The reply is the row's answer, but for outer white space."""
    expected = text_of(_answer(task, "exact_match")).strip()
    return lambda reply: reply.message["content"].strip() == expected


def final_number(task: Task) -> Test:
    """The last number in the reply equals the last in the row's answer, however they are written."""
    answer = text_of(_answer(task, "final_number")).strip()
    if (expected := _last_number(answer)) is None or _AMBIGUOUS.fullmatch(answer):
        raise FormatError(
            f"the reward final_number needs a number in the answer, such as -1234.5; got {answer!r:.60}"
        )
    return lambda reply: _last_number(reply.message["content"]) == expected


def regex(task: Task, argument: str | None = None) -> Test:
    """A pattern is found anywhere in the reply: the argument, or else the row's `regex` or `pattern`."""
    pattern = argument or _cell(task, "regex", "pattern")
    if not isinstance(pattern, str):
        raise FormatError("the reward regex needs a pattern, as regex:PATTERN or in a column `regex`")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise FormatError(f"the reward's pattern {pattern!r:.60} is malformed: {error}") from None
    return lambda reply: bool(compiled.search(reply.text.strip()))


def json_schema(task: Task, argument: str | None = None) -> Test:
    """The reply is JSON that fits the argument's schema, or else the row's `schema`, if any."""
    schema = argument or _cell(task, "schema", "json_schema")
    validator = (
        None if schema is None else _validator(schema if isinstance(schema, str) else json.dumps(schema))
    )

    def test(reply: Written) -> bool:
        try:
            value = json.loads(reply.message["content"], parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            return False
        return validator is None or bool(validator.is_valid(value))

    return test


def tool_call(task: Task) -> Test:
    """The reply makes the calls in the row's answer or `tool_calls`, and no other. Words ask for none."""
    given = _cell(task, "tool_calls")
    given = _answer(task, "tool_call") if given is None else given
    if isinstance(given, str):
        with suppress(FormatError):
            given = parse_cell(given, "the answer")
    calls = [given] if isinstance(given, dict) else given if isinstance(given, list) else []
    if calls and isinstance(calls[-1], dict) and "role" in calls[-1]:
        calls = calls[-1].get("tool_calls") or []
    (expected,) = normalized([{"role": "assistant", "content": "", "tool_calls": calls}], "answer")

    def test(reply: Written) -> bool:
        right, total = compare_calls(calls_of(expected), calls_of(reply.message))
        return right == total

    return test


GRADERS: dict[str, Callable[..., Test]] = {
    test.__name__: test for test in (exact_match, final_number, regex, json_schema, tool_call)
}


class Grader:
    """One of `GRADERS`, with its argument."""

    def __init__(self, name: str, argument: str | None) -> None:
        if argument and name not in ("regex", "json_schema"):
            raise InvalidArgumentError(f"the reward {name} takes no argument; got {argument!r}")
        if argument and name == "json_schema":
            argument = json.dumps(read_json_object(as_path(argument)))
        self.name = name
        self.identity = f"{name}:{argument}" if argument else name
        self.test_for = functools.partial(GRADERS[name], argument=argument) if argument else GRADERS[name]

    def __call__(self, task: Task, replies: Sequence[Written]) -> list[float]:
        """Each reply's reward."""
        return list(map(float, map(self.test_for(task), replies)))


def read_replies(samples: Sequence[Completion], task: Task, tokenizer: Tokenizer) -> list[Written]:
    """Samples as the server would read them. They were not held to a grammar, or they would be off policy."""
    asked = task.conversation
    options = ChatOptions(tools=asked.tools, variables=asked.chat_template_kwargs or {})
    _, plan = options.render(tokenizer.templates, asked.messages)
    marks, replies = mark_tokens(tokenizer, plan.marks), []
    for sample in samples:
        decoder = Detokenizer(tokenizer, sample.prompt_token_ids, (), shown=marks)
        tokens = sample.token_ids[:-1] if sample.finish_reason == "stop" else sample.token_ids
        text = "".join(map(decoder.push, tokens)) + decoder.finish()
        replies.append(Written(text, plan.parser().feed(text, last=True).to_message()))
    return replies


def _answer(task: Task, reward: str) -> Any:
    if task.answer is None:
        raise FormatError(
            f"the reward {reward} needs the right reply, in `answer`, `solution`, `completion` or a "
            "last assistant turn; name another column with --completion-column"
        )
    return task.answer


def _cell(task: Task, *names: str) -> Any:
    cells = (task.columns[column] for name in names if (column := find_column(task.columns, name)))
    return next((cell for cell in cells if cell not in (None, "")), None)


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal("-" * bool(found[-1][0]) + found[-1][1].replace(",", "")) if found else None


@functools.lru_cache(256)
def _validator(text: str) -> Any:
    jsonschema, schema = import_extra("jsonschema", "rewards"), parse_json(text, "the schema")
    if not isinstance(schema, dict | bool):
        raise FormatError("the schema must be a JSON object")
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise FormatError(f"the schema is malformed: {error.message}") from None
    # With a registry of its own, it fetches no $ref from the network.
    return kind(schema, registry=import_extra("referencing", "rewards").Registry())
