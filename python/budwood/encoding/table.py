"""Embedding a table of any length into a .npy file.

Vectors are appended to OUTPUT.partial, which takes the output's name once it is whole. OUTPUT.partial.json
says what decides them, and how many rows have reached the disk.
"""

import hashlib
import io
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from numpy.lib import format as npy

from budwood.encoding.encoder import Encoder
from budwood.encoding.pipeline import Pipeline
from budwood.errors import BudwoodError, FormatError, OverwriteError, StateError, UnsupportedError
from budwood.io.atomic import lock, protect_inputs, reporting_writes, write_json
from budwood.io.paths import StrPath, as_path
from budwood.io.tables import Table, find_column
from budwood.io.tables.cells import is_nan
from budwood.io.tables.table import FormatName
from budwood.models.config import read_config
from budwood.models.pooling import TextTokens
from budwood.progress import show_progress

_VERSION = 1
_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 18
_SYNC_SECONDS = 2
_TEXT_COLUMNS = ("text", "sentence", "input", "content", "document")
_PROBE_TOKENS = 64


@dataclass(frozen=True)
class EmbedSummary:
    """What `embed_table` wrote. `resumed` of the rows were there already; the other counts include them."""

    path: Path
    rows: int
    dimensions: int
    tokens: int
    truncated: int
    max_length: int
    resumed: int

    def __str__(self) -> str:
        resumed = f" ({self.resumed:,} from an earlier run)" * bool(self.resumed)
        return (
            f"Wrote {self.rows:,} vectors{resumed} of {self.dimensions:,} values to {self.path}; "
            f"{self.tokens:,} tokens, {self.truncated:,} texts cut to {self.max_length:,}"
        )


