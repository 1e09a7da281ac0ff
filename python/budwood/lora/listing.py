"""A table of all the adapters under a folder, from their headers alone."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from budwood.errors import BudwoodError, NotFoundError
from budwood.io.header import is_safetensors
from budwood.io.paths import StrPath, as_path
from budwood.lora.adapter import Problem, counted
from budwood.lora.checking import unreadable
from budwood.lora.containers import FILE_SUFFIXES, is_adapter_folder
from budwood.lora.family import identify
from budwood.lora.names import natural_order
from budwood.lora.progress import Progress, tracked
from budwood.lora.reading import load_header
from budwood.lora.text import file_size, shorten, table, wrapped
from budwood.lora.training_record import trigger_words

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
        from budwood.lora.report_html import render_listing

        return render_listing(self)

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


def list_adapters(folder: StrPath, *, progress: Progress | None = None) -> Listing:
    """Describe every adapter in a folder and below it. A bad file gets its line, and stops nothing."""
    root = as_path(folder)
    paths = find_adapters(root)
    return Listing(root, [_describe(path, root) for path in tracked(paths, "Listing", progress)])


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


def _describe(path: Path, root: Path) -> Entry:
    name = str(path.relative_to(root))
    try:
        adapter = load_header(path)
    except (BudwoodError, OSError) as error:
        return Entry(name, [unreadable(error, str(path))])
    modules = adapter.modules.values()
    return Entry(
        name,
        adapter.problems,
        adapter.path.stat().st_size,
        adapter.convention,
        identify(adapter).name,
        tuple(sorted({module.kind for module in modules})),
        tuple(sorted({module.rank for module in modules if module.rank})),
        len(modules),
        adapter.parameters,
        tuple(trigger.word for trigger in trigger_words(adapter.metadata)),
    )
