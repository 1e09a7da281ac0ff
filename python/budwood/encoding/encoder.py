"""A model that reads whole texts: it embeds, scores, reranks and classifies them."""

import reprlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from budwood.checks import flag, refusal, whole_number
from budwood.encoding.pipeline import Pipeline, Rows
from budwood.encoding.tokenizing import Text
from budwood.errors import DTypeError, InvalidArgumentError
from budwood.io.hub import find_model, find_model_and_adapter
from budwood.io.paths import StrPath
from budwood.models import Tokenizer
from budwood.models.adapters import load_for_model
from budwood.models.loading.weights import WeightFormat
from budwood.models.pooling import TextTokens
from budwood.models.pretrained import load_body
from budwood.tensors.threads import thread_limit

_TEXTS_AT_ONCE = 1024  # are tokenised, which bounds the memory of a long list


@dataclass(frozen=True)
class RankedDocument:
    """A document's place in the list that was given, and its logit or cosine."""

    index: int
    score: float


@dataclass(frozen=True)
class Classification:
    """The likeliest label with its probability, and every label's in the model's order."""

    label: str
    score: float
    scores: dict[str, float]


@dataclass(frozen=True)
class EncoderStats:
    """What an encoder has read so far. `truncated` of the texts were cut to its length limit."""

    texts: int = 0
    tokens: int = 0
    truncated: int = 0


