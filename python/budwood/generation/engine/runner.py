"""One model with its KV cache: pages, prefixes and forward passes, but no policy."""

import bisect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias, get_args

from budwood import _core
from budwood.checks import one_of, whole_number
from budwood.errors import DTypeError, InvalidArgumentError, ShapeError, explain_memory
from budwood.generation.engine.prefix_cache import PAGE_TOKENS, Path, PrefixCache
from budwood.models.tokenizer import Tokenizer
from budwood.nn import Batch, KVCache, KVSpec
from budwood.tensors import Tensor

KVFormat: TypeAlias = Literal["f16", "f32", "int8"]

_LESS_KV = "lower --kv-memory (in Python, SchedulerLimits.kv_bytes)"
_LONGEST = 2**31 - 1  # tokens of one sequence
_DEFAULT_KV_BYTES = 1 << 30
_DEFAULT_MOST_PAGES = 1 << 15  # a million tokens: a toy model has no use for a gigabyte of tiny pages


class AutoregressiveModel(Protocol):
    """What the scheduler needs of a model. It may also have a `context_length` and a `long_rope_from`.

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
    """The tokens of one sequence that a model has computed, and where their state is.

    Attributes:
        max_length: The length up to which that state holds. Past it, LongRoPE turns every token another way.
    """

    kv: _core.KVSequence | None
    adapter: BoundAdapter | None
    path: Path
    max_length: int = sys.maxsize
    tokens: list[int] = field(default_factory=list)

    def fork(self) -> "Context":
        """A copy that shares its pages until either side writes."""
        kv = self.kv.fork() if self.kv else None
        return Context(kv, self.adapter, self.path.copy(), self.max_length, self.tokens[:])

    def pages_needed(self, tokens: int, rollback: int = 0) -> int:
        """The free pages that a step of so many tokens takes, if the last `rollback` may be taken back."""
        return self.kv.pages_needed(tokens, rollback) if self.kv else 0

    def pages_to_reach(self, length: int, step: int) -> int:
        """The free pages that it takes to reach a length, in steps of at most `step` tokens."""
        return self.kv.pages_to_reach(length, step) if self.kv else 0


class Chunk(NamedTuple):
    """Tokens that continue a context. The last `rows` need logits; the last `rollback` may be taken back."""

    context: Context
    tokens: list[int]
    rows: int
    rollback: int = 0


class ModelRunner:
    """Runs a model on contexts whose pages it hands out."""

    def __init__(self, model: AutoregressiveModel, pages: int, kv: KVFormat, prefix_cache: bool) -> None:
        self.model = model
        self.cache: KVCache | None = None
        if model.kv_spec:
            size = pages * _page_bytes(model, kv)
            with explain_memory(f"reserving {size >> 20:,} MiB for the KV cache", _LESS_KV):
                self.cache = KVCache(model.kv_spec, max_bytes=size, dtype=kv)
        self._prefixes = PrefixCache(self.cache) if prefix_cache and self.cache else None

    @property
    def caches_prefixes(self) -> bool:
        """Whether one sequence's pages can serve another."""
        return self._prefixes is not None

    def capacity(self, step: int) -> int | None:
        """The longest sequence that the cache can hold, in steps of at most `step` tokens."""
        if not (cache := self.cache):
            return None
        lengths = range(PAGE_TOKENS, _LONGEST, PAGE_TOKENS)
        fitting = bisect.bisect(lengths, cache.total_pages, key=lambda n: cache.layout.peak_pages(n, step))
        return fitting * PAGE_TOKENS

    def open(self, tokens: Sequence[int], adapter: BoundAdapter | None, length: int = 0) -> Context:
        """A context that holds as much of the start of `tokens` as the prefix cache has.

        `length` is that of the whole sequence so far, if more than the next token follows `tokens`.
        """
        context = Context(self.cache.sequence() if self.cache else None, adapter, Path((None, False)))
        self._begin(context, tokens, max(length, len(tokens) + 1))
        return context

    def settle(self, context: Context, length: int) -> None:
        """Roll a context back to at most `length` tokens, offer those to the prefix cache, and free the rest.

        A recurrent state may have to go back further, to the nearest length at which it was kept.
        """
        del context.tokens[length:]
        if not (kv := context.kv):
            return
        if self._prefixes:
            self._prefixes.publish(kv, context.path, context.tokens)
        if length >= context.max_length:
            tokens = context.tokens
            self.close(context)
            self._begin(context, tokens, length + 1)
        elif kv.length > len(context.tokens):
            kv.truncate(kv.restorable(len(context.tokens)))
            del context.tokens[kv.length :], context.path.links[kv.length // PAGE_TOKENS :]
        kv.release_history()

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
            self._prefixes.evict(pages)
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
        taken = self.cache.total_pages - self.cache.free_pages
        held = min(taken, self._prefixes.pages_in_use()) if self._prefixes else taken
        return self.cache.total_pages, held, taken - held

    def model_of(self, context: Context) -> AutoregressiveModel:
        """The model that computes a context."""
        return context.adapter.model if context.adapter else self.model

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Advance contexts of one model, and return their logits in order. A failure changes none."""
        model = self.model_of(chunks[0].context)
        inputs = [chunk.tokens if self.cache else chunk.context.tokens + chunk.tokens for chunk in chunks]
        rows: list[int] = []
        end = 0
        for tokens, chunk in zip(inputs, chunks, strict=True):
            end += len(tokens)
            rows += range(end - chunk.rows, end)
        rows = rows or [end - 1]  # so that no model has to cope with an empty head
        contexts = [chunk.context for chunk in chunks]
        batch = Batch(
            inputs,
            sequences=[context.kv for context in contexts if context.kv] or None,
            logit_rows=rows,
            adapters=[context.adapter.core if context.adapter else None for context in contexts],
            checkpoints=self._checkpoints(chunks),
        )
        logits = _checked_logits(model.forward_step(batch, self.cache), len(rows), model.vocab_size)
        if self.cache:
            batch.commit()
        for chunk in chunks:
            chunk.context.tokens += chunk.tokens
        return logits

    def _begin(self, context: Context, tokens: Sequence[int], length: int) -> None:
        """Start an empty context on a sequence that has `length` tokens."""
        long_from = getattr(self.model, "long_rope_from", None)
        is_long = long_from is not None and length >= long_from
        context.path = Path((context.adapter.fingerprint if context.adapter else None, is_long))
        context.max_length = sys.maxsize if long_from is None or is_long else long_from - 1
        if context.kv:
            context.kv.planned_length = length
            if self._prefixes:
                self._prefixes.attach(context.kv, context.path, tokens)
            context.tokens = list(tokens[: context.kv.length])

    def _checkpoints(self, chunks: Sequence[Chunk]) -> list[list[int]] | None:
        """Where to keep the recurrent state: before each token that may be taken back, and at landmarks."""
        if not self.cache or not self.cache.layout.recurrent_bytes:
            return None
        needed, wanted, pages = [], [], 0
        for context, tokens, _, rollback in chunks:
            start, end = len(context.tokens), len(context.tokens) + len(tokens)
            needed.append(list(range(end - rollback, end)))
            wanted.append(needed[-1] + [n for n in context.path.landmarks if start < n < end - rollback])
            pages += context.pages_needed(len(tokens), len(wanted[-1]))
        return wanted if wanted != needed and self.make_room(pages) else needed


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
    one_of("kv", kv, get_args(KVFormat))


def count_pages(
    models: Sequence[AutoregressiveModel], kv: KVFormat, kv_bytes: int | None, length: int, step: int
) -> int:
    """The pages that each model gets out of `kv_bytes`; by default, enough for `length` tokens at least."""
    check_kv(kv)
    page_bytes = sum(_page_bytes(model, kv) for model in models)
    if not page_bytes:
        return 0
    layouts = [model.kv_spec.layout(kv) for model in models if model.kv_spec]
    if kv_bytes is None:
        longest = max(layout.peak_pages(min(max(length, 1), _LONGEST), step) for layout in layouts)
        return max(min(_DEFAULT_KV_BYTES // page_bytes, _DEFAULT_MOST_PAGES), longest)
    if kv_bytes < (least := max(layout.peak_pages(1, step) for layout in layouts) * page_bytes):
        recurrent = ", with the recurrent state," if least > page_bytes else ""
        raise InvalidArgumentError(
            f"kv_bytes is {kv_bytes}, but a single page of {PAGE_TOKENS} tokens{recurrent} "
            f"takes {least} bytes"
        )
    return kv_bytes // page_bytes


def _page_bytes(model: AutoregressiveModel, kv: KVFormat) -> int:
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
