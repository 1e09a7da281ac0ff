"""Other people's text stays text, and wraps at words."""

import textwrap

import pytest

from budwood.errors import FormatError
from budwood.terminal import WordWrapper

TEXT = "A graft joins a bud of one tree to the root of another, and both then grow as one."


@pytest.mark.parametrize("piece", [1, 3, 200])
def test_a_stream_wraps_as_its_whole_text_would(piece):
    wrapper = WordWrapper(20)
    shown = "".join(wrapper.push(TEXT[start : start + piece]) for start in range(0, len(TEXT), piece))
    assert shown + wrapper.finish() == textwrap.fill(TEXT, 20)


def test_a_name_cannot_start_a_line_of_an_error():
    assert str(FormatError("a\nerror: b")) == "a\\nerror: b"
