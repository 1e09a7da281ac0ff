"""Answering rows. A row's answer depends on the row, its place and the job alone, never on the schedule."""

import dataclasses
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from budwood.errors import BudwoodError
from budwood.generation import BatchScheduler, Completion, GenerateConfig, RequestId
from budwood.generation.config import with_defaults
from budwood.io.text import parse_json
from budwood.server.batch.output import encode_row
from budwood.server.batch.source import MAX_ROW_CHARACTERS, Row
from budwood.server.openai import limits
from budwood.server.openai.errors import ApiError, as_api_error
from budwood.server.openai.fields import Fields, wrong
from budwood.server.openai.logprobs import finite
from budwood.server.openai.protocol import Order, ServedModel
from budwood.server.openai.responses import Answer, count_tokens
from budwood.server.openai.settings import read_settings

_LABELS = ("id", "custom_id", "metadata")


@dataclass(frozen=True)
class RowDefaults:
    """What a job says about all its rows. `keep` names further fields to copy to the answers."""

    config: GenerateConfig
    adapter: str | None
    keep: Sequence[str]


class Result(NamedTuple):
    """A row's line of the output, and the new tokens in it."""

    place: int
    line: bytes
    tokens: int


@dataclass(slots=True)
class _Task:
    row: Row
    labels: dict[str, Any]
    order: Order
    enveloped: bool
    ids: list[RequestId]
    completions: dict[int, Completion] = field(default_factory=dict)


