"""The fields that chat requests, completion requests and batch rows share."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from budwood.chat.messages import MessageError, check_template_kwargs, normalize_messages
from budwood.chat.replies.plan import ReplyPlan
from budwood.chat.requests import CHAT_OPTIONS, ChatOptions
from budwood.generation.config import GenerateConfig, with_defaults
from budwood.io.text import parse_json
from budwood.server import limits
from budwood.server.errors import ApiError, too_many
from budwood.server.model import Prompt, Target
from budwood.server.schema import Array, Range, Schema, missing, unsupported

TopLogprobs: TypeAlias = Annotated[int, Range(0, limits.MAX_TOP_LOGPROBS)]
_Stop: TypeAlias = Annotated[
    Array[Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(
        lambda stop: [each for each in (stop if isinstance(stop, list) else [stop]) if each != ""]
    ),
]
_TOOLS = "tool calling without messages"
_FUNCTIONS = "`functions`, the older form of `tools`"


class ConversationFields(Schema):
    """A conversation, its tools and its template's variables. `budwood.chat` checks what they contain."""

    messages: list[Any] = Field(max_length=limits.MAX_MESSAGES)
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: Annotated[int, Range(0)] | None = None

    @model_validator(mode="after")
    def _check_calls(self) -> Self:
        lists = (message.get("tool_calls") for message in self.messages if isinstance(message, dict))
        if (count := sum(len(calls) for calls in lists if isinstance(calls, list))) > limits.MAX_MESSAGES:
            raise too_many("messages", count, "tool calls", limits.MAX_MESSAGES)
        return self

    def to_prompt(self, target: Target, config: GenerateConfig) -> Prompt:
        """The tokens of the prompt, which must fit the context."""
        text, plan = self.render(target)
        return target.prompt(text, config, plan)

    def render(self, target: Target) -> tuple[str, ReplyPlan]:
        """The text of the prompt, and the rules for its reply."""
        messages = normalize_messages(self.messages)
        for index, message in enumerate(messages):
            if "audio" in message:
                problem = "cannot be honoured: Budwood has no audio input; leave it out"
                raise MessageError(f"messages[{index}].audio", problem, unsupported=True)
        asks_for_turn = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_turn:
            problem = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(problem, "continue_final_message", "invalid_value")
        variables = self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        variables |= check_template_kwargs(self.chat_template_kwargs)
        options = ChatOptions(**{name: getattr(self, name) for name in CHAT_OPTIONS}, variables=variables)
        return options.render(target.tokenizer.templates, messages)


class PromptFields(Schema):
    """A plain prompt. Clients send a conversation's fields with it, which may ask for nothing."""

    prompt: Any
    tools: Annotated[Any, unsupported(_TOOLS, [])] = None
    tool_choice: Annotated[Any, unsupported(_TOOLS, "none", "auto")] = None
    parallel_tool_calls: Annotated[Any, unsupported(_TOOLS, False, True)] = None
    reasoning_effort: Annotated[Any, unsupported("reasoning without messages", "none")] = None


