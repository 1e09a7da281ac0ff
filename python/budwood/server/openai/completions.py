"""POST /v1/completions."""

from typing import Any

from budwood.generation import Completion, PromptScores, Update
from budwood.server import limits
from budwood.server.errors import too_many
from budwood.server.model import GenerationRequest, ServedModel
from budwood.server.openai.choices import ChoicesRequest, ChoicesWriter, StreamOptions
from budwood.server.openai.fields import PromptFields, TopLogprobs
from budwood.server.openai.logprobs import CompletionLogprobs, prompt_text
from budwood.server.writer import Json

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest, PromptFields):
    """The body. `prompt` is a string, token ids, or a list of either."""

    echo: bool = False
    logprobs: TopLogprobs | None = None

    def prepare(self, model: ServedModel) -> "CompletionWriter":
        """Tokenize the prompts, and return the writer that holds the request."""
        target = model.target(self.model)
        echoed = self.logprobs if self.echo else None
        config = self.to_config(target, model.defaults, logprobs=self.logprobs, prompt_logprobs=echoed)
        default = None if -1 in (self.max_tokens, self.max_completion_tokens) else _DEFAULT_MAX_TOKENS
        many = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        given = self.prompt if many else [self.prompt]
        if len(given) > (most := min(model.loop.scheduler.limits.max_queued, limits.MAX_CHOICES)):
            raise too_many("prompt", len(given), "prompts", most)
        if (choices := len(given) * (config.n or 1)) > limits.MAX_CHOICES:
            raise too_many("prompt", choices, "choices (prompts times n)", limits.MAX_CHOICES)
        prompts = [target.prompt(each, config) for each in given]
        request = GenerationRequest(target, prompts, config, self.stream, self.echo, default)
        return CompletionWriter(request, self.stream_options)


class CompletionWriter(ChoicesWriter):
    """Each choice is text, which under `echo` begins with its prompt."""

    id_prefix, object_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest, options: StreamOptions) -> None:
        super().__init__(request, options)
        self._logprobs: dict[int, CompletionLogprobs | None] = {}  # by choice, once it has begun

    def events(self, choice: int, update: Update) -> str:
        """What a stream says about one update."""
        text, logprobs = self._advance(choice, update, update.prompt)
        return self._text_chunk(choice, text, update, logprobs)

    def _content(self, index: int, completion: Completion) -> Json:
        text, logprobs = self._advance(index, completion, completion.prompt_scores)
        return {"text": text, "logprobs": logprobs}

    def _text_delta(self, text: str) -> Json:
        return {"text": text}

    def _advance(self, index: int, new: Update | Completion, echoed: PromptScores | None) -> tuple[str, Any]:
        """The text and the `logprobs` that these tokens add to a choice."""
        request, tokenizer, text = self.request, self.request.tokenizer, new.text
        if index not in self._logprobs:
            prompt, wanted = request.prompts[index // request.n], request.config.logprobs is not None
            self._logprobs[index] = CompletionLogprobs(tokenizer, prompt) if wanted else None
            text = prompt_text(tokenizer, prompt) + text if request.echo else text
        logprobs = self._logprobs[index]
        return text, logprobs.describe(new, echoed) if logprobs else None
