"""The OpenAI API, with vLLM's extensions: a file for each route, and the fields that they share."""

from budwood.server.openai.chat import ChatCompletionRequest
from budwood.server.openai.completions import CompletionRequest
from budwood.server.openai.embeddings import EmbeddingsRequest, EncoderRequest, RerankRequest
from budwood.server.openai.responses import ResponsesRequest
from budwood.server.writer import GeneratingRequest

# The server and OpenAI batch files both name these by path.
COMPLETION_ROUTES: dict[str, type[GeneratingRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}
ENCODER_ROUTES: dict[str, type[EncoderRequest]] = {
    "/v1/embeddings": EmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/v2/rerank": RerankRequest,  # where Cohere's client looks
    "/rerank": RerankRequest,
}
