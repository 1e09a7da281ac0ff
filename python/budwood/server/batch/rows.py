"""The kinds of row in a job's input: the request that each makes, and the answer that it gets."""

import hashlib
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from budwood.chat.prompt_format import PromptFormat
from budwood.errors import FormatError
from budwood.generation import Completion, GenerateConfig
from budwood.generation.config import CONSTRAINTS
from budwood.io.tables import find_column
from budwood.io.tables.cells import is_nan, parse_cell
from budwood.server.errors import ApiError, invalid
from budwood.server.model import GenerationRequest, ServedModel, Target
from budwood.server.openai import COMPLETION_ROUTES
from budwood.server.openai.fields import (
    ConversationFields,
    PromptFields,
    SamplingFields,
    TopLogprobs,
    UnusedFields,
)
from budwood.server.openai.logprobs import finite
from budwood.server.schema import Schema, missing
from budwood.server.writer import Completions, Json


@dataclass(frozen=True)
class RowDefaults:
    """What a job says about all its rows. `keep` names further fields to copy to the answers."""

    config: GenerateConfig
    adapter: str | None
    keep: tuple[str, ...]
    prompt_column: str | None = None


class PreparedRow(NamedTuple):
    """A row's request, and the function that gives its answer's fields."""

    request: GenerationRequest
    answer: Callable[[Completions], Json]


def prompt_columns(format: PromptFormat, named: str | None) -> list[str]:
    """The columns that make a user's message, if any are named or remembered."""
    template = format.template
    if template and len(template.columns) > 1:
        return template.columns
    return list(filter(None, [named or (template.columns[0] if template else format.columns.get("prompt"))]))


def makes_turns(format: PromptFormat) -> bool:
    """Whether a row's `prompt` is a user's message, rather than a text to continue."""
    return format.system is not None or bool(format.template)


def from_cells(cells: dict[str, str | None], as_written: Collection[str]) -> Json:
    """A CSV row as the JSON row that it stands for. Settings hold JSON, and an empty cell is absent."""
    row: Json = {}
    for name, cell in cells.items():
        field = name if name in as_written else find_column(FIELDS, name)
        if field is None or cell is None:
            continue
        if (
            name in as_written
            or (field in _TEXT_FIELDS and cell)
            or (field == "prompt" and not find_column(cells, "messages"))
        ):
            row[field] = cell
        elif cell:
            row[field] = cell
            with suppress(FormatError):
                value = parse_cell(cell.lower() if cell in ("TRUE", "FALSE", "True", "False") else cell, name)
                row[field] = cell if field == "stop" and not isinstance(value, list | str) else value
    return row


def split_labels(row: Json, keep: Collection[str], columns: Collection[str]) -> tuple[Json, Json]:
    """The fields that are copied to the answer, and the row without those that serve nothing else."""
    found = {name: column for name in (*LABELS, *keep) if (column := find_column(row, name))}
    labels = {name: row[column] for name, column in found.items() if name in LABELS}
    if kept := {name: row[column] for name, column in found.items() if name not in LABELS}:
        labels["kept"] = kept
    try:
        json.dumps(labels, allow_nan=False)
    except ValueError:
        raise ApiError("a field to be copied holds NaN or Infinity, which JSON lacks") from None
    used = _OpenAiRow.model_fields if _is_openai_row(row) else FIELDS
    only_copied = {name for name in found.values() if name not in used and not find_column(columns, name)}
    return labels, {name: cell for name, cell in row.items() if name not in only_copied}


def prepare_row(row: Json, position: int, model: ServedModel, defaults: RowDefaults) -> PreparedRow:
    """Check a row whose labels have been taken out."""
    if _is_openai_row(row):
        return _prepare_openai_row(_OpenAiRow.parse(row), position, model, defaults)
    naming = next((name for name in ("adapter", "model") if name in row), None)  # null names the model itself
    name = row[naming] if naming else defaults.adapter
    if not isinstance(name, str | None):
        raise invalid(naming or "", "a string", name)
    target = model.target(name, naming or "")
    row = _seeded(_as_conversation(row, target, defaults), position, defaults)
    given = [name for name in ("prompt", "messages") if row.get(name) is not None]
    if len(given) != 1:
        raise ApiError("a row needs either a prompt or messages", "prompt", "missing_required_parameter")
    fields = _PromptRow.parse(row) if given == ["prompt"] else _ChatRow.parse(row)
    own = {name: value for name in CONSTRAINTS if (value := getattr(fields, name)) is not None}
    config = fields.to_config(target, defaults.config, logprobs=fields.logprobs, **own)
    prompt = (
        target.prompt(fields.prompt, config)
        if isinstance(fields, _PromptRow)
        else fields.to_prompt(target, config)
    )
    request = GenerationRequest(target, [prompt], config)
    return PreparedRow(request, partial(_plain_answer, request))