class JsonSchemaFormat(Schema):
    """A schema with its labels. It is enforced whether or not it is `strict`."""

    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Schema):
    """`response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise missing("json_schema")
        if self.type != "json_schema" and self.json_schema:
            raise ApiError('json_schema needs the type "json_schema"', "json_schema", "unknown_parameter")
        return self

    def to_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit."""
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Schema):
    """vLLM's `structured_outputs`."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    choice: Array[str] | None = None
    regex: str | None = None
    grammar: str | None = None

    def to_settings(self) -> dict[str, Any]:
        """The constraint, by its name in `GenerateConfig`."""
        schema = (
            parse_json(self.json_, "structured_outputs.json") if isinstance(self.json_, str) else self.json_
        )
        given: dict[str, Any] = {"choices": self.choice, "regex": self.regex, "grammar": self.grammar}
        given["json_schema"] = {"type": "object"} if schema is None and self.json_object else schema
        return {name: value for name, value in given.items() if value is not None}


class UnusedFields(Schema):
    """The API's fields for what Budwood lacks. Each may hold only a value that asks for nothing."""

    functions: Annotated[Any, unsupported(_FUNCTIONS, [])] = None
    function_call: Annotated[Any, unsupported(_FUNCTIONS, "none", "auto")] = None
    cache_control: Any = None  # every prefix is cached anyway
    prompt_cache_breakpoint: Any = None
    audio: Annotated[Any, unsupported("audio output")] = None
    modalities: Annotated[Any, unsupported("output but text", ["text"])] = None
    moderation: Annotated[Any, unsupported("moderation")] = None
    prediction: Annotated[Any, unsupported("predicted outputs (`--draft lookup` has their purpose)")] = None
    prompt_cache_options: Annotated[Any, unsupported("cache settings", {}, {"mode": "implicit"})] = None
    prompt_cache_retention: Annotated[Any, unsupported("lasting prefix cache", "in_memory")] = None
    service_tier: Annotated[Any, unsupported("service tiers", "auto", "default")] = None
    store: Annotated[Any, unsupported("store of completions", False)] = None
    suffix: Annotated[Any, unsupported("insertion of text", "")] = None
    verbosity: Annotated[Any, unsupported("such setting", "medium")] = None
    web_search_options: Annotated[Any, unsupported("web search")] = None


class SamplingFields(UnusedFields):
    """Everything but log-probabilities, whose fields differ between the routes."""

    max_tokens: Annotated[int, Range(-1)] | None = None  # other servers spell "no limit" as -1
    max_completion_tokens: Annotated[int, Range(-1)] | None = None
    min_tokens: Annotated[int, Range(0)] | None = None
    temperature: Annotated[float, Range(0, 2)] | None = None
    top_k: Annotated[int, Range(-1)] | None = None
    top_p: Annotated[float, Range(0, 1)] | None = None
    min_p: Annotated[float, Range(0, 1)] | None = None
    repetition_penalty: Annotated[float, Range(0.01, 100)] | None = None
    presence_penalty: Annotated[float, Range(-2, 2)] | None = None
    frequency_penalty: Annotated[float, Range(-2, 2)] | None = None
    logit_bias: dict[str, Annotated[float, Range(-100, 100)]] | None = Field(None, fail_fast=True)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    seed: Annotated[int, Range(-(2**63), 2**64 - 1)] | None = None
    n: Annotated[int, Range(1, limits.MAX_SAMPLES)] | None = None
    best_of: int | None = None
    stop: _Stop | None = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        old, new = self.max_tokens, self.max_completion_tokens
        if old is not None and new is not None and old != new:
            message = f"max_tokens is {old} but max_completion_tokens is {new}; give only one"
            raise ApiError(message, "max_tokens", "invalid_value")
        if self.best_of not in (None, self.n or 1):
            message = "best_of cannot be honoured: Budwood ranks no samples; ask for `n` with logprobs"
            raise ApiError(message, "best_of", "unsupported_parameter")
        return self

    def to_config(self, target: Target, defaults: GenerateConfig, **settings: Any) -> GenerateConfig:
        """The settings that these fields give. Most go by the same name in `GenerateConfig`."""
        given = {name: getattr(self, name) for name in vars(defaults).keys() & SamplingFields.model_fields}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if given["max_tokens"] == -1:
            given["max_tokens"] = None
        if self.top_k == -1:
            given["top_k"] = 0
        if self.logit_bias:
            given["logit_bias"] = _by_token_id(self.logit_bias, target)
        if self.response_format:
            given["json_schema"] = self.response_format.to_schema()
        if self.structured_outputs:
            given |= self.structured_outputs.to_settings()
        target.token_ids("stop_token_ids", self.stop_token_ids or [])
        return with_defaults(GenerateConfig(**given | settings), defaults)


def _by_token_id(bias: dict[str, float], target: Target) -> dict[int, float]:
    if len(bias) > target.vocab_size:
        raise too_many("logit_bias", len(bias), "tokens", target.vocab_size)
    keys = [int(key) if key.isdecimal() and len(key) < 20 else key for key in bias]
    return dict(zip(target.token_ids("logit_bias", keys), bias.values(), strict=True))
