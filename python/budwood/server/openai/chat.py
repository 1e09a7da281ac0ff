"""POST /v1/chat/completions."""

from budwood.generation import Completion, Update
from budwood.server.errors import ApiError, invalid
from budwood.server.model import GenerationRequest, ServedModel
from budwood.server.openai.choices import ChoicesRequest, ChoicesWriter
from budwood.server.openai.fields import ConversationFields, TopLogprobs
from budwood.server.openai.logprobs import chat_logprobs
from budwood.server.writer import Json

_OPENING = {"delta": {"role": "assistant", "content": ""}}


class ChatCompletionRequest(ChoicesRequest, ConversationFields):
    """The body."""

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def prepare(self, model: ServedModel) -> "ChatCompletionWriter":
        """Render and tokenize the conversation, and return the writer that holds the request."""
        target = model.target(self.model)
        config = self.to_config(target, model.defaults, logprobs=self.top_logprobs if self.logprobs else None)
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        if config.max_tokens == 0:
            raise invalid("max_tokens", "a whole number of at least 1", 0)
        prompt = target.prompt(self.render(target), config, "messages")
        request = GenerationRequest(target, [prompt], config, self.stream)
        return ChatCompletionWriter(request, self.stream_options)


class ChatCompletionWriter(ChoicesWriter):
    """Each choice is an assistant's message."""

    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def events(self, choice: int, update: Update) -> str:
        """What a stream says about one update. A choice's first chunk gives the role."""
        role = "" if choice in self._frames else self._chunk(choice, _OPENING)
        return role + self._text_chunk(choice, update.text, update, chat_logprobs(self.request, update))

    def _content(self, index: int, completion: Completion) -> Json:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        return {"message": message, "logprobs": chat_logprobs(self.request, completion)}

    def _text_delta(self, text: str) -> Json:
        return {"delta": {"content": text}}
