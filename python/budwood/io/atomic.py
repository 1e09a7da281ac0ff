"""Writes that happen wholly or not at all: a temporary name, fsync, then a rename."""

import errno
import fcntl
import json
import os
import re
import shutil
import stat
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from budwood.errors import BudwoodError, OverwriteError, StateError, WriteError
from budwood.io.paths import StrPath, as_path

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{12}\.tmp", re.DOTALL)
_HINTS = {
    errno.ENOSPC: "the disk is full; free some space or write elsewhere",
    errno.EDQUOT: "the disk quota is used up; free some space or write elsewhere",
    errno.EFBIG: "it is larger than this file system or `ulimit -f` allows",
    errno.EROFS: "the file system is read-only; write elsewhere",
}


@contextmanager
def atomic_file(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that takes `path`'s place if the block succeeds, and vanishes if it fails.

    Missing folders are created. As with `open`, a link is followed, a new file obeys the umask and an
    old one keeps its permissions. A device or pipe cannot be replaced, so it is written directly.
    """
    path = as_path(path)
    with reporting_writes(path):
        mode = path.stat().st_mode if path.exists() else None
    if mode is not None and stat.S_ISDIR(mode):
        raise WriteError(f"cannot write {path}: it is a folder; name a file")
    if mode is not None and not os.access(path, os.W_OK):  # a rename would not ask
        raise WriteError(f"cannot write {path}: it is read-only; name another file")
    if mode is not None and not stat.S_ISREG(mode):
        with reporting_writes(path, only=_HINTS), path.open("wb") as device:
            yield device
        return

    target = Path(os.path.realpath(path))
    temporary = _temporary_in(target.parent, target)
    try:
        with reporting_writes(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            file = temporary.open("xb")
        with reporting_writes(path, only=_HINTS), file:
            if mode is not None:
                with suppress(OSError):  # FAT and some network mounts have no permissions
                    temporary.chmod(stat.S_IMODE(mode))
            yield file
        with reporting_writes(path):
            _sync(temporary)
            temporary.replace(target)
            _sync(target.parent)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


@contextmanager
def atomic_folder(path: StrPath, *, overwrite: bool = False) -> Iterator[Path]:
    """An empty folder to fill, which becomes `path` if the block succeeds, and vanishes if it fails.

    `path` must be absent or empty, unless `overwrite` allows all that it holds to be deleted.
    """
    path = as_path(path)
    target = Path(os.path.realpath(path))
    with reporting_writes(path):
        if target.exists() and not target.is_dir():
            raise OverwriteError(f"{path} is a file; name a folder")
        if not overwrite and target.exists() and any(target.iterdir()):
            raise OverwriteError(f"{path} is not empty; name a new folder, or remove this one first")
        # A mount point cannot be renamed, and replacing the working folder would strand the user's shell.
        pinned = target.is_mount() or (target.exists() and target.samefile(os.curdir))
    staging = _temporary_in(target if pinned else target.parent, target)
    try:
        with reporting_writes(path):
            staging.mkdir(parents=True)
        with reporting_writes(path, only=_HINTS):
            yield staging
        with reporting_writes(path):
            for item in (*staging.rglob("*"), staging):
                if not item.is_symlink():
                    _sync(item)
            if pinned:
                _move_contents(staging, target, clear=overwrite)
            else:
                _move_folder(staging, target, replace=overwrite)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_bytes(path: StrPath, data: bytes) -> None:
    """Write a whole file atomically."""
    with atomic_file(path) as file:
        file.write(data)


def write_text(path: StrPath, text: str) -> None:
    """Write a whole file atomically, as UTF-8. Lone surrogates are spelt out as escapes."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: StrPath, value: Any, *, sort_keys: bool = False) -> None:
    """Write indented JSON atomically. NaN and infinity, which JSON lacks, are a ValueError."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, sort_keys=sort_keys)
    write_text(path, text + "\n")


def copy_file(source: StrPath, path: StrPath) -> None:
    """Copy a file's content atomically."""
    with as_path(source).open("rb") as original, atomic_file(path) as copy:
        shutil.copyfileobj(original, copy)


def protect_inputs(output: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse an output that is one of the inputs under any name, or a folder that holds one."""
    output = as_path(output)
    if not output.exists():
        return
    for source in map(as_path, inputs):
        if source.exists() and any(map(output.samefile, (source, *source.resolve().parents))):
            raise OverwriteError(f"writing {output} would overwrite the input {source}; name another output")


def lock(descriptor: int, busy: str) -> None:
    """Keep other writers out until the descriptor closes or the process dies. If one is in, raise `busy`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StateError(busy) from None
    except OSError:
        pass  # some network file systems have no locks


def remove_temporaries(folder: StrPath) -> None:
    """Delete what killed writers left in a folder. No other process may be writing to it."""
    for item in as_path(folder).glob(".*.tmp"):
        if _TEMPORARY.fullmatch(item.name):
            remove_path(item)


def remove_path(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def reporting_writes(path: Path, only: Container[int] | None = None) -> Iterator[None]:
    """Turn the system's errors into WriteError. `only` spares a caller's unrelated ones, such as a read's."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BudwoodError) or (only is not None and error.errno not in only):
            raise
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = "a part of that path is a file, not a folder"
        else:
            cause = _HINTS.get(error.errno or 0) or (error.strerror or str(error)).lower()
        failure = WriteError(f"cannot write {path}: {cause}")
        failure.errno = error.errno
        raise failure from error


def _temporary_in(folder: Path, target: Path) -> Path:
    # 48 characters of four bytes each still leave room in a name of 255 bytes.
    return folder / f".{target.name[:48]}.{os.urandom(6).hex()}.tmp"


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # it may be writable and not readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
            raise
    finally:
        os.close(descriptor)


def _move_folder(staging: Path, target: Path, *, replace: bool) -> None:
    # Only an empty folder can be renamed over, so a full one steps aside until its successor is in place.
    old = _temporary_in(target.parent, target).with_suffix(".old")
    try:
        if replace and target.exists():
            target.rename(old)
        staging.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise
    _sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def _move_contents(staging: Path, target: Path, *, clear: bool) -> None:
    items = sorted(staging.iterdir())
    old = _temporary_in(target, target).with_suffix(".old")
    if clear:
        previous = [item for item in target.iterdir() if item != staging]
        old.mkdir()
        for item in previous:
            item.rename(old / item.name)
    for item in items:
        item.rename(target / item.name)
    _sync(target)
    shutil.rmtree(old, ignore_errors=True)
