"""Turning tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Sequence

from budwood.models.tokenizer import Tokenizer


class Detokenizer:
    """The text that continues a prompt, released as soon as no later token can take it back.

    It leaves out special tokens, but for those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        min_tokens: int = 0,
        shown: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self.stop = stop
        self._shown = shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may be the start of a stop string
        self._starts_afresh = prompt[-1] in tokenizer.special_token_ids
        self._protected = min_tokens  # tokens in which no stop string ends the text
        self.stopped = False
        self.stop_string: str | None = None  # the one that ended the text

    def push(self, token: int) -> str:
        """Add a token, and return the text that it releases."""
        self._protected -= 1
        if token in self._tokenizer.special_token_ids and token not in self._shown:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._starts_afresh:
            # SentencePiece puts a space before the first word of a text, which is no part of that text.
            self._starts_afresh = False
            if data.startswith(b" ") and not self._tokenizer.decode([token]).encode().startswith(data):
                data = data[1:]
        text = self._utf8.decode(data)
        return self._release(self._held + text) if self.stop and self._protected < 0 else text

    def finish(self) -> str:
        """The text that was still held back."""
        if self.stopped:
            return ""
        text = self._release(self._held + self._utf8.decode(b"", final=True))
        return text + self._held

    def _release(self, text: str) -> str:
        found = [(start, stop) for stop in self.stop if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            start, self.stop_string = min(found)
            return text[:start]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self.stop):
            safe += 1
        self._held = text[safe:]
        return text[:safe]