class Worker:
    """Runs the rows that it is given, many at a time."""

    def __init__(
        self, model: ServedModel, scheduler: BatchScheduler, defaults: RowDefaults, digest: str
    ) -> None:
        self._model = model
        self._scheduler = scheduler
        self._defaults = defaults
        self._digest = digest
        self._tasks: dict[RequestId, _Task] = {}
        self._results: list[Result] = []

    @property
    def room(self) -> int:
        """How many more rows would keep its batch full until it is next given some."""
        return max(0, self._scheduler.limits.max_running - self._scheduler.queued_count)

    def add(self, row: Row) -> None:
        """Queue a row, or answer it at once with its error."""
        labels: dict[str, Any] = {}
        try:
            value = _parse(row)
            labels = self._labels(value)
            enveloped = "body" in value
            order = self._read_envelope(value) if enveloped else self._read_plain(value)
            order = dataclasses.replace(order, config=self._seeded(order.config, row, value))
            task = _Task(row, labels, order, enveloped, order.submit(self._scheduler))
        except BudwoodError as error:
            self._fail(row, labels, error)
        else:
            self._tasks.update(dict.fromkeys(task.ids, task))

    def work(self, seconds: float) -> list[Result]:
        """Step for about so long, or until nothing is left, and hand over the rows that have ended."""
        scheduler, deadline = self._scheduler, time.monotonic() + seconds
        while not scheduler.idle and time.monotonic() < deadline:
            scheduler.step()
            for completion in scheduler.take_finished():
                self._record(completion)
            for request_id, error in scheduler.take_failed().items():
                if task := self._tasks.get(request_id):
                    self._forget(task)
                    self._fail(task.row, task.labels, error)
        results, self._results = self._results, []
        return results

    def _labels(self, value: dict[str, Any]) -> dict[str, Any]:
        """Take out the fields that are only copied to the answer."""
        labels = {name: value.pop(name) for name in _LABELS if name in value}
        if kept := {name: value.pop(name) for name in self._defaults.keep if name in value}:
            labels["kept"] = kept
        try:
            json.dumps(labels, allow_nan=False)
        except ValueError:
            raise ApiError("a field to be copied holds NaN or Infinity, which JSON lacks") from None
        return labels

    def _read_plain(self, value: dict[str, Any]) -> Order:
        model, fields = self._model, Fields(value)
        config = read_settings(fields, model.vocab_size)
        config.logprobs = fields.integer("logprobs", 0, limits.MAX_TOP_LOGPROBS)
        if (schema := fields.optional("json_schema", dict)) is not None:
            config.json_schema = schema
        config = with_defaults(config, self._defaults.config)
        naming = "adapter" if "adapter" in value or "model" not in value else "model"
        adapter = (
            model.adapter(fields.optional(naming, str), naming) if naming in value else self._defaults.adapter
        )

        given = [name for name in ("prompt", "messages") if value.get(name) is not None]
        if len(given) != 1:
            raise ApiError("a row needs either a prompt or messages", "prompt", "missing_required_parameter")
        source = fields.take("prompt") if given == ["prompt"] else model.render_chat(fields)
        fields.finish("leave it out, or copy it to the output with --keep")
        return model.order([model.prompt(source, config, given[0])], config, adapter=adapter)

    def _read_envelope(self, value: dict[str, Any]) -> Order:
        """A row of an OpenAI batch file."""
        fields = Fields(value)
        readers = {
            "/v1/chat/completions": self._model.read_chat,
            "/v1/completions": self._model.read_completion,
        }
        if (method := fields.optional("method", str)) not in (None, "POST"):
            raise wrong("method", '"POST"', method)
        if (url := fields.required("url", str)) not in readers:
            raise wrong("url", " or ".join(readers), url)
        body = fields.required("body", dict)
        fields.finish()
        order = readers[url]({"model": self._defaults.adapter} | body)
        if order.stream:
            raise ApiError("a batch job cannot stream; leave stream out", "stream", "unsupported_parameter")
        return order

    def _seeded(self, config: GenerateConfig, row: Row, value: dict[str, Any]) -> GenerateConfig:
        """A row with no seed gets one from the job's seed and its place, so that equal rows still differ."""
        if value.get("body", value).get("seed") is not None:
            return config
        digest = hashlib.sha256(f"{self._defaults.config.seed or 0} {row.place}".encode()).digest()
        return dataclasses.replace(config, seed=int.from_bytes(digest[:6]))  # exact as a JSON reader's double

    def _record(self, completion: Completion) -> None:
        task = self._tasks.get(completion.request_id)
        if task is None:
            return
        order = task.order
        task.completions[task.ids.index(completion.request_id) * order.samples + completion.index] = (
            completion
        )
        if len(task.completions) == order.choices:
            self._forget(task)
            usage = count_tokens(order, task.completions)
            if task.enveloped:
                body = Answer(self._model, order, str(task.row.place), created=0).whole(task.completions)
                content: dict[str, Any] = {"response": {"status_code": 200, "body": body | {"usage": usage}}}
            else:
                samples = [_describe(task.completions[index]) for index in range(order.samples)]
                content = samples[0] | ({"samples": samples} if len(samples) > 1 else {}) | {"usage": usage}
            content |= {"seed": order.config.seed, "error": None}
            self._emit(task.row, task.labels | content, usage["completion_tokens"])

    def _forget(self, task: _Task) -> None:
        for request_id in task.ids:
            self._scheduler.cancel(request_id)
            del self._tasks[request_id]

    def _fail(self, row: Row, labels: dict[str, Any], error: Exception) -> None:
        # What is no fault of the row stops the job, so that a later run answers the row after all.
        if not isinstance(error, BudwoodError) or isinstance(error, MemoryError | ImportError):
            raise error
        problem = as_api_error(error).to_dict()
        self._emit(row, labels | {"error": problem | {"message": f"line {row.line}: {error}"}}, 0)

    def _emit(self, row: Row, content: dict[str, Any], tokens: int) -> None:
        self._results.append(Result(row.place, encode_row(self._digest, row, content), tokens))


def _parse(row: Row) -> dict[str, Any]:
    if len(row.text) > MAX_ROW_CHARACTERS:
        raise ApiError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", code="limit_exceeded")
    try:
        row.text.encode()
    except UnicodeEncodeError as error:
        raise ApiError(f"the row is not UTF-8 at column {error.start + 1}; save the file as UTF-8") from None
    value = parse_json(row.text, "the row")
    if not isinstance(value, dict):
        raise wrong("", 'a JSON object on one line, such as {"prompt": "Hello"}', value)
    return value


def _describe(sample: Completion) -> dict[str, Any]:
    content: dict[str, Any] = {"text": sample.text, "finish_reason": sample.finish_reason}
    if sample.logprobs is not None:
        content |= {"token_ids": sample.token_ids, "logprobs": list(map(finite, sample.logprobs))}
    if sample.top_logprobs is not None:
        content["top_logprobs"] = [
            {str(token): finite(logprob) for token, logprob in top.items()} for top in sample.top_logprobs
        ]
    return content
