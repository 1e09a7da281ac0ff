"""Datasets, samplers and the prefetching loader."""

import collections
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import budwood as bw
from budwood import data
from budwood.data import DataLoader, TensorDataset

WORKERS = [0, 2, 4]


class Items:
    def __init__(self, length, item):
        self.length, self.item = length, item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


def epoch(loader):
    return [[field.tolist() for field in batch] for batch in loader]


@pytest.mark.parametrize("width", [3, 20_000])  # gathered inline, and on the workers
@pytest.mark.parametrize("workers", WORKERS)
def test_tensor_batches_hold_the_right_rows(workers, width):
    x = bw.randn(width, 23).T
    dataset = TensorDataset(x, bw.arange(23), x.bfloat16())
    order = []
    for rows, ids, narrow in DataLoader(dataset, 5, shuffle=True, seed=1, num_workers=workers):
        assert bw.equal(rows, x[ids])
        assert bw.equal(narrow, x[ids].bfloat16())
        order.append(ids.tolist())
    assert order == [ids.tolist() for ids in DataLoader(range(23), 5, shuffle=True, seed=1)]
    assert sorted(i for ids in order for i in ids) == list(range(23))


@pytest.mark.parametrize(
    ("length", "drop_last", "sizes"),
    [(7, False, [3, 3, 1]), (7, True, [3, 3]), (6, False, [3, 3]), (2, True, []), (0, False, [])],
)
def test_batch_sizes(length, drop_last, sizes):
    for dataset in (TensorDataset(bw.zeros(length)), [(0,)] * length):
        loader = DataLoader(dataset, 3, shuffle=True, drop_last=drop_last, num_workers=2)
        assert [len(x) for (x,) in loader] == sizes
        assert len(loader) == len(sizes)


def noisy(index):
    time.sleep(index % 3 / 2000)  # workers finish out of order
    return index, data.rng().integers(2**62), data.rng().integers(2**62), bw.randint(2**62, ())


def test_random_transforms_are_the_same_for_any_workers_and_never_repeat():
    def run(workers, seed=0):
        loader = DataLoader(Items(12, noisy), 2, shuffle=True, seed=seed, num_workers=workers)
        return [epoch(loader), epoch(loader)]

    assert run(0) == run(2) == run(4) != run(0, seed=1)
    draws = [value for batches in run(2) for batch in batches for field in batch[1:] for value in field]
    assert len(set(draws)) == len(draws) == 72


def test_an_item_s_draws_do_not_depend_on_its_batch():
    def by_index(batch_size, shuffle):
        batches = epoch(DataLoader(Items(6, noisy), batch_size, shuffle, seed=0))
        return sorted(row for batch in batches for row in zip(*batch, strict=True))

    assert by_index(1, False) == by_index(4, True)


def test_without_a_seed_manual_seed_fixes_the_order():
    def order(seed):
        bw.manual_seed(seed)
        return next(iter(DataLoader(range(50), 50, shuffle=True))).tolist()

    assert order(0) == order(0) != order(1)


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_skips_batches_without_fetching_them(workers):
    fetched = []
    dataset = Items(10, lambda index: fetched.append(index) or noisy(index))
    straight, resumed = (DataLoader(dataset, 3, shuffle=True, seed=0, num_workers=workers) for _ in range(2))
    epochs = [epoch(straight) for _ in range(3)]
    fetched.clear()
    resumed.set_epoch(1, start=2)
    assert epoch(resumed) == epochs[1][2:]
    assert len(fetched) == 4
    assert epoch(resumed) == epochs[2]
    resumed.set_epoch(0, start=9)
    assert epoch(resumed) == []


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("raised", "seen"), [(ValueError, ValueError), (StopIteration, RuntimeError)])
def test_an_error_arrives_at_its_batch_with_its_traceback(workers, raised, seen):
    def faulty_item(index):
        if index == 3:
            raise raised("no such row")
        return index

    received = []
    with pytest.raises(seen) as caught:
        for batch in DataLoader(Items(8, faulty_item), num_workers=workers):
            received.append(batch.item())
    report = "".join(traceback.format_exception(caught.value))
    assert received == [0, 1, 2]
    assert all(part in report for part in ("faulty_item", "no such row", "batch 3"))


def test_workers_stay_within_the_depth_and_stop_with_the_iterator():
    fetched, threads, full = [], set(), threading.Event()

    def item(index):
        fetched.append(index)
        threads.add(threading.get_ident())
        if index == 3:
            full.set()
        return index

    batches = iter(DataLoader(Items(100, item), num_workers=2, prefetch_depth=3))
    next(batches)
    assert full.wait(30)
    time.sleep(0.05)
    del batches
    time.sleep(0.05)
    assert sorted(fetched) == [0, 1, 2, 3]
    assert threading.get_ident() not in threads


# The consumer takes short naps: Python misses a signal that lands just before a sleep until that sleep ends.
WAITING = """
import time, budwood as bw
class Slow:
    def __len__(self): return 1000
    def __getitem__(self, index): return time.sleep({fetch}) or index
abandoned = iter(bw.data.DataLoader(Slow(), num_workers=2))
next(abandoned)
for batch in bw.data.DataLoader(Slow(), num_workers=2):
    print("running", flush=True)
    for _ in range({naps}): time.sleep(0.01)
"""


