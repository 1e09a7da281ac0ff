"""What chat completions and text completions share: their common fields, and a response made of choices."""

from abc import abstractmethod
from collections import Counter
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from budwood.generation import Completion, Update
from budwood.server.errors import ApiError
from budwood.server.model import GenerationRequest, ServedModel, token_usage
from budwood.server.openai.fields import SamplingFields
from budwood.server.schema import Schema, unsupported
from budwood.server.writer import Completions, Json, ResponseWriter, encode_json, event


class StreamOptions(Schema):
    """`stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: the usage so far, in every chunk
    include_obfuscation: Annotated[Any, unsupported("padding of chunks", False)] = None


class ChoicesRequest(SamplingFields):
    """The fields of both routes."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    # Labels for a provider's records, which ask nothing of the answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options.include_usage and not self.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options", "invalid_value")
        return self

    @abstractmethod
    def prepare(self, model: ServedModel) -> "ChoicesWriter":
        """Render and tokenize the prompts, and return the writer that holds the request."""


class ChoicesWriter(ResponseWriter):
    """A response, or a stream of chunks, with a choice for each sample."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, request: GenerationRequest, options: StreamOptions) -> None:
        super().__init__(request)
        self._options = options
        self._is_counting = options.include_usage and options.continuous_usage_stats
        self._written = Counter[int]()  # tokens, by choice
        self._frames: dict[int, tuple[str, str]] = {}  # the JSON around a chunk's text, once it has begun

    def whole(self, completions: Completions) -> Json:
        """The body of a response that is not streamed."""
        choices = [
            {"index": index, **self._content(index, completion), "finish_reason": finish_reason(completion)}
            for index, completion in sorted(completions.items())
        ]
        return self._head(self.object_name) | {"choices": choices, "usage": self._usage(completions)}

    def closing_events(self, completions: Completions) -> str:
        """The end of a stream."""
        usage = self._head(self.chunk_name) | {"choices": [], "usage": self._usage(completions)}
        return (event(usage) if self._options.include_usage else "") + "data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> str:
        """The end of a stream that failed."""
        return event({"error": error.to_dict()})

    @abstractmethod
    def _content(self, index: int, completion: Completion) -> Json:
        """What a finished choice says, with its `logprobs`."""

    @abstractmethod
    def _text_delta(self, text: str) -> Json:
        """The fields of a chunk's choice that carry new text."""

    def _chunk(self, index: int, delta: Json, logprobs: Any = None, reason: str | None = None) -> str:
        usage: Json = {"usage": None} if self._options.include_usage else {}
        if self._is_counting:
            read = len(self.request.prompts[index // self.request.n].tokens)
            usage = {"usage": token_usage(read, self._written[index])}
        choice = {"index": index, **delta, "logprobs": logprobs, "finish_reason": reason}
        return event(self._head(self.chunk_name) | {"choices": [choice]} | usage)

    def _text_chunk(self, index: int, text: str, update: Update, logprobs: Any) -> str:
        self._written[index] += len(update.token_ids)
        if index not in self._frames:
            before, _, after = self._chunk(index, self._text_delta("\0")).rpartition(encode_json("\0"))
            self._frames[index] = before, after
        if logprobs is not None or update.completion or self._is_counting:
            reason = finish_reason(update.completion) if update.completion else None
            return self._chunk(index, self._text_delta(text), logprobs, reason)
        return encode_json(text).join(self._frames[index]) if text else ""  # nearly every token ends here

    def _head(self, kind: str) -> Json:
        name = self.request.target.name
        return {"id": f"{self.id_prefix}-{self.key}", "object": kind, "created": self.created, "model": name}

    def _usage(self, completions: Completions) -> Json:
        usage: Json = self.request.usage(completions)
        if self.reports_cache:
            cached = sum(each.cached_tokens for each in completions.values() if not each.index)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if thought := sum(each.reasoning_tokens for each in completions.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage


def finish_reason(completion: Completion) -> str:
    """OpenAI's word for why a sample ended."""
    made_calls = completion.tool_calls and completion.finish_reason == "stop"
    return "tool_calls" if made_calls else completion.finish_reason
