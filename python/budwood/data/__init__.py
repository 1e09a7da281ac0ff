"""Datasets, samplers, and a loader that prefetches on C++ threads."""

from budwood import exports
from budwood.data.collate import default_collate as default_collate, default_convert as default_convert
from budwood.data.datasets import (
    ArrayDataset as ArrayDataset,
    ConcatDataset as ConcatDataset,
    Dataset as Dataset,
    IterableDataset as IterableDataset,
    Subset as Subset,
    TensorDataset as TensorDataset,
    random_split as random_split,
)
from budwood.data.loader import DataLoader as DataLoader, get_worker_info as get_worker_info, rng as rng
from budwood.data.samplers import (
    BatchSampler as BatchSampler,
    RandomSampler as RandomSampler,
    Sampler as Sampler,
    SequentialSampler as SequentialSampler,
    SubsetRandomSampler as SubsetRandomSampler,
    WeightedRandomSampler as WeightedRandomSampler,
)

exports.publish(globals())
