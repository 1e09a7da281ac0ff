"""metrics.jsonl and samples.jsonl: lines of JSON that are written as their step ends."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from budwood.io.atomic import reporting_writes, write_text

Record: TypeAlias = dict[str, Any]


class MetricsLog:
    """The log of a run that has done `step` steps. It grows in place, so that it can be followed live."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        self.records = [record for record in _read(path) if record["step"] <= step]
        write_text(path, "".join(map(_line, self.records)))

    def append(self, record: Record) -> None:
        """Add a step's line."""
        self._write(record, self._path.stat().st_size)
        self.records.append(record)

    def amend(self, fields: Record) -> None:
        """Add fields to the last line."""
        if self.records:
            start = self._path.stat().st_size - len(_line(self.records[-1]))
            self.records[-1].update(fields)
            self._write(self.records[-1], start)

    def _write(self, record: Record, offset: int) -> None:
        with reporting_writes(self._path), self._path.open("r+b") as file:
            file.seek(offset)
            file.write(_line(record).encode())
            file.truncate()


def _line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


def _read(path: Path) -> list[Record]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
            _line(record)
        except ValueError:  # a killed run can leave half a line
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records