def _is_openai_row(row: Json) -> bool:
    """A table of letters or articles may have a `body` too."""
    return isinstance(row.get("body"), dict) or row.keys() >= {"method", "url", "body"}


def _seeded(fields: Json, position: int, defaults: RowDefaults) -> Json:
    """A row with no seed gets one from the job's and its position, so that equal rows still differ."""
    if fields.get("seed") is not None:
        return fields
    digest = hashlib.sha256(f"{defaults.config.seed or 0} {position}".encode()).digest()
    return fields | {"seed": int.from_bytes(digest[:6])}  # exact as a JSON reader's double


def _as_conversation(row: Json, target: Target, defaults: RowDefaults) -> Json:
    """Where a system prompt or columns are set, a prompt is a user's message, as in training."""
    format = target.tokenizer.templates.format
    wanted = prompt_columns(format, defaults.prompt_column)
    found = {column: name for column in wanted if (name := find_column(row, column))}
    if wanted and len(found) == len(wanted):
        cells = {column: _text(row[name]) for column, name in found.items()}
        content = format.template.fill(cells) if format.template and len(cells) > 1 else cells[wanted[0]]
        row = {name: value for name, value in row.items() if name in FIELDS and name not in found.values()}
        row.pop("prompt", None)
    elif defaults.prompt_column:
        raise missing(defaults.prompt_column)
    elif (makes_turns(format) or row.get("system")) and isinstance(row.get("prompt"), str):
        content = row.pop("prompt")
    else:
        return row
    system = [{"role": "system", "content": text}] if (text := row.pop("system", None)) else []
    return row | {"messages": [*system, {"role": "user", "content": content}]}


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None or is_nan(cell) else json.dumps(cell)


class _PlainRow(SamplingFields):
    unknown_field_hint = "leave it out, or copy it to the output with --keep"

    adapter: str | None = None
    model: str | None = None
    logprobs: TopLogprobs | None = None
    json_schema: dict[str, Any] | None = None
    choices: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None


class _PromptRow(_PlainRow, PromptFields):
    pass


class _ChatRow(_PlainRow, ConversationFields):
    pass


FIELDS = (
    "prompt",
    "system",
    *(name for name in _ChatRow.model_fields if name not in UnusedFields.model_fields),
)
LABELS = ("id", "custom_id", "metadata")
_TEXT_FIELDS = ("prompt", "system", "adapter", "model", "regex", "grammar", "reasoning_effort")


class _OpenAiRow(Schema):
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


def _prepare_openai_row(row: _OpenAiRow, position: int, model: ServedModel, job: RowDefaults) -> PreparedRow:
    if row.url not in COMPLETION_ROUTES:
        raise invalid("url", " or ".join(COMPLETION_ROUTES), row.url)
    unstored = {"store": False} if row.url == "/v1/responses" else {}  # no row may depend on another
    body = {"model": job.adapter} | _seeded(row.body, position, job) | unstored
    writer = COMPLETION_ROUTES[row.url].parse(body).prepare(model)
    if writer.request.stream:
        raise ApiError("a batch job cannot stream; leave stream out", "stream", "unsupported_parameter")
    writer.make_repeatable(str(position))

    def answer(completions: Completions) -> Json:
        return {"response": {"status_code": 200, "body": writer.whole(completions)}}

    return PreparedRow(writer.request, answer)


def _plain_answer(request: GenerationRequest, completions: Completions) -> Json:
    samples = [_describe(completions[index]) for index in range(request.n)]
    several = {"samples": samples} if len(samples) > 1 else {}
    return samples[0] | several | {"usage": request.usage(completions)}


def _describe(sample: Completion) -> Json:
    content: Json = {"text": sample.text, "finish_reason": sample.finish_reason}
    if sample.reasoning or sample.tool_calls or (sample.content or "") != sample.text:
        calls = [vars(call) for call in sample.tool_calls]
        content |= {"content": sample.content, "reasoning": sample.reasoning, "tool_calls": calls}
    if sample.logprobs is not None:
        content |= {"token_ids": sample.token_ids, "logprobs": list(map(finite, sample.logprobs))}
    if sample.top_logprobs is not None:
        content["top_logprobs"] = [
            {str(token): finite(logprob) for token, logprob in top.items()} for top in sample.top_logprobs
        ]
    return content
