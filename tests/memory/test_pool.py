"""The buffer pool: reuse, limits, collection, counters and the health report."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import budwood as bw
from budwood import memory, nn
from budwood.tensors.threads import thread_limit

MIB = 1 << 20


@pytest.fixture(autouse=True)
def fresh_pool():
    gc.disable()  # other tests' garbage must not change the counters midway
    previous = memory.settings()
    memory.clear()
    memory.reset_stats()
    yield
    gc.enable()
    memory.configure(previous)


def block(size):
    return bw.empty(size, dtype=bw.uint8)


def test_defaults():
    limits = memory.settings()
    assert (limits.max_buffers, limits.max_per_class, limits.idle_seconds, limits.collect_seconds) == (
        10_000,
        100,
        300,
        60,
    )


def test_a_buffer_returns_with_its_last_view_and_is_reused_as_zeros():
    base = memory.stats().live_bytes
    x = block(MIB).fill_(7)
    address, view = x.data_ptr(), x.view(-1, 2).T
    del x
    assert memory.stats().live_bytes == base + MIB
    del view
    memory.reset_stats()
    assert memory.stats().live_bytes == base
    block(MIB - 4)
    stats = memory.stats()
    again = bw.zeros(MIB // 4)
    assert again.data_ptr() == address
    assert not again.numpy().any()
    assert (stats.hits, stats.misses, stats.hit_rate, stats.peak_bytes) == (1, 0, 1, base + MIB)
    assert stats.busiest[0] == memory.SizeClass(MIB, hits=1, misses=0, cached_buffers=1)


@pytest.mark.parametrize(
    ("limit", "kept"),
    [({"max_per_class": 3}, 3), ({"max_buffers": 2}, 2), ({"max_bytes": 4 * MIB}, 4), ({"max_bytes": 0}, 0)],
)
@pytest.mark.parametrize("set_first", [False, True])
def test_limits(limit, kept, set_first):
    if set_first:
        memory.configure(**limit)
    blocks = [block(MIB) for _ in range(8)]
    del blocks
    memory.configure(**limit)
    stats = memory.stats()
    assert (stats.cached_buffers, stats.cached_bytes, stats.releases) == (kept, kept * MIB, 8 - kept)


def test_collect_takes_idle_buffers_and_clear_takes_all():
    block(MIB)
    assert memory.collect() == 0
    assert memory.clear() == MIB
    block(MIB)
    memory.configure(idle_seconds=0)
    memory.collect()
    stats = memory.stats()
    assert (stats.cached_bytes, stats.releases) == (0, 2)
    assert stats.collections >= 2


def test_the_pool_collects_by_itself():
    held = [block(64), block(MIB)]
    memory.configure(idle_seconds=0, collect_seconds=0)
    held.clear()
    for _ in range(5000):
        block(64)
    assert memory.stats().collections > 0
    assert memory.stats().cached_bytes < MIB


def test_ragged_sizes_do_not_make_it_hoard():
    rng, base, most = np.random.default_rng(0), memory.stats().live_bytes, 0
    for rows in rng.integers(1, 2000, 300):
        batch = [block(int(rows) * width) for width in (1000, 4000, 4000, 9000)]
        stats = memory.stats()
        most = max(most, stats.live_bytes + stats.cached_bytes)
        del batch
    assert most - base <= 1.3 * (memory.stats().peak_bytes - base)


@thread_limit(1)  # with more, the scratch in use at one moment depends on timing
def test_steady_training_reuses_buffers_and_stays_flat():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 4))
    optimizer = bw.optim.AdamW(model.parameters())
    x, y = bw.randn(250, 64), bw.randint(4, (250,))
    model.fit(x, y, epochs=3, optimizer=optimizer)
    memory.reset_stats()
    before = memory.stats()
    model.fit(x, y, epochs=20, optimizer=optimizer)
    after = memory.stats()
    assert after.hit_rate > 0.95
    assert after.live_bytes == before.live_bytes
    assert after.cached_bytes <= before.cached_bytes
    assert memory.health().healthy


def test_counters_stay_true_under_threads_and_failures():
    def churn(seed):
        for size in np.random.default_rng(seed).integers(1, 200_000, 500).tolist():
            mine = block(size).numpy()
            mine.fill(seed)
            assert (mine == seed).all()

    before = memory.stats()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    stats = memory.stats()
    assert stats.hits + stats.misses == 2000
    assert stats.misses == stats.releases + stats.cached_buffers
    with pytest.raises(MemoryError):
        block(2**55)
    after = memory.stats()
    assert (after.live_bytes, after.live_buffers, after.peak_bytes) == (
        before.live_bytes,
        before.live_buffers,
        stats.peak_bytes,
    )


def test_health_names_the_cause_of_misses():
    kept = [block(1100) for _ in range(1000)]
    report = memory.health()
    assert "loss.item()" in str(report)
    assert 0 < report.fragmentation < 0.5
    kept.clear()
    memory.configure(max_buffers=0)
    memory.reset_stats()
    for _ in range(1000):
        block(1100)
    assert "Raise max_buffers" in memory.health().advice[0]


@pytest.mark.parametrize("limit", [{"max_bytes": -1}, {"max_buffers": 1.5}, {"idle_seconds": float("nan")}])
def test_a_bad_limit_changes_nothing(limit):
    before = memory.settings()
    with pytest.raises(bw.errors.InvalidArgumentError, match=next(iter(limit))):
        memory.configure(max_per_class=1, **limit)
    assert memory.settings() == before
