"""Answers in OpenAI's shapes: whole, or as server-sent events."""

import json
from collections.abc import Mapping
from typing import Any

from budwood.generation import Completion, PromptScores, Update
from budwood.server.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_text
from budwood.server.openai.protocol import Order, ServedModel

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(value: Any) -> str:
    """One server-sent event."""
    return f"data: {encode_json(value)}\n\n"


class Answer:
    """Writes the answer to one order. `completions` map each choice's index to its finished sample."""

    def __init__(self, model: ServedModel, order: Order, key: str, created: int) -> None:
        self._tokenizer = model.tokenizer
        self._order = order
        self._head = {
            "id": f"chatcmpl-{key}" if order.chat else f"cmpl-{key}",
            "object": "chat.completion" if order.chat else "text_completion",
            "created": created,
            "model": order.adapter or model.name,
        }
        self._chunk_head = self._head | ({"object": "chat.completion.chunk"} if order.chat else {})
        self._frames: dict[int, tuple[str, str]] = {}  # by choice, once it has begun
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def whole(self, completions: Mapping[int, Completion]) -> dict[str, Any]:
        """The body of a response that is not streamed."""
        choices = []
        for index, completion in sorted(completions.items()):
            if self._order.chat:
                content: dict[str, Any] = {
                    "message": {"role": "assistant", "content": completion.text, "refusal": None}
                }
            else:
                content = {"text": self._echo(index) + completion.text}
            logprobs = self._describe(index, completion, completion.prompt_scores)
            choices.append(_choice(index, content, logprobs, completion.finish_reason))
        return self._head | {"choices": choices, "usage": self._usage(completions)}

    def events(self, index: int, update: Update) -> str:
        """What a stream says about one update of a choice; nothing while text is held back."""
        frame = self._frames.get(index)
        if frame and update.logprobs is None and not update.finish_reason:
            # Nearly every token ends here, where only its text is encoded.
            return f"{frame[0]}{encode_json(update.text)}{frame[1]}" if update.text else ""

        opening, text = "", update.text
        if not frame:
            before, _, after = self._chunk(index, self._piece("\0")).rpartition(encode_json("\0"))
            self._frames[index] = before, after
            text = self._echo(index) + text
            if self._order.chat:
                opening = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
        logprobs = self._describe(index, update, update.prompt)
        return opening + self._chunk(index, self._piece(text), logprobs, update.finish_reason)

    def closing_events(self, completions: Mapping[int, Completion]) -> str:
        """The end of a stream."""
        usage = self._chunk_head | {"choices": [], "usage": self._usage(completions)}
        return (event(usage) if self._order.include_usage else "") + "data: [DONE]\n\n"

    def _chunk(
        self, index: int, content: dict[str, Any], logprobs: Any = None, reason: str | None = None
    ) -> str:
        usage = {"usage": None} if self._order.include_usage else {}
        return event(self._chunk_head | {"choices": [_choice(index, content, logprobs, reason)]} | usage)

    def _piece(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}} if self._order.chat else {"text": text}

    def _echo(self, index: int) -> str:
        order = self._order
        return prompt_text(self._tokenizer, order.prompts[index // order.samples]) if order.echo else ""

    def _describe(self, index: int, new: Update | Completion, echoed: PromptScores | None) -> Any:
        order = self._order
        if new.logprobs is None:
            return None
        if order.chat:
            return chat_logprobs(self._tokenizer, new)
        if index not in self._logprobs:
            self._logprobs[index] = CompletionLogprobs(self._tokenizer, order.prompts[index // order.samples])
        return self._logprobs[index].describe(new, echoed)

    def _usage(self, completions: Mapping[int, Completion]) -> dict[str, Any]:
        cached = sum(completion.cached_tokens for completion in completions.values() if not completion.index)
        return count_tokens(self._order, completions) | {"prompt_tokens_details": {"cached_tokens": cached}}


def count_tokens(order: Order, completions: Mapping[int, Completion]) -> dict[str, Any]:
    """OpenAI's `usage`, in which a prompt counts once however many samples it has."""
    prompt = sum(len(prompt.tokens) for prompt in order.prompts)
    new = sum(len(completion.token_ids) for completion in completions.values())
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _choice(index: int, content: dict[str, Any], logprobs: Any, reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
