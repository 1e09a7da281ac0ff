"""Rows as they are read. What their columns mean is tested with training."""

import json

import pytest

from budwood.errors import FormatError
from budwood.io.tables import Table


def test_markdowns_fence_is_no_row(tmp_path):
    def select(names):
        if "text" not in names:
            raise FormatError("no text")
        return ["text"]

    (path := tmp_path / "rows.csv").write_text("```csv\ntext\npear\n```\n")
    assert list(Table(path, select=select).values()) == [{"text": "pear"}]
    path.write_text("text\npear\n```\n")
    assert list(Table(path, select=select).values()) == [{"text": "pear"}, {"text": "```"}]


def test_shards_are_read_with_the_options_of_one_file(tmp_path):
    shards = [tmp_path / f"{index}.tsv" for index in range(2)]
    for shard in shards:
        shard.write_text('a\tb\n1\t"two\n3\tfour"\n')
    rows = list(Table(shards, trusts_quotes=True).values())
    assert rows == [{"a": "1", "b": "two\n3\tfour"}] * 2


def test_a_parquet_struct_with_a_field_called_names_is_no_class_label(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows, features = (
        [{"people": {"names": "Ann"}}],
        {"people": {"names": {"dtype": "string", "_type": "Value"}}},
    )
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(arrow.Table.from_pylist(rows, metadata=metadata), tmp_path / "rows.parquet")
    assert list(Table(tmp_path / "rows.parquet").values()) == rows
