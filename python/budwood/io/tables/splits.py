"""The files of a data set: one that is named, or a split's in a folder or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Literal, TypeAlias

from budwood.errors import InvalidArgumentError, NotFoundError
from budwood.io.hub import HubDataset
from budwood.io.paths import StrPath, as_path
from budwood.io.tables.table import SUFFIXES

Split: TypeAlias = Literal["train", "valid", "test"]

_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}
_SHARD = re.compile(r"-\d+-of-\d+(-\w+)?$")


def find_data(name: StrPath, *splits: Split) -> list[Path]:
    """The file of that name, or the shards of the first of `splits` that a folder or a hub data set has."""
    dataset = HubDataset.named(name, SUFFIXES)
    if dataset and dataset.part in dataset.files:
        return [dataset.fetch(dataset.part)]
    if not dataset and not (splits and as_path(name).is_dir()):
        return [as_path(name)]
    for split in splits:
        if found := find_split(name, split):
            return found
    only = _one_set(name, filter(_is_table, dataset.files_in_part), required=False) if dataset else []
    if dataset and only and not any(_stem(only[0]) in names for names in _NAMES.values()):
        return [dataset.fetch(file) for file in only]
    raise NotFoundError(
        f"{name} has no {splits[0]}.jsonl (or .json, .csv, .tsv, .txt, .parquet); "
        "add one, or name a file itself"
    )


def find_split(name: StrPath, split: Split) -> list[Path]:
    """A split's shards, if `name` is a folder or a hub data set that has any."""
    dataset, folder = HubDataset.named(name, SUFFIXES), as_path(name)
    local = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    files = dataset.files_in_part if dataset else local
    found = _one_set(name, (file for file in files if _is_table(file) and _stem(file) in _NAMES[split]))
    return [dataset.fetch(file) if dataset else folder / file for file in found]


def _is_table(file: str) -> bool:
    return PurePosixPath(file).suffix.lower() in SUFFIXES


def _stem(file: str) -> str:
    return _SHARD.sub("", PurePosixPath(file).stem).lower()


def _one_set(name: StrPath, files: Iterable[str], required: bool = True) -> list[str]:
    """The files in order, which must be one file or its shards."""
    found = sorted(files)
    wholes = {PurePosixPath(file).with_stem(_SHARD.sub("", PurePosixPath(file).stem)): file for file in found}
    if len(wholes) > 1 and required:
        first, second, *_ = wholes.values()
        raise InvalidArgumentError(f"{name} has both {first} and {second}; name the file, or its folder")
    return found if len(wholes) == 1 else []