def embed_table(
    encoder: Encoder,
    input: StrPath,
    output: StrPath,
    *,
    text_column: str | None = None,
    format: FormatName = "auto",
    prompt: str | None = None,
    prompt_name: str | None = None,
    normalize: bool = False,
    adapter: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> EmbedSummary:
    """Write a vector for each row of a file, in order, as f32 [rows, dimensions]. It resumes by itself.

    Args:
        encoder: An embedding model.
        input: JSONL, JSON, CSV, TSV, Parquet, or plain text with a row on each line that is not blank.
        output: The .npy file.
        text_column: The column of texts, if it is not `text`.
        overwrite: Replace a finished output, or start an unfinished one again.
    """
    source, path = as_path(input), as_path(output)
    partial, note = (path.with_name(f"{path.name}.{suffix}") for suffix in ("partial", "partial.json"))
    for each in (path, partial, note):
        protect_inputs(each, [source])
    if path.exists() and not path.is_file():
        raise OverwriteError(f"{path} is a folder or a device; name a .npy file")
    if path.exists() and not overwrite and not partial.exists():
        raise OverwriteError(f"{path} exists already; name another --output, or replace it with --overwrite")
    pipeline = encoder._embedder(adapter)
    prompt, width = pipeline.tokenizer.prompt(prompt, prompt_name), encoder._kept_dimensions(pipeline, None)
    texts = _Texts(source, format, text_column)
    identity = {
        "input": texts.fingerprint(pipeline, prompt),
        "model": _model_fingerprint(pipeline),
        "prompt": prompt,
        "dimensions": width,
        "normalize": normalize,
        "max_length": pipeline.tokenizer.max_length,
    }
    header = _header(len(texts.table), width)

    with _locked(partial) as file, show_progress(progress) as report:
        counts = _earlier_counts(note, identity) if note.exists() and not overwrite else None
        if counts is None or file.seek(0, os.SEEK_END) < len(header) + 4 * width * counts["rows"]:
            counts = {"rows": 0, "tokens": 0, "truncated": 0}
        resumed, synced = counts["rows"], 0.0

        def sync() -> None:
            os.fsync(file.fileno())
            write_json(note, {"version": _VERSION, "identity": identity, **counts})

        with reporting_writes(path):
            sync()  # before the file is cut, so that the note never claims another run's rows
            file.truncate(len(header) + 4 * width * resumed if resumed else 0)
            file.write(b"" if resumed else header)
        if resumed:
            report.say(f"resuming after row {resumed:,} of {len(texts.table):,}")
        report("row", resumed, len(texts.table))
        for chunk in texts.chunks(resumed):
            tokenized = pipeline.tokenize(chunk, prompt, counts["rows"])
            vectors = pipeline.shortened(encoder._run(pipeline, tokenized), width, normalize)
            tokens = sum(len(text.ids) for text in tokenized)
            with reporting_writes(path):
                file.write(vectors.astype("<f4", copy=False).tobytes())
                file.flush()
                counts["rows"] += len(chunk)
                counts["tokens"] += tokens
                counts["truncated"] += sum(text.cut for text in tokenized)
                if time.monotonic() - synced > _SYNC_SECONDS:
                    sync()
                    synced = time.monotonic()
            report("row", counts["rows"], len(texts.table), tokens=tokens)
        with reporting_writes(path):
            os.fsync(file.fileno())
            partial.replace(path)
            note.unlink()
    limit = pipeline.tokenizer.max_length
    return EmbedSummary(path, counts["rows"], width, counts["tokens"], counts["truncated"], limit, resumed)


class _Texts:
    """One column of a table."""

    def __init__(self, path: Path, format: FormatName, column: str | None) -> None:
        self._wanted = column
        self.table = Table(path, format, select=lambda names: [self._column(names)], named=bool(column))

    def __getitem__(self, index: int) -> str:
        try:
            row = self.table[index].value()
            value = row[self._column(list(row))] if isinstance(row, Mapping) else row
            if value is None or is_nan(value):
                raise FormatError("the text is missing")
            if isinstance(value, bool) or not isinstance(value, str | int | float):
                raise FormatError("the text is not a string")
            str(value).encode()
        except (FormatError, UnicodeEncodeError) as error:
            problem = error if isinstance(error, FormatError) else "the text holds half of a surrogate pair"
            raise FormatError(f"{self.table.place(index, error)}: {problem}") from None
        return str(value)

    def fingerprint(self, pipeline: Pipeline, prompt: str) -> str:
        """A hash of every text. So a bad row is found before any work is done."""
        digest = hashlib.sha256()
        for index in range(len(self.table)):
            if not (text := self[index]).strip() and not pipeline.tokenizer([text], prompt)[0].ids:
                raise FormatError(
                    f"{self.table.place(index)}: the text is empty, and this model needs a token"
                )
            digest.update(text.encode() + b"\xff")
        return digest.hexdigest()

    def chunks(self, start: int) -> Iterator[list[str]]:
        chunk: list[str] = []
        characters = 0
        for index in range(start, len(self.table)):
            chunk.append(self[index])
            characters += len(chunk[-1])
            if len(chunk) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                yield chunk
                chunk, characters = [], 0
        if chunk:
            yield chunk

    def _column(self, names: list[str]) -> str:
        for wanted in (self._wanted,) if self._wanted else _TEXT_COLUMNS:
            if found := find_column(names, wanted):
                return found
        raise FormatError(
            f"there is no column {self._wanted or 'text'!r} (found: "
            f"{', '.join(repr(name[:40]) for name in names[:12]) or 'none'}); name one with --text-column"
        )


def _model_fingerprint(pipeline: Pipeline) -> str:
    """A hash of one vector's bits, which any other weights, format, adapter or kernel would change."""
    tokenizer = pipeline.tokenizer.tokenizer
    count = min(_PROBE_TOKENS, pipeline.tokenizer.max_length, tokenizer.vocab_size)
    probe = TextTokens([index * tokenizer.vocab_size // count for index in range(count)])
    return hashlib.sha256(pipeline.run([probe]).tobytes() + tokenizer.fingerprint.encode()).hexdigest()


def _header(rows: int, width: int) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    return header.getvalue()


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """The file, to append to, with other runs kept out."""
    with reporting_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with reporting_writes(path), file:
        lock(file.fileno(), f"another run is writing {path}; name another --output")
        yield file


def _earlier_counts(note: Path, identity: dict[str, Any]) -> dict[str, int]:
    try:
        earlier = read_config(note)
        if earlier.get("version") != _VERSION:
            raise UnsupportedError(f"{note} has version {earlier.get('version')!r:.20}, not {_VERSION}")
        counts = {name: earlier.count(name, least=0, most=2**63) for name in ("rows", "tokens", "truncated")}
        theirs = earlier.section("identity")
    except BudwoodError as error:
        raise StateError(f"cannot resume: {error}; start again with --overwrite") from None
    if changed := [name for name, value in identity.items() if theirs.get(name) != value]:
        raise StateError(
            f"cannot resume: the unfinished output had another {' and '.join(changed)}; "
            "go on as it was begun, or start again with --overwrite"
        )
    return counts
