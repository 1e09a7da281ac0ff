"""Examples as tokens, and which of those carry loss."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from budwood.chat.messages import Example, Message
from budwood.chat.templates import Span
from budwood.chat.tokenizer import ChatTokenizer
from budwood.errors import UnsupportedError


@dataclass(frozen=True)
class TokenRow:
    """A row's tokens. It ends with its last target, so it is empty if it has none."""

    tokens: list[int]
    targets: list[int]  # ascending positions of the tokens that carry loss; never 0
    cut: bool = False  # the length limit took some or all of its targets


class Renderer:
    """Writes examples as one model reads them. Several threads may use it at once."""

    def __init__(self, tokenizer: ChatTokenizer, max_length: int, chat_template: bool = True) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.uses_template = chat_template and bool(tokenizer.templates.sources)

    def __call__(self, example: Example) -> TokenRow:
        """Tokenise and label an example, and cut it to the length limit."""
        if not (example.replies or example.text.strip()):
            return TokenRow([], [])
        if not example.messages:
            tokens = self._ended(self.tokenizer.encode(example.text))
            targets: Sequence[int] = range(len(tokens))
        elif self.uses_template:
            tokens, targets = self._conversation(example)
        else:
            tokens, targets = self._continuation(example)
        kept = [position for position in targets if 0 < position < self.max_length]
        cut = bool(targets) and targets[-1] >= self.max_length
        return TokenRow(tokens[: kept[-1] + 1] if kept else [], kept, cut)

    def prompt(self, example: Example) -> list[int]:
        """The tokens from which a model would generate the example's last reply."""
        if self.uses_template:
            return self.tokenizer.encode(self._render(example.messages[:-1], example.tools, True), False)
        return self.tokenizer.encode(self._plain_prompt(example))

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _plain_prompt(self, example: Example) -> str:
        if [message["role"] for message in example.messages[:-1]] not in (["user"], ["system", "user"]):
            raise UnsupportedError(
                "a conversation of several turns needs a chat template; use a model that has one, "
                "or write the rows as `prompt` and `completion`, or as `text`"
            )
        return "\n\n".join(message["content"] for message in example.messages[:-1])

    def _continuation(self, example: Example) -> tuple[list[int], Sequence[int]]:
        text, reply = self._plain_prompt(example), example.messages[-1]["content"]
        prompt, tokens = self.tokenizer.encode(text), self.tokenizer.encode(text + reply)
        if tokens[: len(prompt)] != prompt:
            # A token straddles the join, which generation from this prompt could never produce.
            tokens = prompt + self.tokenizer.encode(reply, special=False)
        tokens = self._ended(tokens)
        return tokens, range(len(prompt), len(tokens))

    def _conversation(self, example: Example) -> tuple[list[int], Sequence[int]]:
        text = self._render(example.messages, example.tools)
        tokens, offsets = self.tokenizer.encode_with_offsets(text, special=False)
        targets: set[int] = set()
        for reply in example.replies:
            start, end = self._reply_span(example, reply, text)
            inside = [i for i, (first, last) in enumerate(offsets) if last > start and first < end]
            if start < end and inside:
                targets.update(range(inside[0], self._through_end_token(tokens, inside[-1]) + 1))
        if targets and self._turn_ending is None:
            # The template has no end token, and without one the model would never learn to stop.
            last = max(targets)
            tokens = self._ended(tokens[: last + 1])
            targets.update(range(last, len(tokens)))
        return tokens, sorted(targets)

    def _render(self, messages: Sequence[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        return self.tokenizer.templates.render(messages, prompt, tools=tools)[0]

    def _reply_span(self, example: Example, reply: int, text: str) -> Span:
        """Where a reply stands in `text`: what changes when a marker takes its place.

        Comparing whole conversations needs no help from the template, and holds for templates that trim
        a reply, or write it differently once later turns follow.
        """
        marker = next(mark for mark in map(chr, itertools.count(0xE000)) if mark not in text)
        messages = list(example.messages)
        messages[reply] = {"role": "assistant", "content": marker}
        probe = self._render(messages, example.tools)
        start = common_prefix_length(text, probe)
        if start < probe.find(marker):
            # The reply replaced some of the template's own text, as reasoning does an empty block for it.
            prompt = self._render(messages[:reply], example.tools, prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, len(text) - common_prefix_length(text[start:][::-1], probe[start:][::-1])

    def _through_end_token(self, tokens: list[int], last: int) -> int:
        """The position of the token that ends the turn whose text stops at `last`."""
        if self._turn_ending is None:
            return last
        closer, distance = self._turn_ending
        # One more than the distance, since the text's last token may or may not merge with what follows.
        for position in range(last + 1, min(last + distance + 2, len(tokens))):
            if tokens[position] == closer or tokens[position] in self.tokenizer.end_token_ids:
                return position
        return last

    @cached_property
    def _turn_ending(self) -> tuple[int, int] | None:
        """The token with which the template closes a reply, and how many tokens after its text that comes."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        tail = self._render(exchange, None).partition("\ue000")[2]
        closers = self.tokenizer.end_token_ids | self.tokenizer.special_token_ids
        tokens = self.tokenizer.encode(tail, special=False)
        return next(((token, distance) for distance, token in enumerate(tokens, 1) if token in closers), None)


def common_prefix_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """How many leading items two strings or lists share; by bisection, so that C does the comparing."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
