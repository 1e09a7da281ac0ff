"""POST /v1/embeddings, and POST /v1/rerank as Cohere, Jina and vLLM have it."""

import base64
import uuid
from abc import abstractmethod
from typing import Annotated, Any, Literal

import numpy as np

from budwood.encoding.pipeline import Pipeline, Rows
from budwood.models.pooling import TextTokens
from budwood.server import limits
from budwood.server.encoders import EncodingRequest, ServedEncoders
from budwood.server.errors import ApiError, invalid, too_many
from budwood.server.schema import Array, Range, Schema
from budwood.server.texts import checked_size, in_turn
from budwood.server.writer import Json
from budwood.wording import counted


class EncoderRequest(Schema):
    """What the two routes share."""

    model: str | None = None
    user: str | None = None
    truncate: bool = True  # if false, a text that is too long is refused

    @abstractmethod
    def prepare(self, encoders: ServedEncoders) -> EncodingRequest:
        """Find the model, and tokenise."""

    def usage(self, param: str, texts: list[TextTokens], pipeline: Pipeline) -> Json:
        """The tokens that will be read, and how many texts were cut, if that is allowed."""
        tokens, cut = sum(len(text.ids) for text in texts), sum(text.cut for text in texts)
        if cut and not self.truncate:
            limit = pipeline.tokenizer.max_length
            message = f"{param} has {counted(cut, 'text')} beyond the model's limit of {limit:,} tokens"
            raise ApiError(message, param, "context_length_exceeded")
        if tokens > limits.MAX_INPUT_TOKENS:
            raise too_many(param, tokens, "tokens", limits.MAX_INPUT_TOKENS)
        return {"prompt_tokens": tokens, "total_tokens": tokens, "truncated_texts": cut}


class EmbeddingsRequest(EncoderRequest):
    """OpenAI's fields, and `prompt_name`, which chooses one of the model's prompts."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Range(1)] | None = None
    prompt_name: str | None = None

    def prepare(self, encoders: ServedEncoders) -> EncodingRequest:
        """Find the model, and tokenise."""
        target = encoders.target(self.model, embeds=True)
        pipeline = target.pipeline
        if (self.dimensions or 0) > pipeline.width:
            raise invalid("dimensions", f"at most {pipeline.width} for this model", self.dimensions)
        dimensions = target.encoder._kept_dimensions(pipeline, self.dimensions)
        texts = self._texts(pipeline)
        usage = self.usage("input", texts, pipeline)

        def respond(rows: Rows) -> Json:
            vectors = pipeline.shortened(rows, dimensions).astype("<f4", copy=False)
            encoded = self.encoding_format == "base64"
            values = (
                [base64.b64encode(row.tobytes()).decode() for row in vectors] if encoded else vectors.tolist()
            )
            data = [{"object": "embedding", "index": i, "embedding": each} for i, each in enumerate(values)]
            return {"object": "list", "data": data, "model": target.name, "usage": usage}

        return EncodingRequest(target, texts, respond)

    def _texts(self, pipeline: Pipeline) -> list[TextTokens]:
        given = self.input
        is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
        inputs = [given] if is_one else given
        if (
            not isinstance(inputs, list)
            or not inputs
            or {type(each) for each in inputs} not in ({str}, {list})
        ):
            raise invalid("input", "a string, an array of token ids, or an array of either", given)
        if len(inputs) > limits.MAX_INPUTS:
            raise too_many("input", len(inputs), "items", limits.MAX_INPUTS)
        if isinstance(inputs[0], str):
            prompt = pipeline.tokenizer.prompt(name=self.prompt_name)
            return in_turn(checked_size("input", inputs), lambda: pipeline.tokenize(inputs, prompt))
        if self.prompt_name is not None:
            raise ApiError(
                "token ids are read as they are; leave out prompt_name", "prompt_name", "invalid_value"
            )
        size, limit = pipeline.tokenizer.tokenizer.vocab_size, pipeline.tokenizer.max_length
        for ids in inputs:
            if not ids or not all(type(token) is int and 0 <= token < size for token in ids):
                raise invalid("input", f"made of this model's token ids, from 0 to {size - 1}", ids)
        return [TextTokens(ids[:limit], cut=len(ids) > limit) for ids in inputs]


class RerankRequest(EncoderRequest):
    """A document is a string, or an object with its `text`."""

    query: str
    documents: Array[Any]
    top_n: Annotated[int, Range(0)] = 0  # all
    return_documents: bool = True

    def prepare(self, encoders: ServedEncoders) -> EncodingRequest:
        """Find the model, and tokenise."""
        target = encoders.target(self.model, embeds=False)
        pipeline = target.pipeline
        if len(self.documents) > limits.MAX_INPUTS:
            raise too_many("documents", len(self.documents), "items", limits.MAX_INPUTS)
        if (size := checked_size("query", [self.query]) * len(self.documents)) > limits.MAX_BODY_BYTES:
            raise too_many("query", size, "bytes, counted for each document", limits.MAX_BODY_BYTES)
        documents: list[Any] = [
            each.get("text") if isinstance(each, dict) else each for each in self.documents
        ]
        if not documents or not all(isinstance(each, str) for each in documents):
            raise invalid("documents", "one or more strings, or objects with a text", self.documents)
        size += checked_size("documents", documents)
        texts = in_turn(size, lambda: pipeline.search_texts(self.query, documents))
        usage = self.usage("documents", texts, pipeline)

        def respond(rows: Rows) -> Json:
            scores = pipeline.search_scores(rows)
            relevance = pipeline.relevance(scores).tolist()
            results = [
                {"index": index, "relevance_score": relevance[index]}
                | ({"document": {"text": documents[index]}} if self.return_documents else {})
                for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist()
            ]
            return {
                "id": f"rerank-{uuid.uuid4().hex}",
                "model": target.name,
                "results": results,
                "usage": usage,
            }

        return EncodingRequest(target, texts, respond)