@pytest.mark.parametrize(("fetch", "naps"), [(0, 60_000), (0.2, 0)], ids=["full queue", "empty queue"])
def test_ctrl_c_exits_cleanly(fetch, naps):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + WAITING.format(
        fetch=fetch, naps=naps
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            _, errors = child.communicate(timeout=30)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGINT
    assert errors.strip().endswith("KeyboardInterrupt")


def test_whole_batch_methods_and_transforming_subclasses():
    class Whole:
        def __len__(self):
            return 3

        def get_batch(self, indices):
            return {"rows": indices}

    class Plural(Items):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert list(DataLoader(Whole(), 2, num_workers=2)) == [{"rows": [0, 1]}, {"rows": [2]}]
    assert [batch.tolist() for batch in DataLoader(Plural(3, None), 2)] == [[0, -1], [-2]]
    for base in (TensorDataset, data.ArrayDataset):
        transformed = type("Transformed", (base,), {"__getitem__": lambda self, index: (index + 10,)})
        assert epoch(DataLoader(transformed(np.arange(2)), 2)) == [[[10, 11]]]


def test_mapped_arrays(tmp_path):
    rows = np.arange(12.0).reshape(6, 2)
    np.save(tmp_path / "x.npy", rows)
    dataset = data.ArrayDataset(tmp_path / "x.npy", np.arange(6))
    x, y = next(iter(DataLoader(dataset, 4, shuffle=True, num_workers=2)))
    assert (x.dtype, x.tolist()) == (bw.float32, rows[y.numpy()].tolist())
    assert dataset[5][0].tolist() == [10, 11]
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-10])
    (tmp_path / "text.npy").write_text("1,2,3")
    for name, error in [
        ("cut", bw.errors.FormatError),
        ("text", bw.errors.FormatError),
        ("absent", FileNotFoundError),
    ]:
        with pytest.raises(error, match=name):
            data.ArrayDataset(tmp_path / f"{name}.npy")


def test_samplers_and_subsets():
    dataset = TensorDataset(bw.arange(10))
    assert epoch(DataLoader(dataset, 2, sampler=[9, 0, -2])) == [[[9, 0]], [[8]]]
    assert epoch(DataLoader(dataset, batch_sampler=[[1], [5, 4]])) == [[[1]], [[5, 4]]]
    assert list(data.SequentialSampler(dataset)) == list(range(10))
    assert sorted(data.RandomSampler(dataset, num_samples=20)) == sorted([*range(10)] * 2)
    assert set(data.RandomSampler(range(3), replacement=True, num_samples=200)) == {0, 1, 2}
    parts = data.random_split(dataset, [0.75, 0.25])
    assert [epoch(DataLoader(part, 10)) for part in parts] == [[[part.indices]] for part in parts]
    assert (len(parts[0]), sorted(parts[0].indices + parts[1].indices)) == (8, list(range(10)))
    with pytest.raises(IndexError):
        epoch(DataLoader(dataset, sampler=[10]))


def test_collation():
    Point = collections.namedtuple("Point", "x y")
    batch = data.default_collate(
        [{"name": f"n{i}", "point": Point(np.full(2, i / 2), i == 1)} for i in range(2)]
    )
    assert batch["name"] == ["n0", "n1"]
    assert (batch["point"].x.tolist(), batch["point"].y.tolist()) == ([[0, 0], [0.5, 0.5]], [False, True])
    assert list(DataLoader(TensorDataset(bw.arange(3)), 2, collate_fn=len)) == [2, 1]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("DataLoader(iter([1]))", "__len__"),
        ("DataLoader([1], batch_size=0)", "batch_size"),
        ("DataLoader([1], num_workers=-1)", "num_workers"),
        ("DataLoader([1], num_workers=1, prefetch_depth=0)", "prefetch_depth"),
        ("DataLoader([1], shuffle=True, sampler=[0])", "not both"),
        ("TensorDataset(bw.zeros(2), bw.zeros(3, 1))", r"\(2,\), \(3, 1\)"),
        ("random_split([1, 2], [3])", "sums neither"),
        ("default_collate([[1], [1, 2]])", "collate_fn"),
        ("default_collate([None])", "NoneType"),
    ],
)
def test_mistakes(code, words):
    with pytest.raises(bw.BudwoodError, match=words):
        eval(code, {**vars(data), "bw": bw})


def test_pytorchs_worker_keywords():
    loader = DataLoader(range(4), num_workers=2, prefetch_factor=3, persistent_workers=True)
    assert (loader.prefetch_depth, [batch.item() for batch in loader]) == (6, [0, 1, 2, 3])


def test_a_forked_child_must_start_its_own_iteration():
    script = """
import os, signal, sys, time
import budwood as bw

loader = bw.data.DataLoader(range(50), num_workers=2)
batches = iter(loader)
next(batches)
time.sleep(0.5)  # lets the workers fill the queue: forking while a thread starts can hang any Python
if os.fork() == 0:
    signal.alarm(20)
    try:
        list(batches)
    except bw.errors.StateError:
        sys.exit(len(list(loader)))
    sys.exit(1)
print(os.waitstatus_to_exitcode(os.wait()[1]), len(list(batches)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["50", "49"]
