"""Datasets, samplers, and a loader that prefetches on C++ threads."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.data.collate import default_collate
from budwood.data.datasets import (
    ArrayDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from budwood.data.loader import DataLoader, get_worker_info, rng
from budwood.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "ArrayDataset",
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "get_worker_info",
    "random_split",
    "rng",
]


if not TYPE_CHECKING:
    __getattr__ = exports.refusing(__name__)
