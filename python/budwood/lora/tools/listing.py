"""A table of all the adapters under a folder, from their headers alone."""

import hashlib
import json
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from budwood.errors import BudwoodError, NotFoundError
from budwood.io.paths import StrPath, as_path
from budwood.io.safetensors.header import MAX_HEADER_BYTES, is_safetensors
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.formats.containers import is_adapter_folder
from budwood.lora.formats.keys import EMBEDDED_CONFIG_KEY, PATHS_KEY
from budwood.lora.formats.reading import read
from budwood.lora.names import FILE_SUFFIXES, natural_order
from budwood.lora.report.training_record import trigger_words
from budwood.lora.targets.family import Family, by_shapes, with_claims
from budwood.lora.text import table, wrapped
from budwood.lora.tools.checking import unreadable
from budwood.progress import ProgressCallback, tracked
from budwood.wording import counted, file_size, shorten

_METADATA_FIRST = re.compile(r'\{\s*"__metadata__"\s*:\s*')
_MAGICS = (b"GGUF", b"\x80\x02\x8a\x0a\x6c\xfc")


@dataclass(frozen=True)
class Entry:
    """One adapter's line. A file that could not be read has only its name and its problem."""

    name: str
    problems: Sequence[Problem]
    bytes: int | None = None
    convention: str | None = None
    family: str | None = None
    kinds: Sequence[str] = ()
    ranks: Sequence[int] = ()
    module_count: int | None = None
    parameters: int | None = None
    trigger_words: Sequence[str] = ()

    def cells(self) -> tuple[str, ...]:
        """The line as text, under `Listing.COLUMNS`."""
        ranks = "-".join(map(str, dict.fromkeys((*self.ranks[:1], *self.ranks[-1:]))))
        counts = ("" if count is None else f"{count:,}" for count in (self.module_count, self.parameters))
        status = min((problem.severity for problem in self.problems), default="")
        size = "" if self.bytes is None else file_size(self.bytes)
        words = shorten(", ".join(self.trigger_words), 30)
        return (
            self.name,
            self.family or "",
            self.convention or "",
            "+".join(self.kinds),
            ranks,
            *counts,
            size,
            status,
            words,
        )


@dataclass(frozen=True)
class Listing:
    """The adapters under a folder."""

    COLUMNS = (
        "Adapter",
        "Family",
        "Convention",
        "Kind",
        "Rank",
        "Modules",
        "Parameters",
        "Size",
        "Problem",
        "Triggers",
    )

    folder: Path
    entries: Sequence[Entry]

    def __str__(self) -> str:
        lines = [*table(self.COLUMNS, (entry.cells() for entry in self.entries), left=(0, 1, 2, 3, 8, 9)), ""]
        for entry in self.entries:
            for problem in entry.problems:
                lines += wrapped(f"{entry.name}: {problem}", f"{problem.severity}: ")
        count = counted(len(self.entries), "adapter")
        return "\n".join(
            [*lines, f"{count}. Only headers were read; `budwood lora check` reads the values too."]
        )

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        from budwood.lora.report.html import render_page

        return render_page("listing.html", title=self.folder.resolve().name, listing=self)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        adapters = [
            {
                "path": str(self.folder / entry.name),
                **{
                    name: list(value) if isinstance(value, tuple) else value
                    for name, value in vars(entry).items()
                },
                "problems": [problem.to_dict() for problem in entry.problems],
            }
            for entry in self.entries
        ]
        return {"folder": str(self.folder), "adapters": adapters}


def list_adapters(folder: StrPath, *, progress: ProgressCallback | None = None) -> Listing:
    """Describe every adapter in a folder and below it. A bad file gets its line, and stops nothing."""
    root = as_path(folder)
    paths = find_adapters(root)
    describe = _Describer().describe
    return Listing(root, [describe(p, str(p.relative_to(root))) for p in tracked(paths, "Listing", progress)])


def is_collection(path: StrPath) -> bool:
    """Whether a path is a folder of adapters, and not itself one."""
    return as_path(path).is_dir() and not is_adapter_folder(as_path(path))


def find_adapters(folder: Path) -> list[Path]:
    """The files and adapter folders below a folder, in natural order."""
    if not folder.is_dir():
        raise NotFoundError(f"{folder} is not a folder")
    if not (paths := sorted(_walk(folder), key=lambda path: natural_order(str(path)))):
        raise NotFoundError(
            f"{folder} holds no adapter: no safetensors, PyTorch or GGUF file, and no PEFT folder"
        )
    return paths


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # a link back up
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if is_adapter_folder(folder):  # its other files are the optimizer's and the tokenizer's
            yield folder
        else:
            yield from filter(_is_candidate, (folder / name for name in files if not name.startswith(".")))


def _is_candidate(path: Path) -> bool:
    """A file that is named like an adapter is listed even if it is not one, since that is worth knowing."""
    if path.suffix.lower() in FILE_SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return (
        is_safetensors(start) or start.startswith(_MAGICS) or (start[:2] == b"PK" and b"/data.pkl" in start)
    )


class _Describer:
    """Describes files, working through each distinct table of tensors only once.

    Adapters made by one trainer at one rank have headers that differ only in their metadata, and the table
    of thousands of tensors is nearly all of the work.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Entry, Family]] = {}

    def describe(self, path: Path, name: str) -> Entry:
        try:
            table, metadata = _split_header(path)
            base_model = None
            if table is None or table not in self._known:
                adapter = read(path, with_scales=False)
                metadata, base_model = adapter.metadata, adapter.base_model
                self._known[table] = _structure(adapter), by_shapes(adapter)
            entry, family = self._known[table]
            size = path.stat().st_size if table else entry.bytes
        except (BudwoodError, OSError) as error:
            return Entry(name, [unreadable(error, str(path))])
        words = tuple(trigger.word for trigger in trigger_words(metadata))
        family = with_claims(family, metadata, base_model)
        return replace(entry, name=name, bytes=size, family=family.name, trigger_words=words)


def _split_header(path: Path) -> tuple[Hashable | None, Mapping[str, str]]:
    """A fingerprint of all that shapes a safetensors file's modules, and its metadata; None for any other."""
    if not path.is_file():
        return None, {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= MAX_HEADER_BYTES else b""
    try:
        text = header.decode()
        start = _METADATA_FIRST.match(text)
        metadata, end = json.JSONDecoder().raw_decode(text, start.end()) if start else ({}, 0)
        "".join(metadata.values()).encode()
    except (ValueError, TypeError, AttributeError, RecursionError):  # the real reader will say what is wrong
        return None, {}
    if not text or '"__metadata__"' in text[end:]:
        return None, {}
    digest = hashlib.sha256(text[end:].rstrip().encode()).digest()
    structural = tuple(metadata.get(key) for key in (PATHS_KEY, EMBEDDED_CONFIG_KEY))
    return (digest, path.stat().st_size - length, structural), metadata


def _structure(adapter: Adapter) -> Entry:
    modules = adapter.modules.values()
    return Entry(
        "",
        adapter.problems,
        adapter.path.stat().st_size,
        adapter.convention,
        kinds=tuple(sorted({module.kind for module in modules})),
        ranks=tuple(sorted({module.rank for module in modules if module.rank})),
        module_count=len(modules),
        parameters=adapter.parameters,
    )
