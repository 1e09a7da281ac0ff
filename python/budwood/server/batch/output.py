"""A job's output, which is also all the state that resuming needs.

Rows are appended in input order, so whatever stops the job leaves a prefix of the finished file. Each row
begins with the format's version, its index, and a fingerprint of the job and of the input row.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from budwood.errors import OverwriteError, WriteError
from budwood.io.atomic import lock
from budwood.server.batch.source import Row

VERSION = 1

# JSON allows these raw, but they break lines for some readers, drive terminals, or cannot be encoded.
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_START_AFRESH = "name another output, or pass --overwrite to start afresh"


def row_digest(row: Row) -> str:
    """The second half of a fingerprint."""
    return hashlib.sha256(row.text.encode(errors="surrogatepass")).hexdigest()[:12]


def encode_row(job_digest: str, row: Row, content: dict[str, Any]) -> bytes:
    """One line of the output."""
    head = {"version": VERSION, "index": row.position, "fingerprint": f"{job_digest}-{row_digest(row)}"}
    text = json.dumps(head | content, ensure_ascii=False, allow_nan=False)
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


class Output:
    """The open file.

    Attributes:
        rows: How many it holds.
        errors: How many of those are errors.
        first_error: The message of the first.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.rows = 0
        self.errors = 0
        self.first_error: str | None = None
        self._path = path
        self._file = file
        self._is_file = path.is_file()

    def resume(self, job_digests: Collection[str], rows: Iterator[Row]) -> set[str]:
        """Take from `rows` those that are answered already, and cut off any half-written answer.

        Returns those of the job's digests that the answers bear.
        """
        if not self._is_file:
            return set()
        length, seen = 0, set()
        with self._path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") and self._is_torn(line):
                    break
                seen.add(self._check(line, job_digests, next(rows, None)))
                length += len(line)
        if length < self._path.stat().st_size:
            self._file.truncate(length)
        return seen

    def append(self, lines: Iterable[bytes]) -> None:
        """Add the next rows, durably."""
        data = bytearray()
        for line in lines:
            data += line
            self._count(json.loads(line))
        if not data:
            return
        try:
            while data:
                del data[: self._file.write(data)]
            if self._is_file:
                os.fsync(self._file.fileno())
        except BrokenPipeError:
            raise
        except OSError as error:
            raise WriteError(
                f"cannot write {self._path}: {error.strerror}; once that is put right, run the same command "
                "again to go on"
            ) from error

    def _is_torn(self, line: bytes) -> bool:
        start = b'{"version": %d, "index": %d, "fingerprint": "' % (VERSION, self.rows)
        return start.startswith(line.rstrip(b"\0")[: len(start)])  # a power cut can leave zeros

    def _check(self, line: bytes, job_digests: Collection[str], row: Row | None) -> str:
        try:
            written = json.loads(line)
            version, (job, source) = written["version"], written["fingerprint"].split("-")
            in_place = written["index"] == self.rows and "error" in written and line.endswith(b"\n")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            in_place = False
        if not in_place:
            problem = f"its line {self.rows + 1} is not that row of a batch job's output"
        elif version != VERSION:
            problem = f"it has version {version} of the format, and this Budwood writes version {VERSION}"
        elif job not in job_digests:
            problem = "it was begun with another model, other adapters or other settings"
        elif row is None:
            problem = "it has more rows than the input"
        elif source != row_digest(row):
            problem = f"line {row.line} of the input is not the row that it answered"
        else:
            self._count(written)
            return str(job)
        raise OverwriteError(f"{self._path} cannot be continued: {problem}; {_START_AFRESH}")

    def _count(self, written: dict[str, Any]) -> None:
        self.rows += 1
        if error := written["error"]:
            self.errors += 1
            self.first_error = self.first_error or error["message"]


@contextmanager
def open_output(path: Path, overwrite: bool) -> Iterator[Output]:
    """Open the file, and keep every other job out of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}; name another output") from error
    with file:
        if path.is_file():
            lock(file.fileno(), f"another job is writing {path}; let it finish, or name another output")
        if overwrite and path.is_file():
            file.truncate(0)
        yield Output(path, file)
