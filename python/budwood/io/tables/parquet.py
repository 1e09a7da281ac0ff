"""Rows from Parquet, a few at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from budwood.errors import FormatError, import_extra

MAGIC = b"PAR1"
_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """Each row. A class label, which Hugging Face stores as a number, comes as its name."""
    parquet, arrow = import_extra("pyarrow.parquet", "parquet"), import_extra("pyarrow", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            labels = _class_labels(file.schema_arrow.metadata or {})
            for batch in file.iter_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    named = {
                        column: names.get(row[column]) for column, names in labels.items() if column in row
                    }
                    yield row | named
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise FormatError(
            f"{path} is a damaged Parquet file ({error}); download or export it again"
        ) from None


def _class_labels(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        kinds = {name: kind for name, kind in features if isinstance(kind, dict)}
        return {
            name: dict(enumerate(k["names"])) for name, k in kinds.items() if k.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
