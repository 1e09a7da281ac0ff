"""A model under one head and one adapter, with its tokenizer: from texts to a row of outputs for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.checks import whole_number
from budwood.encoding.tokenizing import Text, TextTokenizer
from budwood.errors import InvalidArgumentError
from budwood.lora.adapter import Adapter
from budwood.models import Tokenizer
from budwood.models.adapters import adapter_tokenizer, bind_adapter
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead, unit_vectors
from budwood.models.loading.pooled import find_head, in_model_paths, load_head, sentence_folder
from budwood.models.loading.sentence_files import TextSettings
from budwood.models.pooling import TextBatch, TextTokens
from budwood.models.replacing import share_weights
from budwood.tensors import from_numpy, no_grad

Rows = NDArray[np.float32]

# Fewer leave Python's share of a pass too large, and more push its activations out of the cache.
PASS_TOKENS = 384


def passes(texts: Sequence[TextTokens], most_tokens: int = PASS_TOKENS) -> Iterator[slice]:
    """Runs of texts with at most so many tokens. A longer text is a run by itself."""
    start = tokens = 0
    for index, text in enumerate(texts):
        if tokens and tokens + len(text.ids) > most_tokens:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += len(text.ids)
    if texts:
        yield slice(start, len(texts))


def text_settings(body: PreTrainedModel, adapter: Adapter | None, *, classifies: bool) -> TextSettings:
    """An embedding model's prompts and limit do not concern a classifier that is made of it."""
    if classifies and not find_head(body).labels:
        return TextSettings()
    return TextSettings.read(sentence_folder(body, adapter))


@dataclass(frozen=True)
class Pipeline:
    """Several threads may use it at once. A text's row has the same bits whatever else is in the call."""

    model: PreTrainedModel
    tokenizer: TextTokenizer
    adapter: _core.Adapter | None = None

    @classmethod
    def of(
        cls, body: PreTrainedModel, tokenizer: Tokenizer, adapter: Adapter | None, max_length: int | None
    ) -> Self:
        """A loaded body under the head that the adapter brings, or else under its own."""
        head = find_head(body, adapter)
        model, bound = share_weights(body), None
        model.set_head(head)
        load_head(model, adapter)
        if adapter:
            tokenizer = adapter_tokenizer(adapter, tokenizer)
            if (changes := in_model_paths(model, adapter)).modules:
                model, bound = bind_adapter(model, changes)
        settings = text_settings(body, adapter, classifies=bool(head.labels))
        return cls(model, TextTokenizer(tokenizer, settings, body.context_length, max_length), bound)

    @property
    def head(self) -> PooledHead:
        """What the rows are."""
        assert self.model.pooled_head
        return self.model.pooled_head

    @property
    def width(self) -> int:
        """The length of a row."""
        head = self.head
        return head.steps[-1].outputs if head.steps else self.model.width * len(head.pooling.modes)

    def tokenize(self, texts: Sequence[Text], prompt: str = "", first: int = 0) -> list[TextTokens]:
        """Each text's tokens. Messages number the texts from `first`."""
        tokenized = self.tokenizer(texts, prompt)
        for index, text in enumerate(tokenized, first):
            if not text.ids:
                raise InvalidArgumentError(f"text {index} is empty, and this model needs at least one token")
        return tokenized

    def run(self, texts: Sequence[TextTokens]) -> Rows:
        """[texts, width], a pass at a time."""
        rows = np.empty((len(texts), self.width), np.float32)
        with no_grad():
            for part in passes(texts):
                rows[part] = self.model.pooled(
                    TextBatch(texts[part], self.head.pooling, self.adapter)
                ).numpy()
        return rows

    def dimensions(self, wanted: int | None) -> int:
        """How many values of a vector are kept."""
        if wanted is None:
            return min(self.tokenizer.settings.dimensions or self.width, self.width)
        return whole_number("dimensions", wanted, 1, self.width)

    def shortened(self, vectors: Rows, dimensions: int, normalize: bool = False) -> Rows:
        """The vectors' first values. If the model's vectors have length 1, so have these."""
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
        if dimensions < self.width if self.head.normalize else normalize:
            vectors = unit_vectors(from_numpy(vectors)).numpy()
        return vectors

    def search_texts(self, query: str, documents: Sequence[str]) -> list[TextTokens]:
        """What reranking runs: a cross-encoder's pairs, or else the query and then each document."""
        if len(self.head.labels) > 2:
            raise InvalidArgumentError(f"a classifier with {len(self.head.labels)} labels cannot rerank")
        if self.head.labels:
            return self.tokenize([(query, document) for document in documents], self.tokenizer.prompt())
        queries = self.tokenize([query], self.tokenizer.prompt_for("query"))
        return queries + self.tokenize(documents, self.tokenizer.prompt_for("document"))

    def search_scores(self, rows: Rows) -> Rows:
        """From the rows of `search_texts`, each document's logit, or its cosine with the query."""
        if self.head.labels:
            return rows[:, 0] if self.width == 1 else rows[:, 1] - rows[:, 0]
        vectors = unit_vectors(from_numpy(rows))
        cosines: Rows = (vectors[1:] * vectors[0]).sum(1).numpy()
        return cosines

    def relevance(self, scores: Rows) -> Rows:
        """`search_scores` as sentence-transformers reports them: through a sigmoid, unless told otherwise."""
        config = self.model.config
        named = (
            self.tokenizer.settings.activation
            or config.section("sentence_transformers").get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        if not self.head.labels or str(named).endswith("Identity"):
            return scores
        squashed: Rows = from_numpy(np.ascontiguousarray(scores)).sigmoid().numpy()
        return squashed

    def probabilities(self, logits: Rows) -> Rows:
        """What transformers' pipeline makes of a classifier's logits."""
        problem, x = self.model.config.get("problem_type"), from_numpy(np.ascontiguousarray(logits))
        if problem == "regression":
            return logits
        independent = problem == "multi_label_classification" or self.width == 1
        probabilities: Rows = (x.sigmoid() if independent else x.softmax(-1)).numpy()
        return probabilities