class Encoder:
    """An embedding model, a cross-encoder or a classifier. Threads may share it.

    Nothing is padded, and a text's result has the same bits in any batch. Each method takes `adapter`, the
    name of a loaded one.

    Args:
        model: A Hugging Face model's name, or its folder. An adapter's runs on the base that it names.
        weights: How to hold the weights; "auto" keeps them as stored.
        compute: "fast" multiplies quantised weights by 8-bit activations.
        threads: The most threads to use.
        adapters: PEFT folders to load, by name. Each may bring a head of its own.
        dimensions: Keep only so many values of each vector.
        max_length: The most tokens of a text or a pair, in place of the model's own limit.

    Attributes:
        default_adapter: The adapter that `model` named, which serves the calls that name none.
    """

    def __init__(
        self,
        model: StrPath,
        weights: WeightFormat = "auto",
        compute: Literal["precise", "fast"] = "precise",
        threads: int | None = None,
        adapters: Mapping[str, StrPath] | None = None,
        *,
        dimensions: int | None = None,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(adapters, Mapping | None):
            raise refusal("adapters", 'a mapping such as {"name": folder}', adapters)
        self.threads = None if threads is None else whole_number("threads", threads, least=1)
        self._dimensions, self._max_length = dimensions, max_length
        self._stats, self._stats_lock = EncoderStats(), threading.Lock()
        base, self.default_adapter = find_model_and_adapter(model)
        folder = find_model(base)
        with thread_limit(self.threads):
            self._body = load_body(folder, weights, compute=compute)
        self._tokenizer = Tokenizer(folder)
        self._pipelines: dict[str | None, Pipeline] = {None: self._bind(self.default_adapter)}
        if dimensions is not None:
            self._embedder().dimensions(dimensions)
        for name, path in (adapters or {}).items():
            self.load_adapter(name, path)

    @property
    def dimensions(self) -> int:
        """The length of a vector."""
        return self._pipeline().dimensions(self._dimensions)

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its logits. An embedding model has none."""
        return self._pipeline().head.labels

    @property
    def max_length(self) -> int:
        """The most tokens of a text or a pair. Longer ones are cut, and counted in `stats`."""
        return self._pipeline().tokenizer.max_length

    @property
    def prompts(self) -> dict[str, str]:
        """The model's prompts, by name."""
        return dict(self._pipeline().tokenizer.settings.prompts)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the loaded adapters."""
        return tuple(filter(None, list(self._pipelines)))

    def stats(self) -> EncoderStats:
        """The texts and tokens read so far, and how many texts were cut."""
        return self._stats

    def load_adapter(self, name: str, path: StrPath) -> None:
        """Load a PEFT adapter under a name, in place of any that had it."""
        if not isinstance(name, str) or not name:
            raise refusal("an adapter's name", "a string that is not empty", name)
        self._pipelines[name] = self._bind(path)

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter."""
        self._pipeline(name or "")
        self._pipelines.pop(name, None)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        adapter: str | None = None,
    ) -> Rows:
        """f32 [texts, dimensions], pooled and normalised as the model says. One string gives one vector.

        Args:
            texts: What to embed.
            prompt: Goes before each text. `prompt_name` takes one of the model's `prompts`.
            dimensions: Keep only so many values. Vectors of length 1 are scaled to that length again.
            normalize: Scale to length 1, even if the model does not.
        """
        pipeline = self._embedder(adapter)
        kept, normalize = self._kept_dimensions(pipeline, dimensions), flag("normalize", normalize)
        listed = _listed("texts", [texts] if isinstance(texts, str) else texts, pairs=False)
        rows = self._rows(pipeline, listed, pipeline.tokenizer.prompt(prompt, prompt_name))
        vectors = pipeline.shortened(rows, kept, normalize)
        return vectors[0] if isinstance(texts, str) else vectors

    def score(self, pairs: Iterable[Sequence[str]], *, adapter: str | None = None) -> Rows:
        """A cross-encoder's raw logits: f32 [pairs], or [pairs, labels] if it has several labels."""
        if isinstance(pairs, Sequence) and pairs and all(isinstance(item, str) for item in pairs):
            raise DTypeError("score takes a list of pairs, such as [(query, document)]")
        logits = self.logits(pairs, adapter=adapter)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def logits(self, texts: str | Iterable[str | Sequence[str]], *, adapter: str | None = None) -> Rows:
        """A classifier's raw logits for texts or pairs: f32 [texts, labels]."""
        pipeline = self._pipeline(adapter)
        if not pipeline.head.labels:
            raise InvalidArgumentError(
                "this is an embedding model, with no labels to score; use embed or rerank, or train a "
                "classifier on it with `budwood finetune --objective classify`"
            )
        listed = _listed("texts", [texts] if isinstance(texts, str) else texts, pairs=True)
        return self._rows(pipeline, listed, pipeline.tokenizer.prompt())

    def classify(
        self, texts: str | Iterable[str | Sequence[str]], *, adapter: str | None = None
    ) -> list[Classification]:
        """The label of each text or pair."""
        pipeline = self._pipeline(adapter)
        labels, logits = pipeline.head.labels, self.logits(texts, adapter=adapter)
        return [
            Classification(labels[best], scores[best], dict(zip(labels, scores, strict=True)))
            for best, scores in zip(logits.argmax(1), pipeline.probabilities(logits).tolist(), strict=True)
        ]

    def rerank(
        self, query: str, documents: Iterable[str], *, top_k: int | None = None, adapter: str | None = None
    ) -> list[RankedDocument]:
        """The documents, best first: by a cross-encoder's logits, or by an embedding model's cosines."""
        if not isinstance(query, str):
            raise DTypeError(f"the query must be a string, not {type(query).__name__}")
        top_k = None if top_k is None else whole_number("top_k", top_k, least=1)
        pipeline = self._pipeline(adapter)
        texts = pipeline.search_texts(query, _listed("documents", documents, pairs=False))
        scores = pipeline.search_scores(self._run(pipeline, texts))
        best_first = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [RankedDocument(index, float(scores[index])) for index in best_first]

    def _pipeline(self, adapter: str | None = None) -> Pipeline:
        """The model under an adapter, with its head and tokenizer."""
        if not isinstance(adapter, str | None) or adapter not in self._pipelines:
            known = ", ".join(self.adapters) or "none"
            raise InvalidArgumentError(f"there is no adapter {reprlib.repr(adapter)}; loaded: {known}")
        return self._pipelines[adapter]

    def _embedder(self, adapter: str | None = None) -> Pipeline:
        """`_pipeline`, which must give vectors."""
        if (pipeline := self._pipeline(adapter)).head.labels:
            raise InvalidArgumentError(
                "this is a classifier or a cross-encoder, which gives no vectors; use an embedding model"
            )
        return pipeline

    def _kept_dimensions(self, pipeline: Pipeline, dimensions: int | None) -> int:
        """The length of a call's vectors: what it asks for, or else this encoder's."""
        return pipeline.dimensions(self._dimensions if dimensions is None else dimensions)

    def _run(self, pipeline: Pipeline, texts: Sequence[TextTokens]) -> Rows:
        """A pipeline's rows for texts that it has tokenised, on this encoder's threads and in its counts."""
        with thread_limit(self.threads):
            rows = pipeline.run(texts)
        tokens, cut = sum(len(text.ids) for text in texts), sum(text.cut for text in texts)
        with self._stats_lock:
            before = self._stats
            self._stats = EncoderStats(
                before.texts + len(texts), before.tokens + tokens, before.truncated + cut
            )
        return rows

    def _rows(self, pipeline: Pipeline, texts: Sequence[Text], prompt: str) -> Rows:
        rows = np.empty((len(texts), pipeline.width), np.float32)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = slice(start, start + _TEXTS_AT_ONCE)
            rows[part] = self._run(pipeline, pipeline.tokenize(texts[part], prompt, start))
        return rows

    def _bind(self, path: StrPath | None) -> Pipeline:
        adapter = None if path is None else load_for_model(path, self._body.folder)
        with thread_limit(self.threads):
            return Pipeline.of(self._body, self._tokenizer, adapter, self._max_length)


def _listed(name: str, items: Any, *, pairs: bool) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise DTypeError(f"{name} must be a list of strings, not {type(items).__name__}")
    listed = list(items)
    for index, item in enumerate(listed):
        if isinstance(item, str):
            continue
        is_pair = isinstance(item, list | tuple | np.ndarray) and len(item) == 2
        if not (pairs and is_pair and all(isinstance(text, str) for text in item)):
            expected = "a string or a pair of strings" if pairs else "a string"
            raise DTypeError(f"{name}[{index}] must be {expected}, not {reprlib.repr(item)}")
        listed[index] = tuple(item)
    return listed
