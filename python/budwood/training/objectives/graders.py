"""The built-in rewards. Each gives a reply 1 or 0, and is named as NAME or NAME:ARGUMENT."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from budwood.chat.messages import Message, MessageError, normalize_messages
from budwood.chat.requests import ChatOptions
from budwood.errors import FormatError, InvalidArgumentError, import_extra
from budwood.generation import Completion
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.generation.sampling.reply_constraint import mark_tokens
from budwood.io.tables import find_column
from budwood.io.text import parse_json, read_json_object
from budwood.models import Tokenizer
from budwood.training.data.prompts import Task, text_of

# A dash is a sign unless it follows a word or a number, as in "3-4".
_NUMBER = re.compile(r"((?<![\w)])[-\u2212])?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


class Written(NamedTuple):
    """A sample's whole text, and the same as a message, with its reasoning and its tool calls apart."""

    text: str
    message: Message


class Grader(ABC):
    """Judges a reply by what its row expects."""

    takes_argument: ClassVar[bool] = False

    def __init__(self, name: str, argument: str | None) -> None:
        if argument and not self.takes_argument:
            raise InvalidArgumentError(f"the reward {name} takes no argument; got {argument!r}")
        self.name = name
        self.argument = argument

    def __str__(self) -> str:
        return f"{self.name}:{self.argument}" if self.argument else self.name

    def __call__(self, task: Task, replies: Sequence[Written]) -> list[float]:
        """Each reply's reward."""
        expected = self.expected(task)
        return [float(self.accepts(reply, expected)) for reply in replies]

    @abstractmethod
    def expected(self, task: Task) -> Any:
        """What a row asks of its reply. Raises `FormatError` if it does not say."""

    @abstractmethod
    def accepts(self, reply: Written, expected: Any) -> bool:
        """Whether a reply is right."""

    def _answer(self, task: Task) -> Any:
        if task.answer is None:
            raise FormatError(
                f"the reward {self.name} needs the right reply, in `answer`, `solution`, `completion` or a "
                "last assistant turn; name another column with --completion-column"
            )
        return task.answer


class ExactMatch(Grader):
    """The reply is the row's answer, but for outer white space."""

    def expected(self, task: Task) -> str:
        """The answer's text."""
        return text_of(self._answer(task)).strip()

    def accepts(self, reply: Written, expected: str) -> bool:
        """Whether the texts are the same."""
        return bool(reply.message["content"].strip() == expected)


class FinalNumber(Grader):
    """The last number in the reply equals the last in the row's answer."""

    def expected(self, task: Task) -> Decimal:
        """The answer's last number."""
        answer = self._answer(task)
        number = Decimal(str(answer)) if type(answer) in (int, float) else _last_number(text_of(answer))
        if number is None:
            raise FormatError(f"the reward {self.name} needs a number in the answer; got {answer!r:.60}")
        return number

    def accepts(self, reply: Written, expected: Decimal) -> bool:
        """Whether the values are equal, however they are written."""
        return _last_number(reply.message["content"]) == expected


class Regex(Grader):
    """A pattern is found in the reply: the argument, or else the row's `regex` or `pattern`."""

    takes_argument = True

    def expected(self, task: Task) -> re.Pattern[str]:
        """The pattern."""
        pattern = self.argument or _cell(task, "regex", "pattern")
        if not isinstance(pattern, str):
            raise FormatError("the reward regex needs a pattern, as regex:PATTERN or in a column `regex`")
        try:
            return re.compile(pattern)
        except re.error as error:
            raise FormatError(f"the reward's pattern {pattern!r:.60} is malformed: {error}") from None

    def accepts(self, reply: Written, expected: re.Pattern[str]) -> bool:
        """Whether it is found anywhere; ^ and $ anchor it."""
        return bool(expected.search(reply.text.strip()))


class ValidJson(Grader):
    """The reply is JSON that fits the argument's schema file, or else the row's `schema`, if any."""

    takes_argument = True

    def __init__(self, name: str, argument: str | None) -> None:
        super().__init__(name, argument and json.dumps(read_json_object(Path(argument).expanduser())))

    def expected(self, task: Task) -> Any:
        """A validator, or None if any JSON will do."""
        schema = self.argument or _cell(task, "schema", "json_schema")
        return (
            None if schema is None else _validator(schema if isinstance(schema, str) else json.dumps(schema))
        )

    def accepts(self, reply: Written, expected: Any) -> bool:
        """Whether it parses, and is valid."""
        try:
            value = json.loads(reply.message["content"], parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            return False
        return expected is None or bool(expected.is_valid(value))


class RightToolCall(Grader):
    """The reply makes the calls in the row's answer or `tool_calls`, in any order, and no other."""

    def expected(self, task: Task) -> list[Any]:
        """The calls' names and arguments. An answer in words asks for none."""
        given = _cell(task, "tool_calls")
        given = self._answer(task) if given is None else given
        if isinstance(given, str):
            with suppress(FormatError):
                given = parse_json(given, "the answer")
        calls = [given] if isinstance(given, dict) else given if isinstance(given, list) else []
        if calls and isinstance(calls[-1], dict) and "role" in calls[-1]:
            calls = calls[-1].get("tool_calls") or []
        try:
            return _calls(
                normalize_messages([{"role": "assistant", "content": "", "tool_calls": calls}], "answer")[0]
            )
        except MessageError as error:
            raise FormatError(str(error)) from None

    def accepts(self, reply: Written, expected: list[Any]) -> bool:
        """Whether names and arguments are equal."""
        made = _calls(reply.message)
        return len(made) == len(expected) and all(
            made.count(call) == expected.count(call) for call in expected
        )


GRADERS: dict[str, type[Grader]] = {
    "exact_match": ExactMatch,
    "final_number": FinalNumber,
    "regex": Regex,
    "json_schema": ValidJson,
    "tool_call": RightToolCall,
}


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


def _cell(task: Task, *names: str) -> Any:
    cells = (task.columns[column] for name in names if (column := find_column(task.columns, name)))
    return next((cell for cell in cells if cell not in (None, "")), None)


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal("-" * bool(found[-1][0]) + found[-1][1].replace(",", "")) if found else None


def _calls(message: Message) -> list[Any]:
    return [call["function"] for call in message.get("tool_calls", ())]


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
