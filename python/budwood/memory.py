"""The buffer pool that every tensor draws from and returns to: its settings, statistics and health."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from budwood import _core
from budwood.checks import real_number, whole_number

__all__ = [
    "Health",
    "Settings",
    "SizeClass",
    "Stats",
    "clear",
    "collect",
    "configure",
    "health",
    "reset_stats",
    "settings",
    "stats",
]

_BUSIEST = 10
_ENOUGH_REQUESTS = 1000  # with fewer, the misses of warming up hide the steady hit rate
_GOOD_HIT_RATE = 0.8
_NOTABLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Settings:
    """Limits on the buffers that the pool keeps for reuse. Tensors in use are never limited."""

    max_bytes: int
    max_buffers: int
    max_per_class: int
    idle_seconds: float  # how long an unused buffer is kept
    collect_seconds: float  # how often the pool looks for such buffers


@dataclass(frozen=True)
class SizeClass:
    """The traffic in buffers of one size."""

    bytes: int
    hits: int
    misses: int
    cached_buffers: int


@dataclass(frozen=True)
class Stats:
    """The pool's counters at one moment."""

    hits: int
    misses: int
    live_bytes: int  # held by tensors, in whole size classes
    requested_bytes: int  # the part of that which the tensors asked for
    peak_bytes: int  # the most that was live
    cached_bytes: int
    live_buffers: int
    cached_buffers: int
    collections: int
    releases: int  # buffers handed back to the system
    busiest: tuple[SizeClass, ...]  # the most requested sizes first

    @property
    def hit_rate(self) -> float:
        """The share of requests that reused a buffer, from 0 to 1."""
        return self.hits / max(self.hits + self.misses, 1)


@dataclass(frozen=True)
class Health:
    """A judgement of the pool. `str` gives it as a report."""

    stats: Stats
    fragmentation: float  # the share of the live bytes lost to rounding up to a size class
    idle_share: float  # the share of the pool's memory that is cached
    advice: tuple[str, ...]

    @property
    def healthy(self) -> bool:
        """Whether there is nothing to advise."""
        return not self.advice

    def __str__(self) -> str:
        s = self.stats
        lines = [
            f"hit rate       {s.hit_rate:.1%} of {s.hits + s.misses:,} requests",
            f"live           {_size(s.live_bytes)} in {s.live_buffers:,} buffers",
            f"peak           {_size(s.peak_bytes)}",
            f"cached         {_size(s.cached_bytes)} in {s.cached_buffers:,} buffers",
            f"fragmentation  {self.fragmentation:.1%}",
            f"busiest sizes  {', '.join(_size(each.bytes) for each in s.busiest[:5]) or 'none'}",
        ]
        return "\n".join([*lines, *(self.advice or ["The pool is healthy."])])


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def settings() -> Settings:
    """The current limits."""
    current = _core.pool_settings()
    return Settings(**{each.name: getattr(current, each.name) for each in fields(Settings)})


def configure(
    limits: Settings | None = None,
    /,
    *,
    max_bytes: int | None = None,
    max_buffers: int | None = None,
    max_per_class: int | None = None,
    idle_seconds: float | None = None,
    collect_seconds: float | None = None,
) -> Settings:
    """Change some limits, and return the previous ones, which `configure(previous)` restores."""
    previous = settings()
    changes = zip(
        fields(Settings), (max_bytes, max_buffers, max_per_class, idle_seconds, collect_seconds), strict=True
    )
    wanted = asdict(limits or previous) | {each.name: value for each, value in changes if value is not None}
    native = _core.pool_settings()
    for name, value in wanted.items():
        if not name.endswith("seconds"):
            whole_number(name, value, 0, 2**63 - 1)
        elif value != math.inf:
            real_number(name, value, least=0)
        setattr(native, name, value)
    _core.pool_configure(native)
    return previous


def stats() -> Stats:
    """The counters, read together."""
    counters: dict[str, Any] = dict(_core.pool_stats())
    used = [SizeClass(*each) for each in counters.pop("classes") if any(each[1:])]
    used.sort(key=lambda each: each.hits + each.misses, reverse=True)
    return Stats(**counters, busiest=tuple(used[:_BUSIEST]))


def reset_stats() -> None:
    """Zero the counts of events, and lower the peak to what is live now."""
    _core.pool_reset_stats()


def collect() -> int:
    """Give back the buffers that have been idle for longer than their lifetime; returns their bytes."""
    return _core.pool_collect()


def clear() -> int:
    """Give back every cached buffer; returns their bytes."""
    return _core.pool_clear()


def health() -> Health:
    """The statistics, with what they suggest doing."""
    now, limits = stats(), settings()
    fragmentation = 1 - now.requested_bytes / now.live_bytes if now.live_bytes else 0.0
    idle_share = now.cached_bytes / max(now.live_bytes + now.cached_bytes, 1)
    advice = []
    if now.hits + now.misses >= _ENOUGH_REQUESTS and now.hit_rate < _GOOD_HIT_RATE:
        advice.append(f"Few buffers are reused. {_cause_of_misses(now, limits)}")
    if now.cached_bytes > _NOTABLE_BYTES and idle_share > 0.9:
        advice.append(
            f"{_size(now.cached_bytes)} lie idle. If the work is over, memory.clear() gives them back."
        )
    if now.live_bytes - now.requested_bytes > _NOTABLE_BYTES and fragmentation > 0.1:
        advice.append(
            "Rounding up to size classes wastes memory. Sizes at or just under a power of two fit best."
        )
    return Health(now, fragmentation, idle_share, tuple(advice))


def _cause_of_misses(now: Stats, limits: Settings) -> str:
    if now.releases < now.misses / 2:
        return (
            "Tensors are being kept: to log a loss, store loss.item() rather than the tensor and its graph."
        )
    if now.cached_buffers >= limits.max_buffers:
        return f"Raise max_buffers from {limits.max_buffers:,}."
    if any(each.cached_buffers >= limits.max_per_class for each in now.busiest):
        return f"Raise max_per_class from {limits.max_per_class:,}."
    if now.peak_bytes - now.live_bytes > limits.max_bytes:
        return f"Raise max_bytes from {_size(limits.max_bytes)}."
    return "Sizes keep changing: batches of a few fixed sizes would reuse more."
