"""Datasets, samplers, and a loader that prefetches on C++ threads."""

from budwood.data.collate import default_collate
from budwood.data.datasets import ArrayDataset, Dataset, Subset, TensorDataset, random_split
from budwood.data.loader import DataLoader, rng
from budwood.data.samplers import RandomSampler, Sampler, SequentialSampler

__all__ = [
    "ArrayDataset",
    "DataLoader",
    "Dataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "TensorDataset",
    "default_collate",
    "random_split",
    "rng",
]
