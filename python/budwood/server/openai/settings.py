"""The sampling fields, which chat requests, completion requests and batch rows share."""

from typing import Any

from budwood.generation import GenerateConfig
from budwood.server.openai import limits
from budwood.server.openai.errors import ApiError
from budwood.server.openai.fields import Fields, number, too_many, wrong

_TOOLS = "tool calling"
_UNSUPPORTED: dict[str, tuple[str, list[Any]]] = {
    "tools": (_TOOLS, [[]]),
    "functions": (_TOOLS, [[]]),
    "tool_choice": (_TOOLS, ["none", "auto"]),
    "function_call": (_TOOLS, ["none", "auto"]),
    "parallel_tool_calls": (_TOOLS, [False, True]),  # says nothing where there are no tools
    "audio": ("audio output", []),
    "modalities": ("output but text", [["text"]]),
    "moderation": ("moderation", []),
    "prediction": ("predicted outputs (the server's `--draft lookup` has the same purpose)", []),
    "prompt_cache_options": ("settings for its prefix cache", [{}, {"mode": "implicit"}]),
    "prompt_cache_retention": ("lasting prefix cache", ["in_memory"]),
    "reasoning_effort": ("such setting (a template's own switch goes in chat_template_kwargs)", []),
    "service_tier": ("service tiers", ["auto", "default"]),
    "store": ("store of completions", [False]),
    "suffix": ("insertion of text", [""]),
    "verbosity": ("such setting", ["medium"]),
    "web_search_options": ("web search", []),
}


def read_settings(fields: Fields, vocab_size: int) -> GenerateConfig:
    """Everything but log-probabilities, whose fields differ between the routes."""
    fields.unsupported(_UNSUPPORTED)
    top_k = fields.integer("top_k", -1)  # other servers spell "no limit" as -1
    stop_token_ids = fields.optional("stop_token_ids", list)
    config = GenerateConfig(
        max_tokens=_max_tokens(fields),
        temperature=fields.number("temperature", 0, 2),
        top_k=top_k and max(top_k, 0),
        top_p=fields.number("top_p", 0, 1),
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100),
        presence_penalty=fields.number("presence_penalty", -2, 2),
        frequency_penalty=fields.number("frequency_penalty", -2, 2),
        logit_bias=_logit_bias(fields.optional("logit_bias", dict), vocab_size),
        json_schema=_schema(fields),
        seed=fields.integer("seed", -(2**63), 2**64 - 1),
        n=fields.integer("n", 1, limits.MAX_SAMPLES),
        stop=_stop_strings(fields.take("stop")),
        stop_token_ids=stop_token_ids and token_ids("stop_token_ids", stop_token_ids, vocab_size),
        ignore_eos=fields.optional("ignore_eos", bool),
    )
    fields.unsupported({"best_of": ("ranking of samples (ask for `n` with logprobs)", [config.n or 1])})
    return config


def token_ids(path: str, ids: Any, vocab_size: int) -> list[int]:
    """`ids`, which must be an array of token ids."""
    if not isinstance(ids, list):
        raise wrong(path, "an array of token ids", ids)
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise wrong(path, f"made of token ids from 0 to {vocab_size - 1}", token)
    return ids


def _max_tokens(fields: Fields) -> int | None:
    old, new = fields.integer("max_tokens", 0), fields.integer("max_completion_tokens", 0)
    if old is not None and new is not None and old != new:
        message = f"max_tokens is {old} but max_completion_tokens is {new}; give only one"
        raise ApiError(message, "max_tokens", "invalid_value")
    return old if new is None else new


def _logit_bias(bias: dict[str, Any] | None, vocab_size: int) -> dict[int, float] | None:
    if bias is None:
        return None
    if len(bias) > vocab_size:
        raise too_many("logit_bias", len(bias), "tokens", vocab_size)
    keys = [int(key) if key.isdecimal() and len(key) < 20 else key for key in bias]
    values = [number("logit_bias", value, -100, 100) for value in bias.values()]
    return dict(zip(token_ids("logit_bias", keys, vocab_size), values, strict=True))


def _stop_strings(stop: Any) -> list[str] | None:
    if stop is None:
        return None
    strings = stop if isinstance(stop, list) else [stop]
    if len(strings) > limits.MAX_STOP_STRINGS:
        raise too_many("stop", len(strings), "strings", limits.MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise wrong("stop", "one or more strings that are not empty", string)
        if len(string) > limits.MAX_STOP_CHARACTERS:
            raise too_many("stop", len(string), "characters in one string", limits.MAX_STOP_CHARACTERS)
    return strings


def _schema(fields: Fields) -> dict[str, Any] | None:
    given = fields.optional("response_format", dict)
    if given is None:
        return None
    form = Fields(given, "response_format")
    kind = form.required("type", str)
    schema: dict[str, Any] | None = None
    if kind == "json_schema":
        wrapper = Fields(form.required("json_schema", dict), form.path("json_schema"))
        schema = wrapper.required("schema", dict)
        wrapper.optional("name", str)
        wrapper.optional("description", str)
        wrapper.optional("strict", bool)  # the schema is enforced either way
        wrapper.finish()
    elif kind == "json_object":
        schema = {"type": "object"}
    elif kind != "text":
        raise wrong(form.path("type"), '"text", "json_object" or "json_schema"', kind)
    form.finish()
    return schema
