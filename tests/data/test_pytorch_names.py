"""The datasets and samplers that programs import from `utils.data`."""

import numpy as np
import pytest

import budwood as bw
from budwood.utils import data
from budwood.utils.data import DataLoader, IterableDataset, TensorDataset


def test_pytorch_s_paths_lead_to_the_same_things():
    assert all(getattr(bw.utils.data, name) is getattr(bw.data, name) for name in bw.data.__all__)
    assert bw.utils.checkpoint.checkpoint is bw.autograd.checkpoint


class Noisy(IterableDataset):
    def __iter__(self):
        assert data.get_worker_info() is None
        return ((index, bw.rand(())) for index in range(5))


def test_a_stream_is_batched_in_order_and_keyed_by_seed_and_epoch():
    def epoch(loader):
        return [[column.tolist() for column in batch] for batch in loader]

    loader = DataLoader(Noisy(), 2, num_workers=2, seed=0)
    first = epoch(loader)
    assert [indices for indices, _ in first] == [[0, 1], [2, 3], [4]]
    assert epoch(loader) != first
    loader.set_epoch(0, start=1)
    assert epoch(loader) == first[1:]
    assert epoch(DataLoader(Noisy(), 2, drop_last=True, seed=0)) == first[:2]
    with pytest.raises(ValueError, match="its own order"):
        DataLoader(Noisy(), shuffle=True)


def test_datasets_join():
    joined = data.ConcatDataset(
        [TensorDataset(bw.arange(2)) + TensorDataset(bw.arange(0)), [(bw.tensor(7),)]]
    )
    assert [x.item() for (x,) in joined] == [0, 1, 7]
    assert joined[-1][0].item() == 7


def test_samplers():
    bw.manual_seed(0)
    subset = data.SubsetRandomSampler(range(10, 30))
    assert sorted(subset) == list(range(10, 30)) != list(subset)
    drawn = list(data.WeightedRandomSampler([1, 0, 3], 4000))
    assert (drawn.count(1), drawn.count(2) / 4000) == (0, pytest.approx(0.75, abs=0.03))
    for drop_last, expected in [(False, [[0, 1], [2]]), (True, [[0, 1]])]:
        loader = DataLoader(range(3), batch_sampler=data.BatchSampler(range(3), 2, drop_last))
        assert ([batch.tolist() for batch in loader], len(loader)) == (expected, len(expected))


def test_without_a_batch_size_items_come_as_they_are():
    loader = DataLoader([{"x": np.arange(2), "name": "a"}, None], batch_size=None, worker_init_fn=print)
    first, second = loader
    assert (len(loader), first["x"].equal(bw.arange(2)), first["name"], second) == (2, True, "a", None)
    assert [index for index, _ in DataLoader(Noisy(), None)] == [0, 1, 2, 3, 4]
    sampler = data.BatchSampler(range(3), 2, drop_last=False)
    batches = DataLoader(TensorDataset(bw.arange(3)), None, sampler=sampler)
    assert [x.tolist() for (x,) in batches] == [[0, 1], [2]]


def test_a_subset_takes_slices_and_lists():
    subset = data.Subset(TensorDataset(bw.arange(5) * 10), [4, 0, 2])
    assert (subset[:][0].tolist(), subset[[2, 0]][0].tolist()) == ([40, 0, 20], [20, 40])
