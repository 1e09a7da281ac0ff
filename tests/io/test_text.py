"""Text and JSON as people save them."""

import json

import pytest
from hypothesis import given, strategies as st

from budwood.errors import FormatError
from budwood.io import text
from budwood.io.tables import Table

LINES = ['{"a": "café 社区 😊",', "", ' "b": "one\u2028line"}']


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
def test_every_spelling_reads_alike(path, encoding, mark, line_end):
    path.write_bytes((mark + line_end.join(LINES)).encode(encoding))
    assert text.read_text(path) == "\n".join(LINES)
    assert [row.value()["text"] for row in Table(path, "text")] == [line for line in LINES if line.strip()]
    assert text.read_json_object(path) == {"a": "café 社区 😊", "b": "one\u2028line"}


def test_utf16_with_little_ascii_and_no_mark(path):
    line = '{"text": "' + "社区很好" * 200 + '"}'
    path.write_bytes(line.encode("utf-16-le"))
    assert text.read_text(path) == line


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line", ["一个社区很好", "Привет мир", "😊 yes"])
def test_unmarked_text_need_not_start_in_ascii(path, encoding, line):
    path.write_bytes((f"{line}\n" * 9).encode(encoding))
    assert text.read_text(path) == f"{line}\n" * 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
def test_json_is_parsed_from_bytes(encoding):
    assert text.parse_json('["é"]'.encode(encoding), "it") == ["é"]
    with pytest.raises(FormatError, match="0xe9 on line 2"):
        text.parse_json('[\n"é"]'.encode("cp1252"), "it")


def test_a_stray_zero_byte_does_not_make_a_file_wide(path):
    path.write_bytes(b"ab\0cdefg")
    assert text.read_text(path) == "ab\0cdefg"


def test_concatenated_files_lose_their_marks(path):
    path.write_text("\ufeffa\n\ufeffb\n", encoding="utf-8")
    assert [(row.line, row.value()["text"]) for row in Table(path)] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("before", [0, 2, 400_000])
def test_a_legacy_encoding_is_refused_with_its_line(path, before):
    path.write_bytes(b"fine\r\n" * before + "café\r\nmore".encode("cp1252"))
    for read in (text.read_text, lambda path: list(Table(path).values())):
        with pytest.raises(FormatError, match=f"0xe9 on line {before + 1} .*save the file as UTF-8"):
            read(path)


def test_length_limits(path, monkeypatch):
    path.write_text("1234\n12345")
    assert text.read_text(path, max_characters=10) == "1234\n12345"
    with pytest.raises(FormatError, match="too long"):
        text.read_text(path, max_characters=9)
    monkeypatch.setattr("budwood.io.tables.formats.MAX_ROW_CHARACTERS", 6)
    path.write_text("1234\n123456")
    with pytest.raises(FormatError, match="line 2: this row is longer"):
        Table(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('{\n"a": 1\n"b": 2}', "line 3 column 1"),
        ('{"a": 1,}', "not valid JSON: .* line 1 column [89]"),
        ("// note\n{}", "not valid JSON: .* line 1 column 1"),
        ("```json\n{}\n```", "not valid JSON: .* line 1 column 1"),
        ("{'a': 1}", "double quotes"),
        ('{"a": None}', "not valid JSON: .* line 1 column 7"),
        ("[1]", "should hold a JSON object"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("<html></html>", "web page"),
        ("[" * 101 + "]" * 101, "deeper than 100"),
        ('["\\\\",' * 101, "deeper than 100"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_explained(path, content, message):
    path.write_text(content)
    with pytest.raises(FormatError, match=message):
        text.read_json_object(path)


@given(st.text('[]{},"\\a', max_size=12))
def test_brackets_in_strings_do_not_count_as_depth(string):
    value = string
    for _ in range(text.MAX_JSON_DEPTH):
        value = [string, value]
    assert text.parse_json(json.dumps(value), "it") == value
    with pytest.raises(FormatError, match="deeper"):
        text.parse_json(json.dumps([value]), "it")


def test_a_long_string_of_punctuation_is_one_value():
    value = ["[," * text.MAX_JSON_VALUES]
    assert text.parse_json(json.dumps(value), "it") == value
