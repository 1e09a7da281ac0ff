"""Full pages of keys and values, kept for later sequences that begin with the same tokens.

Windowed and recurrent layers can go on only from a page that has a snapshot of their state. To keep one at
every page would make their memory grow with the context, so a sequence leaves them only at its *landmarks*,
where another is likely to part from it, and at the latest page that it has filled.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from budwood import _core
from budwood.nn import KVCache

PAGE_TOKENS = _core.KVCache.page_tokens

# Where a snapshot costs no more than a page, these stretches of a prompt have one at every page.
_HEAD_TOKENS = 512  # a system prompt
_TAIL_TOKENS = 256  # a question about a document

# What, besides the tokens, the state depends on: the adapter's fingerprint, and LongRoPE's long rotation.
Namespace: TypeAlias = tuple[str | None, bool]

# What precedes a page (the serial of the page before it, or for a first page the namespace), and its tokens.
# Keys are compared in full, so no hash collision can hand out another prompt's page.
_Key: TypeAlias = tuple[int | Namespace, tuple[int, ...]]


@dataclass(slots=True)
class _Entry:
    serial: int  # never used again, so it stands for the whole prefix
    page: _core.KVPage
    snapshot: _core.KVSnapshot | None = None
    is_landmark: bool = False


@dataclass(slots=True)
class Path:
    """One sequence's way through the cache.

    Attributes:
        links: The key and the serial of each of its full pages.
        landmarks: The lengths at which it leaves a snapshot for good.
        latest: The page of its one other snapshot.
    """

    namespace: Namespace
    links: list[tuple[_Key, int]] = field(default_factory=list)
    landmarks: frozenset[int] = frozenset()
    latest: _Key | None = None

    def copy(self) -> "Path":
        """The path of a fork."""
        return Path(self.namespace, self.links[:], self.landmarks, self.latest)

    def next_key(self, tokens: Sequence[int]) -> _Key:
        """The key of the page that follows."""
        start = len(self.links) * PAGE_TOKENS
        return self.links[-1][1] if self.links else self.namespace, tuple(tokens[start : start + PAGE_TOKENS])


class PrefixCache:
    """A tree of pages in a flat table, least recently used first."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._needs_snapshots = bool(cache.spec.window or cache.layout.recurrent_bytes)
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._serials = itertools.count()

    def attach(self, kv: _core.KVSequence, path: Path, tokens: Sequence[int]) -> None:
        """Give the empty `kv` and `path` the longest cached start of `tokens` that it can go on from."""
        entries = []
        while entry := self._entries.get(key := path.next_key(tokens)):
            entries.append(entry)
            path.links.append((key, entry.serial))
        if self._needs_snapshots:
            path.landmarks = self._landmarks(len(tokens), shared=len(entries) * PAGE_TOKENS)
            while entries and not entries[-1].snapshot:
                del entries[-1], path.links[-1]
        for entry in entries:
            kv.append_page(entry.page)
        if entries and (snapshot := entries[-1].snapshot):
            kv.restore(snapshot)
            entries[-1].is_landmark = True

    def publish(self, kv: _core.KVSequence, path: Path, tokens: Sequence[int]) -> None:
        """Add the full pages of `kv` that lie beyond `path` to the cache, and to `path`."""
        while (length := (len(path.links) + 1) * PAGE_TOKENS) <= len(tokens):
            key = path.next_key(tokens)
            if key not in self._entries:
                self._entries[key] = _Entry(next(self._serials), kv.page(len(path.links)))
            entry = self._entries[key]
            path.links.append((key, entry.serial))
            entry.is_landmark |= length in path.landmarks
            is_wanted = entry.is_landmark or length + PAGE_TOKENS > len(tokens)
            if self._needs_snapshots and is_wanted and not entry.snapshot:
                entry.snapshot = kv.snapshot(length)
                if entry.snapshot:
                    self._replace_latest(path, key)

    def touch(self, path: Path) -> None:
        """Mark a path as just used: from its end, since a page is useless without those before it."""
        for key, _ in reversed(path.links):
            if key in self._entries:
                self._entries.move_to_end(key)

    def evict(self, pages: int) -> None:
        """Give way until so many pages are free, or until all that is left is held by sequences."""
        for _ in range(len(self._entries)):
            if self._cache.free_pages >= pages:
                break
            key, entry = self._entries.popitem(last=False)
            entry.snapshot = None
            if entry.page.holders > 1:
                self._entries[key] = entry
            del entry

    def clear(self) -> None:
        """Forget every page."""
        self._entries.clear()

    def pages_in_use(self) -> int:
        """How many of the cache's pages sequences hold."""
        entries = list(self._entries.values())
        snapshots = [snapshot for entry in entries if (snapshot := entry.snapshot)]
        return self._cache.pages_used_without([entry.page for entry in entries], snapshots)

    def _landmarks(self, prompt: int, shared: int) -> frozenset[int]:
        """The prompt's last page, and the page at which it parts from what is cached."""
        lengths = {prompt - prompt % PAGE_TOKENS, shared}
        if self._cache.layout.recurrent_bytes <= self._cache.page_bytes:
            head = min(max(_HEAD_TOKENS, self._cache.spec.window), max(_HEAD_TOKENS, prompt))
            pages = range(PAGE_TOKENS, max(head, prompt) + 1, PAGE_TOKENS)
            lengths.update(length for length in pages if length <= head or length > prompt - _TAIL_TOKENS)
        return frozenset(lengths)

    def _replace_latest(self, path: Path, key: _Key) -> None:
        if path.latest and (entry := self._entries.get(path.latest)) and not entry.is_landmark:
            entry.snapshot = None
        path.latest = key
