"""The kinds of row in a job's input: the request that each makes, and the answer that it gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from budwood.generation import Completion, GenerateConfig
from budwood.server.errors import ApiError, invalid
from budwood.server.model import GenerationRequest, ServedModel
from budwood.server.openai import COMPLETION_ROUTES
from budwood.server.openai.fields import ConversationFields, SamplingFields, TopLogprobs
from budwood.server.openai.logprobs import finite
from budwood.server.schema import Schema
from budwood.server.writer import Completions, Json


@dataclass(frozen=True)
class RowDefaults:
    """What a job says about all its rows. `keep` names further fields to copy to the answers."""

    config: GenerateConfig
    adapter: str | None
    keep: tuple[str, ...]


class PreparedRow(NamedTuple):
    """A row's request, and the function that gives its answer's fields."""

    request: GenerationRequest
    answer: Callable[[Completions], Json]


def prepare_row(row: Json, position: int, model: ServedModel, defaults: RowDefaults) -> PreparedRow:
    """Check a row whose labels have been taken out."""
    if "body" in row:
        return _prepare_openai_row(_OpenAiRow.parse(row), position, model, defaults)
    given = [name for name in ("prompt", "messages") if row.get(name) is not None]
    if len(given) != 1:
        raise ApiError("a row needs either a prompt or messages", "prompt", "missing_required_parameter")
    fields = _PromptRow.parse(row) if given == ["prompt"] else _ChatRow.parse(row)
    config = fields.to_config(model, defaults.config, logprobs=fields.logprobs)
    if fields.json_schema is not None:
        config.json_schema = fields.json_schema
    naming = next((name for name in ("adapter", "model") if name in row), None)  # null names the model itself
    adapter = model.adapter(row[naming], naming) if naming else defaults.adapter
    source = fields.prompt if isinstance(fields, _PromptRow) else fields.render(model)
    request = GenerationRequest(model, adapter, [model.prompt(source, config, given[0])], config)
    return PreparedRow(request, partial(_plain_answer, request))


class _PlainRow(SamplingFields):
    unknown_field_hint = "leave it out, or copy it to the output with --keep"

    adapter: str | None = None
    model: str | None = None
    logprobs: TopLogprobs | None = None
    json_schema: dict[str, Any] | None = None


class _PromptRow(_PlainRow):
    prompt: Any


class _ChatRow(_PlainRow, ConversationFields):
    pass


class _OpenAiRow(Schema):
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


def _prepare_openai_row(row: _OpenAiRow, position: int, model: ServedModel, job: RowDefaults) -> PreparedRow:
    if row.url not in COMPLETION_ROUTES:
        raise invalid("url", " or ".join(COMPLETION_ROUTES), row.url)
    writer = COMPLETION_ROUTES[row.url].parse({"model": job.adapter} | row.body).prepare(model)
    if writer.request.stream:
        raise ApiError("a batch job cannot stream; leave stream out", "stream", "unsupported_parameter")
    writer.key, writer.created = str(position), 0

    def answer(completions: Completions) -> Json:
        body = writer.whole(completions) | {"usage": writer.request.usage(completions)}
        return {"response": {"status_code": 200, "body": body}}

    return PreparedRow(writer.request, answer)


def _plain_answer(request: GenerationRequest, completions: Completions) -> Json:
    samples = [_describe(completions[index]) for index in range(request.n)]
    several = {"samples": samples} if len(samples) > 1 else {}
    return samples[0] | several | {"usage": request.usage(completions)}


def _describe(sample: Completion) -> Json:
    content: Json = {"text": sample.text, "finish_reason": sample.finish_reason}
    if sample.logprobs is not None:
        content |= {"token_ids": sample.token_ids, "logprobs": list(map(finite, sample.logprobs))}
    if sample.top_logprobs is not None:
        content["top_logprobs"] = [
            {str(token): finite(logprob) for token, logprob in top.items()} for top in sample.top_logprobs
        ]
    return content
