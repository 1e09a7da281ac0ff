"""Cells that hold more than text, as pandas and Hugging Face's datasets write them."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from budwood.io.text import parse_json

_PYTHON_LIST = re.compile(r"\s*\[\s*\{\s*'")
_MAX_PYTHON_CHARACTERS = 1 << 20  # Python's parser takes hundreds of bytes for each


def is_nan(value: object) -> bool:
    """Whether a value is pandas' empty cell."""
    return isinstance(value, float) and math.isnan(value)


def parse_cell(text: str, name: str) -> Any:
    """The JSON in a cell, or a list of objects as Python or NumPy prints it."""
    if _PYTHON_LIST.match(text) and len(text) <= _MAX_PYTHON_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            text = json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {")))
    return parse_json(text, name)
