"""The marks between which models reason before they answer."""

import re

THOUGHT_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
EMPTY_THOUGHT = re.compile(
    "|".join(rf"\s*{re.escape(start)}\s*{re.escape(end)}\s*" for start, end in THOUGHT_MARKS.items())
)


def without_thought(reply: str) -> str:
    """What follows the thought that a reply's own text holds, if it holds one."""
    end = next((end for end in THOUGHT_MARKS.values() if end in reply), None)
    return reply.rpartition(end)[2].lstrip("\n") if end else reply


def open_thought(prompt: str) -> str | None:
    """The mark that would close the thought which a prompt ends by opening."""
    tail = prompt[-64:].rstrip()
    return next((end for start, end in THOUGHT_MARKS.items() if tail.endswith(start)), None)
