"""Rows from JSON Lines, JSON, CSV, Parquet and text. What the columns mean is the caller's business.

`table` tells a file's format and indexes its rows, `formats` and `delimited` find where each row lies, and
`splits` finds a data set's files.
"""

from budwood.io.tables.delimited import find_column
from budwood.io.tables.splits import Split, find_data, find_split
from budwood.io.tables.table import Row, Table

__all__ = ["Row", "Split", "Table", "find_column", "find_data", "find_split"]
