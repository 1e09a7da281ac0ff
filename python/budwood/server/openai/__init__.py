"""The OpenAI API, with vLLM's extensions: a file for each route, and the fields that they share."""

from budwood.server.openai.chat import ChatCompletionRequest
from budwood.server.openai.choices import ChoicesRequest
from budwood.server.openai.completions import CompletionRequest

# The server and OpenAI batch files both name these by path.
COMPLETION_ROUTES: dict[str, type[ChoicesRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
}
