"""One model with its KV cache: pages, prefixes and forward passes, but no policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from budwood import _core
from budwood.checks import refusal, whole_number
from budwood.errors import DTypeError, InvalidArgumentError, ShapeError, explain_memory
from budwood.generation.engine.prefix_cache import PAGE_TOKENS, Link, PrefixCache
from budwood.models.tokenizer import Tokenizer
from budwood.nn import Batch, KVCache, KVSpec
from budwood.tensors import Tensor

_LESS_KV = "lower --kv-memory (in Python, SchedulerLimits.kv_bytes)"
_DEFAULT_KV_BYTES = 1 << 30
_DEFAULT_MOST_PAGES = 1 << 15  # a million tokens: a toy model has no use for a gigabyte of tiny pages


class AutoregressiveModel(Protocol):
    """What the scheduler needs of a model. It may also have a `context_length`.

    All of a sequence's state must live in the cache: the scheduler rolls it back, shares it and drops it.
    """

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def kv_spec(self) -> KVSpec | None:
        """The cache's shape. None means no cache: every batch then holds its sequences whole."""

    def forward_step(self, batch: Batch, cache: KVCache | None) -> Tensor:
        """The logits [rows, vocab_size] that follow the tokens at `batch.logit_rows`."""


class BoundAdapter(NamedTuple):
    """An adapter laid out for one model.

    Attributes:
        core: Its low-rank changes.
        fingerprint: The digest of its content, which keys the prefix cache.
        model: What they apply to: the base, or if it replaces weights, a copy that shares all the others.
    """

    core: _core.Adapter
    fingerprint: str
    model: AutoregressiveModel
    tokenizer: Tokenizer


@dataclass(slots=True, eq=False)
class Context:
    """The tokens of one sequence that a model has computed, and where their keys and values are."""

    kv: _core.KVSequence | None
    adapter: BoundAdapter | None
    tokens: list[int] = field(default_factory=list)
    path: list[Link] = field(default_factory=list)

    @property
    def namespace(self) -> str | None:
        """What, besides the tokens, the keys and values depend on."""
        return self.adapter.fingerprint if self.adapter else None

    def fork(self) -> "Context":
        """A copy that shares its pages until either side writes."""
        return Context(self.kv.fork() if self.kv else None, self.adapter, self.tokens[:], self.path[:])

    def pages_needed(self, tokens: int) -> int:
        """The free pages that so many more tokens take."""
        return self.kv.pages_needed(tokens) if self.kv else 0


class Chunk(NamedTuple):
    """Tokens that continue a context. The last `rows` of them need logits."""

    context: Context
    tokens: list[int]
    rows: int


