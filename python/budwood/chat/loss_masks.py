"""Examples as tokens, and which of those carry loss.

Each reply follows exactly the prompt that generation builds for its turn. Replies share a sequence for as
long as each prompt continues the last reply; where a template rewrites earlier turns, a new one begins.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from budwood.chat.messages import REASONING_KEYS, Example, Message
from budwood.chat.omissions import find_omissions, unused_mark
from budwood.chat.thoughts import EMPTY_THOUGHT, open_thought, without_thought
from budwood.chat.tokenizer import ChatTokenizer
from budwood.chat.tools import as_served
from budwood.errors import BudwoodError

_OPENING_CHARACTERS = 40  # the most that a template puts between a generation prompt and a plain reply


@dataclass(frozen=True)
class TokenRow:
    """A sequence of tokens, which ends with its last target."""

    tokens: list[int]
    targets: list[int]  # ascending positions of the tokens that carry loss; never 0


class Encoding(NamedTuple):
    """An example's sequences. One that has none is skipped."""

    sequences: Sequence[TokenRow]
    cut: bool = False  # the length limit took some or all of it
    omitted: frozenset[str] = frozenset()  # the kinds of its parts that the template does not print


class Renderer:
    """Writes examples as one model reads them. Several threads may use it at once."""

    def __init__(self, tokenizer: ChatTokenizer, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length

    def __call__(self, example: Example) -> Encoding:
        """Tokenise and label an example, and cut it to the length limit."""
        if example.replies:
            return self._conversation(example)
        if not example.text.strip():
            return Encoding([])
        tokens = self._ended(self.tokenizer.encode(example.text, limit=self.max_length))
        return self._within_limit([TokenRow(tokens, list(range(len(tokens))))])

    def prompt(self, example: Example, turns: int | None = -1) -> list[int]:
        """The tokens from which a model would answer so many turns; by default, write the last reply."""
        text = self.render(example, example.messages[:turns], True)
        return self.tokenizer.encode_prompt(text, limit=self.max_length)

    def render(self, example: Example, messages: Sequence[Message], prompt: bool = False) -> str:
        """Messages with an example's tools and variables."""
        variables: dict[str, Any] = {"tool_turns": True, **(example.chat_template_kwargs or {})}
        variables["tools"] = as_served(example.tools)
        return self.tokenizer.templates.render(messages, prompt, **variables)[0]

    def _conversation(self, example: Example) -> Encoding:
        sequences: list[TokenRow] = []
        texts = []
        for index in example.replies:
            history = example.messages[:index]
            prompt = (
                self.render(example, history, True) if history else self._around_reply(example, (), "")[0]
            )
            reply = self._reply(example, index, prompt)
            tokens = self.tokenizer.encode_prompt(prompt, limit=self.max_length)
            start = len(tokens)
            tokens += self._ended(self.tokenizer.encode_after(prompt, reply, limit=self.max_length))
            continues = sequences and tokens[:start][: len(sequences[-1].tokens)] == sequences[-1].tokens
            earlier = sequences.pop().targets if continues else []
            sequences.append(TokenRow(tokens, [*earlier, *range(start, len(tokens))]))
            texts.append(prompt + reply)
            if len(tokens) > self.max_length:
                return self._within_limit(sequences)
        omitted = find_omissions(example, texts, partial(self.render, example))
        return self._within_limit(sequences)._replace(omitted=omitted)

    def _reply(self, example: Example, index: int, prompt: str) -> str:
        """What the model should write after the prompt: the reply as the template prints a last turn.

        Its place is what changes when a mark stands in for it, which needs no help from the template.
        """
        *history, message = example.messages[: index + 1]
        text = self.render(example, [*history, message])
        head, tail = self._around_reply(example, history, text)
        start = len(prompt) if text.startswith(prompt) else self._reply_start(example, history, prompt, head)
        if not text.startswith(prompt) and not text.startswith(head[:start]):
            bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            bare["content"] = without_thought(bare["content"])
            if bare != message:  # this prompt leaves no room for a thought
                return self._reply(example._replace(messages=(*history, bare)), index, prompt)
            start = common_prefix_length(text, head)
        end = len(text) - common_prefix_length(text[start:][::-1], tail[::-1])
        reply = text[start : self._turn_end(text, end)]
        if (empty := EMPTY_THOUGHT.match(reply)) and not EMPTY_THOUGHT.match(message["content"]):
            # The template's own, which the prompt does not have. Any space after it may be the reply's.
            own = len(head) - start if text.startswith(head) else len(reply)
            return reply[max(len(empty[0].rstrip()), min(empty.end(), own)) :]
        closing = open_thought(prompt)
        return f"\n{closing}\n\n{reply}" if closing and closing not in reply else reply

    def _around_reply(self, example: Example, history: Sequence[Message], text: str) -> tuple[str, str]:
        """What the template prints before and after a plain last reply. `text` has all that it may print."""
        mark = unused_mark(text)
        marked = self.render(example, [*history, {"role": "assistant", "content": mark}])
        head, _, tail = marked.partition(mark)
        return head, tail

    def _reply_start(self, example: Example, history: Sequence[Message], prompt: str, head: str) -> int:
        """Where in `head` the model's part begins, when the template has rewritten what lies before it."""
        with suppress(BudwoodError):
            opening = prompt[common_prefix_length(prompt, self.render(example, history)) :]
            if opening and (place := head.rfind(opening, -len(opening) - _OPENING_CHARACTERS)) >= 0:
                return place + len(opening)
        return len(head)

    def _turn_end(self, text: str, end: int) -> int:
        """Where the token that closes a turn ends, if one follows the turn's own text."""
        places = ((text.find(stop, max(0, end - len(stop) + 1)), len(stop)) for stop in self._stop_texts)
        return min((place + length for place, length in places if place >= 0), default=end)

    @cached_property
    def _stop_texts(self) -> list[str]:
        spelled = map(self.tokenizer.token_bytes, self.tokenizer.stop_token_ids)
        return [data.decode(errors="replace") for data in spelled if data]

    def _ended(self, tokens: list[int]) -> list[int]:
        """Without an end token, the model would never learn to stop."""
        end = self.tokenizer.eos_token_id
        is_ended = tokens and tokens[-1] in self.tokenizer.stop_token_ids
        return tokens if end is None or is_ended else [*tokens, end]

    def _within_limit(self, sequences: list[TokenRow]) -> Encoding:
        kept = []
        for row in sequences:
            if targets := [position for position in row.targets if 0 < position < self.max_length]:
                kept.append(TokenRow(row.tokens[: targets[-1] + 1], targets))
        return Encoding(kept, any(len(row.tokens) > self.max_length for row in sequences))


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
