"""Full pages of keys and values, kept for later sequences that begin with the same tokens."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from budwood import _core

PAGE_TOKENS = _core.KVCache.page_tokens

# What precedes a page (the serial of the page before it, or for a first page the adapter's fingerprint),
# and its tokens. Keys are compared in full, so no hash collision can hand out another prompt's page.
_Key: TypeAlias = tuple[int | str | None, tuple[int, ...]]


class Link(NamedTuple):
    """A page's place in the cache. A serial is never used again, so it stands for the whole prefix."""

    key: _Key
    serial: int


class PrefixCache:
    """A tree of pages in a flat table, least recently used first."""

    def __init__(self) -> None:
        self._pages: OrderedDict[_Key, tuple[int, _core.KVPage]] = OrderedDict()
        self._serials = itertools.count()

    def attach(self, kv: _core.KVSequence, adapter: str | None, tokens: Sequence[int]) -> list[Link]:
        """Give the empty `kv` the longest run of cached pages that starts `tokens`; returns their path."""
        path: list[Link] = []
        while (key := _next_key(adapter, tokens, path)) in self._pages:
            serial, page = self._pages[key]
            kv.append_page(page)
            path.append(Link(key, serial))
        return path

    def publish(
        self, kv: _core.KVSequence, adapter: str | None, tokens: Sequence[int], path: list[Link]
    ) -> None:
        """Add the full pages of `kv` that lie beyond `path` to the cache, and to `path`."""
        while (len(path) + 1) * PAGE_TOKENS <= len(tokens):
            key = _next_key(adapter, tokens, path)
            if key not in self._pages:
                self._pages[key] = next(self._serials), kv.page(len(path))
            path.append(Link(key, self._pages[key][0]))

    def touch(self, path: Sequence[Link]) -> None:
        """Mark a path as just used: from its end, since a page is useless without those before it."""
        for link in reversed(path):
            if link.key in self._pages:
                self._pages.move_to_end(link.key)

    def evict(self, count: int) -> None:
        """Free so many pages, or as many as no sequence holds."""
        for _ in range(len(self._pages)):
            if count <= 0:
                break
            key, (serial, page) = self._pages.popitem(last=False)
            if page.holders == 1:
                count -= 1
            else:
                self._pages[key] = serial, page

    def clear(self) -> None:
        """Forget every page."""
        self._pages.clear()

    def idle_pages(self) -> int:
        """How many pages no sequence holds."""
        return sum(page.holders == 1 for _, page in list(self._pages.values()))


def _next_key(adapter: str | None, tokens: Sequence[int], path: list[Link]) -> _Key:
    start = len(path) * PAGE_TOKENS
    return path[-1].serial if path else adapter, tuple(tokens[start : start + PAGE_TOKENS])
