"""POST /v1/chat/completions."""

from collections import Counter

from budwood.chat.replies.reply import ToolCall
from budwood.generation import Completion, Update
from budwood.server.errors import ApiError, invalid
from budwood.server.model import GenerationRequest, ServedModel
from budwood.server.openai.choices import ChoicesRequest, ChoicesWriter, StreamOptions
from budwood.server.openai.fields import ConversationFields, TopLogprobs
from budwood.server.openai.logprobs import chat_logprobs
from budwood.server.writer import Json, arguments_text

_OPENING = {"delta": {"role": "assistant", "content": ""}}


class ChatCompletionRequest(ChoicesRequest, ConversationFields):
    """The body."""

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def prepare(self, model: ServedModel) -> "ChatCompletionWriter":
        """Render and tokenize the conversation, and return the writer that holds the request."""
        return ChatCompletionWriter(self.to_request(model), self.stream_options)

    def to_request(self, model: ServedModel) -> GenerationRequest:
        """What the engine is to do. The other dialects translate their bodies to this one."""
        target = model.target(self.model)
        config = self.to_config(target, model.defaults, logprobs=self.top_logprobs if self.logprobs else None)
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        if config.max_tokens == 0:
            raise invalid("max_tokens", "a whole number of at least 1", 0)
        return GenerationRequest(target, [self.to_prompt(target, config)], config, self.stream)


class ChatCompletionWriter(ChoicesWriter):
    """Each choice is an assistant's message."""

    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: GenerationRequest, options: StreamOptions) -> None:
        super().__init__(request, options)
        self._calls_sent = Counter[int]()  # by choice

    def events(self, choice: int, update: Update) -> str:
        """What a stream says about one update. A choice's first chunk gives the role."""
        chunks = [] if choice in self._frames else [self._chunk(choice, _OPENING)]
        if update.reasoning:
            chunks.append(self._chunk(choice, {"delta": _reasoning(update.reasoning)}))
        for call in update.tool_calls:
            index = self._calls_sent[choice]
            self._calls_sent[choice] += 1
            described = {"index": index} | self._call(choice, index, call)
            chunks.append(self._chunk(choice, {"delta": {"tool_calls": [described]}}))
        logprobs = chat_logprobs(self.request, update)
        return "".join(chunks) + self._text_chunk(choice, update.content or "", update, logprobs)

    def _content(self, index: int, completion: Completion) -> Json:
        calls = [self._call(index, *numbered) for numbered in enumerate(completion.tool_calls)]
        message: Json = {
            "role": "assistant",
            "content": completion.content or (None if calls else ""),
            "refusal": None,
        }
        if completion.reasoning:
            message |= _reasoning(completion.reasoning)
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": chat_logprobs(self.request, completion)}

    def _call(self, choice: int, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": arguments_text(call)}
        return {"id": self.call_id(choice, index), "type": "function", "function": function}

    def _text_delta(self, text: str) -> Json:
        return {"delta": {"content": text}}


def _reasoning(text: str) -> Json:
    """Clients look for it under DeepSeek's name or under vLLM's."""
    return {"reasoning_content": text, "reasoning": text}
