"""The files of a data set: one that is named, or a folder's file for a split."""

from pathlib import Path
from typing import Literal, TypeAlias

from budwood.errors import InvalidArgumentError, NotFoundError
from budwood.io.paths import StrPath, as_path
from budwood.io.tables.table import SUFFIXES

Split: TypeAlias = Literal["train", "valid", "test"]

_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}


def find_data(name: StrPath, *splits: Split) -> Path:
    """The file of that name, or a folder's file for the first of `splits` that it has."""
    path = as_path(name)
    if not (splits and path.is_dir()):
        return path
    for split in splits:
        if found := find_split(path, split):
            return found
    raise NotFoundError(
        f"{path} has no {splits[0]}.jsonl (or .json, .csv, .tsv, .txt); add one, or name a file itself"
    )


def find_split(name: StrPath, split: Split) -> Path | None:
    """A split's file, if `name` is a folder that has one."""
    folder = as_path(name)
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    found = [path for path in files if path.stem.lower() in _NAMES[split] and path.suffix.lower() in SUFFIXES]
    if len(found) > 1:
        raise InvalidArgumentError(
            f"{name} has both {found[0].name} and {found[1].name}; remove one, or name the file itself"
        )
    return found[0] if found else None
