"""POST /v1/responses, and the routes for a stored response."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from budwood.server import limits
from budwood.server.errors import ApiError, shown, too_many
from budwood.server.model import ServedModel
from budwood.server.openai.chat import ChatCompletionRequest
from budwood.server.openai.responses.items import to_messages
from budwood.server.openai.responses.writer import ResponsesWriter, response_of_item
from budwood.server.openai.translation import SharedFields, objects, string, under_names
from budwood.server.schema import Array, Range, Schema, missing, unsupported
from budwood.server.writer import Json

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
# What the response repeats, as it was given.
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "user",
)


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Schema):
    format: _Format = Field(default_factory=lambda: _Format.parse({}))
    verbosity: Annotated[Any, unsupported("such setting", "medium")] = None


class _Reasoning(Schema):
    effort: str | None = None
    # The thought itself is always given, and no summary of it.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class ResponsesRequest(SharedFields):
    """The body."""

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Array[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    max_output_tokens: Annotated[int, Range(1)] | None = None
    include: Array[str] = Field(default_factory=list)

    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: int | None = None  # counts only the calls of tools that a server runs
    stream_options: dict[str, Any] | None = None

    background: Annotated[Any, unsupported("background responses", False)] = None
    context_management: Annotated[Any, unsupported("compaction", [])] = None
    conversation: Annotated[Any, unsupported("conversations (see previous_response_id)")] = None
    prompt: Annotated[Any, unsupported("stored prompts")] = None
    top_logprobs: Annotated[Any, unsupported("logprobs on this route", 0)] = None
    truncation: Annotated[Any, unsupported("truncation of the input", "disabled")] = None

    def prepare(self, model: ServedModel) -> ResponsesWriter:
        """Render and tokenize the conversation, and return the writer that holds the request."""
        if "message.output_text.logprobs" in self.include:
            raise ApiError(
                "this route gives no logprobs; use /v1/chat/completions", "include", "unsupported_value"
            )
        items = list(self._items(model))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        body = self.shared() | {
            "messages": system + to_messages(items),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
            "response_format": self._response_format(),
        }
        with under_names(_NAMES):
            request = ChatCompletionRequest.parse(body).to_request(model)
        return ResponsesWriter(request, self._echo(), [item for _, item in items] if self.store else None)

    def _items(self, model: ServedModel) -> Iterator[tuple[str, Json]]:
        """The whole conversation. An earlier response's instructions are no part of it."""
        if self.previous_response_id is not None:
            previous = _stored(model, self.previous_response_id, "previous_response_id")
            yield from objects(previous["input"] + previous["response"]["output"], "previous_response_id")
        elif self.input is None:
            raise missing("input")
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if isinstance(given, list) and len(given) > limits.MAX_MESSAGES:
            raise too_many("input", len(given), "items", limits.MAX_MESSAGES)
        for path, item in objects([] if given is None else given, "input"):
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            yield path, _stored_item(model, string(item, path, "id"), f"{path}.id") if is_reference else item

    def _response_format(self) -> Json:
        format = self.text.format
        if format.type != "json_schema":
            return {"type": format.type}
        if format.schema_ is None:
            raise missing("text.format.schema")
        return {"type": format.type, "json_schema": {"schema": format.schema_}}

    def _echo(self) -> Json:
        format = self.text.format.model_dump(by_alias=True, exclude_none=True)
        choice = self.tool_choice
        if isinstance(choice, str) and choice not in ("auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        tools = [tool.get("function", tool) for tool in self.tools]
        return {name: getattr(self, name) for name in _ECHOED} | {
            "metadata": self.metadata or {},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": {"name": "response"} | format if "schema" in format else format},
            "tool_choice": choice,
            "tools": [{"parameters": None, "strict": False, **tool, "type": "function"} for tool in tools],
            "truncation": "disabled",
        }


def get_response(model: ServedModel, response_id: str) -> Json:
    """GET /v1/responses/ID."""
    return dict(_stored(model, response_id, "response_id")["response"])


def delete_response(model: ServedModel, response_id: str) -> Json:
    """DELETE /v1/responses/ID."""
    _stored(model, response_id, "response_id")
    model.responses.remove(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def _stored(model: ServedModel, response_id: str, param: str) -> Any:
    if (entry := model.responses.get(response_id)) is None:
        raise _not_stored("response", response_id, param)
    return entry


def _stored_item(model: ServedModel, item_id: str, param: str) -> Json:
    entry = model.responses.get(response_of_item(item_id))
    for item in entry["response"]["output"] if entry else ():
        if item["id"] == item_id:
            return dict(item)
    raise _not_stored("item", item_id, param)


def _not_stored(kind: str, key: str, param: str) -> ApiError:
    message = (
        f"the {kind} {shown(key)} is not stored: only the latest are kept, in memory; send the whole input"
    )
    return ApiError(message, param, "previous_response_not_found", status=404)
