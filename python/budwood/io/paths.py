"""Opening inputs, and saying what is wrong when a path leads to something else."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from budwood.errors import DTypeError, FormatError, InvalidArgumentError, NotFoundError, UnsupportedError
from budwood.wording import shorten

StrPath: TypeAlias = str | os.PathLike[str]

_FOREIGN_STARTS = (
    (
        (b"version https://git-lfs",),
        "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
    ),
    (
        (b"/annex/objects/",),
        "a git-annex pointer, not the file itself; run `git annex get` on it",
    ),
    (
        (b"<!doctype html", b"<html", b"<head", b"<?xml"),
        "a web page (HTML), such as a login or preview page; download the file from its direct link",
    ),
)


def as_path(path: StrPath) -> Path:
    """The path with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"expected a path, not {type(path).__name__}")
    name = os.fspath(path)
    if not name or "\0" in name:
        raise InvalidArgumentError(f"{name!r} is not a path")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's version raises for `~unknown`)


def exists(path: StrPath) -> bool:
    """As `Path.exists`, which raises for a name that is too long, and without permission."""
    return os.path.exists(path)  # noqa: PTH110


def open_input(path: Path) -> io.BufferedReader:
    """Open a file for reading bytes."""
    try:
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise NotFoundError(f"{path} is a link to {path.readlink()}, which does not exist") from None
        raise NotFoundError(f"{path} does not exist") from None
    except IsADirectoryError:
        raise FormatError(f"{path} is a folder; name a file in it") from None


def starts_with(path: Path, magic: bytes) -> bool:
    """Whether a path is a file that starts with these bytes."""
    if not path.is_file():
        return False
    with open_input(path) as file:
        return file.read(len(magic)) == magic


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file the block's complaint is about."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{path}: {error}") from None


def describe_failed_download(start: bytes) -> str | None:
    """What a file is and how to get the real one, if it starts like a stand-in for the real one."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((advice for prefixes, advice in _FOREIGN_STARTS if start.startswith(prefixes)), None)


def excerpt(value: Any) -> str:
    """A value from a file, quoted and cut short, for a message."""
    return shorten(repr(value[:200] if isinstance(value, str | list) else value), 160)