class ModelRunner:
    """Runs a model on contexts whose pages it hands out."""

    def __init__(
        self, model: AutoregressiveModel, pages: int, kv: Literal["f16", "f32"], prefix_cache: bool
    ) -> None:
        self.model = model
        self.cache: KVCache | None = None
        self._prefixes = PrefixCache() if prefix_cache and model.kv_spec else None
        if model.kv_spec:
            size = pages * _page_bytes(model, kv)
            with explain_memory(f"reserving {size >> 20:,} MiB for the KV cache", _LESS_KV):
                self.cache = KVCache(model.kv_spec, max_bytes=size, dtype=kv)

    @property
    def caches_prefixes(self) -> bool:
        """Whether one sequence's pages can serve another."""
        return self._prefixes is not None

    def open(self, tokens: Sequence[int], adapter: BoundAdapter | None) -> Context:
        """A context that holds as much of the start of `tokens` as the prefix cache has."""
        context = Context(self.cache.sequence() if self.cache else None, adapter)
        if self._prefixes and context.kv:
            context.path = self._prefixes.attach(context.kv, context.namespace, tokens)
            context.tokens += tokens[: context.kv.length]
        return context

    def settle(self, context: Context, length: int) -> None:
        """Roll a context back to at most `length` tokens, and offer the rest to the prefix cache."""
        if len(context.tokens) > length:
            del context.tokens[length:]
            if context.kv:
                context.kv.truncate(length)
        if self._prefixes and context.kv:
            self._prefixes.publish(context.kv, context.namespace, context.tokens, context.path)

    def close(self, context: Context) -> None:
        """Free a context's pages now, whoever may still refer to it."""
        if self._prefixes:
            self._prefixes.touch(context.path)
        if context.kv:
            context.kv.truncate(0)

    def make_room(self, pages: int) -> bool:
        """Whether so many pages are free, once cached prefixes have given way."""
        if not pages or not self.cache:
            return True
        if self._prefixes and pages > self.cache.free_pages:
            self._prefixes.evict(pages - self.cache.free_pages)
        return pages <= self.cache.free_pages

    def clear(self) -> None:
        """Forget all prefixes, and give the memory of free pages back to the system."""
        if self._prefixes:
            self._prefixes.clear()
        if self.cache:
            self.cache.trim()

    def page_counts(self) -> tuple[int, int, int]:
        """Pages in all, held by contexts, and held by the prefix cache alone."""
        if not self.cache:
            return 0, 0, 0
        idle = self._prefixes.idle_pages() if self._prefixes else 0
        return self.cache.total_pages, max(0, self.cache.total_pages - self.cache.free_pages - idle), idle

    def model_of(self, context: Context) -> AutoregressiveModel:
        """The model that computes a context."""
        return context.adapter.model if context.adapter else self.model

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Advance contexts of one model, and return their logits in order. A failure changes none."""
        model = self.model_of(chunks[0].context)
        inputs = [tokens if self.cache else context.tokens + tokens for context, tokens, _ in chunks]
        rows: list[int] = []
        end = 0
        for tokens, chunk in zip(inputs, chunks, strict=True):
            end += len(tokens)
            rows += range(end - chunk.rows, end)
        rows = rows or [end - 1]  # so that no model has to cope with an empty head
        batch = Batch(
            inputs,
            sequences=[context.kv for context, _, _ in chunks if context.kv] or None,
            logit_rows=rows,
            adapters=[context.adapter.core if context.adapter else None for context, _, _ in chunks],
        )
        logits = _checked_logits(model.forward_step(batch, self.cache), len(rows), model.vocab_size)
        if self.cache:
            batch.commit()
        for context, tokens, _ in chunks:
            context.tokens += tokens
        return logits


def check_model(name: str, model: object) -> None:
    """Refuse what is not an `AutoregressiveModel`."""
    for attribute in ("vocab_size", "kv_spec", "forward_step"):
        if not hasattr(model, attribute):
            raise DTypeError(
                f"the {name} ({type(model).__name__}) has no `{attribute}`: an AutoregressiveModel, such as "
                "`llm.model`, needs vocab_size, kv_spec (which may be None) and forward_step(batch, cache)"
            )
    whole_number(f"the {name}'s vocab_size", getattr(model, "vocab_size"), least=1)  # noqa: B009


def check_kv(kv: object) -> None:
    """Refuse an unknown precision of keys and values."""
    if kv not in ("f16", "f32"):
        raise refusal("kv", '"f16" or "f32"', kv)


def count_pages(
    models: Sequence[AutoregressiveModel], kv: Literal["f16", "f32"], kv_bytes: int | None, length: int
) -> int:
    """The pages that each model gets out of `kv_bytes`; by default, enough for `length` tokens at least."""
    check_kv(kv)
    page_bytes = sum(_page_bytes(model, kv) for model in models)
    if not page_bytes:
        return 0
    if kv_bytes is None:
        return max(min(_DEFAULT_KV_BYTES // page_bytes, _DEFAULT_MOST_PAGES), -(-length // PAGE_TOKENS), 1)
    if kv_bytes < page_bytes:
        raise InvalidArgumentError(
            f"kv_bytes is {kv_bytes}, but a single page of {PAGE_TOKENS} tokens takes {page_bytes} bytes"
        )
    return kv_bytes // page_bytes


def _page_bytes(model: AutoregressiveModel, kv: Literal["f16", "f32"]) -> int:
    return model.kv_spec.page_bytes(kv) if model.kv_spec else 0


def _checked_logits(logits: object, rows: int, vocab_size: int) -> Tensor:
    if not isinstance(logits, Tensor):
        raise DTypeError(f"forward_step must return a budwood Tensor, not {type(logits).__name__}")
    if logits.shape != (rows, vocab_size):
        raise ShapeError(
            f"forward_step returned logits of shape {list(logits.shape)}, but the batch needs "
            f"[{rows}, {vocab_size}]: a row of vocab_size for each of batch.logit_rows"
        )
    return logits if logits.dtype is _core.DType.float32 else _core.cast(logits, _core.DType.float32)
