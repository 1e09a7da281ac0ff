"""Log-probabilities in OpenAI's two shapes, with one entry for each token, end tokens included."""

import codecs
import itertools
from typing import Any

from budwood.generation import Completion, PromptScores, Update
from budwood.generation.engine.detokenizer import Detokenizer
from budwood.models.tokenizer import Tokenizer
from budwood.server.model import GenerationRequest, Prompt

_FLOOR = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


def finite(logprob: float) -> float:
    """A log-probability that JSON can hold."""
    return logprob if logprob > _FLOOR else _FLOOR


def chat_logprobs(request: GenerationRequest, new: Update | Completion) -> dict[str, Any] | None:
    """The `logprobs` of a chat choice, if they were asked for."""
    if new.logprobs is None:
        return None

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = request.tokenizer.token_bytes(token)
        return {"token": _spell(data), "logprob": finite(logprob), "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in likeliest.items()]}
        for token, logprob, likeliest in _scored(new)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """The `logprobs` of one completion choice, piece by piece. Offsets count from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._text = Detokenizer(tokenizer, prompt.tokens, ())
        self._offset = len(prompt_text(tokenizer, prompt))

    def describe(self, new: Update | Completion, echoed: PromptScores | None) -> dict[str, list[Any]]:
        """The entries of the new tokens, after the prompt's if that is echoed."""
        scored: list[tuple[int, float | None, dict[int, float] | None]] = []
        offsets: list[int] = []
        if echoed and echoed.logprobs:
            tops = echoed.top_logprobs or [None] * len(echoed.logprobs)
            scored += zip(self._prompt.tokens, echoed.logprobs, tops, strict=True)
            offsets += self._prompt_offsets()
        scored += _scored(new)
        for token in new.token_ids:
            offsets.append(self._offset)
            self._offset += len(self._text.push(token))
        return {
            "tokens": [_spell(self._tokenizer.token_bytes(token)) for token, _, _ in scored],
            "token_logprobs": [None if logprob is None else finite(logprob) for _, logprob, _ in scored],
            "top_logprobs": [self._top(*each) for each in scored],
            "text_offset": offsets,
        }

    def _top(
        self, token: int, logprob: float | None, likeliest: dict[int, float] | None
    ) -> dict[str, float] | None:
        if logprob is None:
            return None
        top: dict[str, float] = {}
        for other, value in ((likeliest or {}) | {token: logprob}).items():
            # Two ids can have one spelling, and then the likelier stands.
            top.setdefault(_spell(self._tokenizer.token_bytes(other)), finite(value))
        return top

    def _prompt_offsets(self) -> list[int]:
        if self._prompt.text is not None:
            starts = [start for start, _ in self._tokenizer.encode_with_offsets(self._prompt.text)[1]]
            return list(itertools.accumulate(starts, max))  # an end token that was added has the span (0, 0)
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        lengths = (len(utf8.decode(self._tokenizer.token_bytes(token))) for token in self._prompt.tokens)
        *starts, total = itertools.accumulate(lengths, initial=0)
        stripped = max(0, total - self._offset)  # SentencePiece drops the first word's space
        return [max(0, start - stripped) for start in starts]


def prompt_text(tokenizer: Tokenizer, prompt: Prompt) -> str:
    """What `echo` repeats."""
    return tokenizer.decode(prompt.tokens, skip_special=False) if prompt.text is None else prompt.text


def _scored(new: Update | Completion) -> list[tuple[int, float, dict[int, float]]]:
    tops = new.top_logprobs or [{}] * len(new.token_ids)
    return list(zip(new.token_ids, new.logprobs or [], tops, strict=True))


def _spell(data: bytes) -> str:
    """A token's text; for part of a character, OpenAI's escaped form."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + data.decode("ascii", "backslashreplace")
