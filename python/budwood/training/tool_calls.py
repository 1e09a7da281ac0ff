"""Judging a model's tool calls against those in its rows."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from budwood.chat.messages import Example, Message
from budwood.chat.replies.reply import ToolCall
from budwood.chat.requests import ChatOptions
from budwood.chat.tokenizer import ChatTokenizer
from budwood.generation import GenerateConfig
from budwood.generation.config import ChatPrompt
from budwood.generation.loop import EngineLoop

_SPARE_TOKENS = 64  # a model may spell the right calls in more tokens, or say something before them


class CallCounts(NamedTuple):
    """How many of a turn's calls were right, out of those that were expected or made, whichever is more."""

    right: int
    total: int


def calls_of(message: Message) -> list[ToolCall]:
    """The calls in a normalised message."""
    return [ToolCall(**call["function"]) for call in message.get("tool_calls", ())]


def calling_turns(example: Example) -> list[int]:
    """The replies that call the example's tools."""
    replies = example.replies if example.tools else ()
    return [index for index in replies if index and "tool_calls" in example.messages[index]]


def served_prompt(tokenizer: ChatTokenizer, example: Example, turns: int, limit: int) -> ChatPrompt:
    """What a server would make of an example's first turns and its tools."""
    options = ChatOptions(tools=example.tools, variables=example.chat_template_kwargs or {})
    text, plan = options.render(tokenizer.templates, example.messages[:turns])
    return ChatPrompt(tokenizer.encode_prompt(text, limit=limit), plan)


def count_right_calls(
    examples: Sequence[Example],
    tokenizer: ChatTokenizer,
    engine: EngineLoop,
    limit: int,
    max_tokens: int | None,
) -> list[CallCounts]:
    """Generate each calling turn greedily, after the row's own earlier turns."""
    expected, requests = [], []
    for example in examples:
        for index in calling_turns(example):
            prompt, message = served_prompt(tokenizer, example, index, limit), example.messages[index]
            if len(prompt.tokens) < limit:
                calls = calls_of(message)
                assert prompt.plan.format
                said = message.get("reasoning_content", "") + message["content"]
                text = said + prompt.plan.format.write(calls)
                most = max_tokens or 2 * len(tokenizer.encode(text, limit=limit)) + _SPARE_TOKENS
                config = GenerateConfig(max_tokens=most, temperature=0)
                requests.append(engine.scheduler.inputs.make_request(prompt, config, None, stream=False))
                expected.append(calls)
    results = engine.add(requests, stream=False).result()
    return [
        compare_calls(wanted, result.tool_calls) for wanted, result in zip(expected, results, strict=True)
    ]


def compare_calls(wanted: Sequence[ToolCall], made: Sequence[ToolCall]) -> CallCounts:
    """A call is right if its name and its arguments are. The order of calls is free."""
    unmatched = list(map(_comparable, wanted))
    for call in map(_comparable, made):
        if call in unmatched:
            unmatched.remove(call)
    return CallCounts(len(wanted) - len(unmatched), max(len(wanted), len(made)))


def _comparable(value: Any) -> Any:
    """Equal as JSON is: 1 is 1.0, but not true."""
    if isinstance(value, ToolCall):
        return value.name, _comparable(value.arguments)
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def describe_reply(content: str | None, calls: Sequence[ToolCall]) -> str:
    """A reply as one text for exact match, in any format: its content, and a line for each call."""
    lines = [json.dumps(vars(call), ensure_ascii=False, sort_keys=True) for call in calls]
    return "\n".join([content or "", *lines]).strip()
