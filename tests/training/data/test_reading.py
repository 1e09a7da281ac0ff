"""Files as people have them give the same examples, or a message with the cause and the line."""

import csv
import io
import json
import os
import tracemalloc

import pytest
from hypothesis import given, settings, strategies as st

from budwood.errors import DTypeError, FormatError, InvalidArgumentError, NotFoundError, StateError
from budwood.io.tables import formats
from budwood.training import DataConfig
from budwood.training.data.layouts import Example
from budwood.training.data.sources import open_source

PAIRS = [('Say "hi", twice; please', "hi\nhi"), ("Größe\t果?", "  🍐 \u2028 007"), ("=1+1", "NULL")]


def exchange(prompt, completion, *before):
    messages = (*before, {"role": "user", "content": prompt}, {"role": "assistant", "content": completion})
    return Example("", messages, (len(messages) - 1,))


EXPECTED = [exchange(*pair) for pair in PAIRS]


def rows(pairs=PAIRS):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


def jsonl(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def table(delimiter=",", header=("prompt", "completion"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        source = open_source(path, DataConfig(**settings), "train")
        return [source[index] for index in reversed(range(len(source)))][::-1]

    return read


FILES = {
    "rows.jsonl": jsonl(rows()),
    "blank-lines.jsonl": "\n" + jsonl(rows()).replace("}\n", "}\n \n"),
    "no-last-newline.jsonl": jsonl(rows()).rstrip(),
    "joined.jsonl": jsonl(rows()[:1]) + "\ufeff" + jsonl(rows()[1:]),
    "upper.jsonl": jsonl({"Prompt": prompt, "COMPLETION ": reply, "id": 1} for prompt, reply in PAIRS),
    "array.json": json.dumps(rows(), ensure_ascii=False),
    "indented.json": json.dumps(rows(), indent=2),
    "lax.json": json.dumps([row | {"x": [float("nan"), -(10**30)]} for row in rows()])[:-1] + ",\n]",
    "joined.json": json.dumps(rows()[:1]) + "\n\ufeff" + json.dumps(rows()[1:]),
    "array.jsonl": json.dumps(rows(), indent=1),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in rows()),
    "lines.json": jsonl(rows()),
    "jsonl.txt": jsonl(rows()),
    "no-suffix": jsonl(rows()),
    "rows.csv": table(),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "rows.tsv": table("\t"),
    "spreadsheet.txt": table("\t"),
    "title.CSV": "My prompt, and more\n,\n\n" + table(header=("Prompt", "COMPLETION ")) + ",\n\n",
    "index.csv": table(header=("", "completion", "prompt"), pairs=[(1, b, a) for a, b in PAIRS]),
    "joined.csv": table(pairs=PAIRS[:1]) + table(pairs=PAIRS[1:]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_examples(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            assert read(name, FILES[name].replace("\n", line_end), encoding) == EXPECTED, (encoding, line_end)


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"), min_size=1).filter(
    str.strip
)


@settings(max_examples=40)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.integers(1, 40))
def test_any_text_survives_any_format_and_window(tmp_path_factory, pairs, window):
    folder = tmp_path_factory.mktemp("any")
    contents = {"a.json": json.dumps(rows(pairs), indent=1), "a.jsonl": jsonl(rows(pairs))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_CHUNK_CHARACTERS", window)
        for name, content in (contents | {"a.csv": table(";", pairs=pairs)}).items():
            (folder / name).write_bytes(content.encode("utf-16"))
            source = open_source(folder / name, DataConfig(), "train")
            assert [source[index] for index in range(len(source))] == [exchange(*pair) for pair in pairs]


def test_layouts_meet_in_one_form(read):
    system = {"role": "system", "content": "S"}
    expected = exchange("Q\n\nI", "A", system)
    turns = list(expected.messages[1:])
    sharegpt = [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]
    parts = {"role": "Assistant", "content": [{"type": "text", "text": "A"}], "tool_calls": None}
    written = [
        {"messages": [system, *turns]},
        {"messages": [system, *turns, {"role": "user", "content": "unanswered"}]},
        {"messages": json.dumps([system, turns[0], parts])},
        {"conversations": sharegpt, "system": "S"},
        {"instruction": "Q", "input": "I", "output": "A", "system": "S", "text": "ignored"},
        {"prompt": [system, turns[0]], "completion": [turns[1]]},
        {"messages": None, "prompt": "Q\n\nI", "completion": "A", "system": "S"},
    ]
    assert read("a.jsonl", jsonl(written)) == [expected] * len(written)


def test_which_turns_are_replies(read):
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    written = [
        {"messages": turns},
        {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
        {"prompt": turns[:3], "completion": "x"},
        {"instruction": "x", "output": "x", "history": [["x", "x"]]},
    ]
    examples = read("a.jsonl", jsonl(written))
    assert [example.replies for example in examples] == [(1, 3), (3,), (3,), (1, 3)]
    assert all(list(example.messages) == turns for example in examples)


def test_columns_can_be_named(read):
    content = table(header=("User Question", "Answer"))
    assert read("a.csv", content, prompt_column="user_question", completion_column="answer") == EXPECTED
    assert read("a.csv", content, text_column="Answer") == [Example(reply) for _, reply in PAIRS]
    with pytest.raises(FormatError, match=r"line 1.*'User Question', 'Answer'.*--prompt-column"):
        read("a.csv", content)
    with pytest.raises(FormatError, match="no column 'query'"):
        read("a.csv", content, prompt_column="query", completion_column="answer")


def test_plain_text(read):
    content = "One, two\r\n  three \r\n\r\n \r\n[four]"
    assert [row.text for row in read("a.txt", content, "utf-16")] == ["One, two", "  three", "[four]"]
    assert [row.text for row in read("a.txt", content, sample_by="paragraph")] == [
        "One, two\n  three",
        "[four]",
    ]
    assert read("a.jsonl", '{"a"', format="text") == [Example('{"a"')]


@pytest.mark.parametrize("word", ["text", "messages"])
def test_prose_that_lists_a_columns_name_is_not_a_table(read, word):
    lines = ["A first line.", f"It reads images, {word}, and sound.", "Then, it stops, for good"]
    assert [row.text for row in read("a.txt", "\n".join(lines))] == lines
    assert read("a.txt", "id,text\n1,one") == [Example("one")]
    assert read("a.txt", "id, body\n1, one", text_column="body") == [Example("one")]


def test_spaces_after_delimiters_are_padding_if_the_header_has_them(read):
    assert read("a.csv", 'prompt, completion\na, "b, c"\n') == [exchange("a", "b, c")]


def test_tsv_without_quoting(read):
    content = 'prompt\tcompletion\n"Hi," he said\t5" long\n'
    assert read("a.tsv", content) == [exchange('"Hi," he said', '5" long')]


GOOD = '{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"prompt": "a",\n', "line 3: this is not valid JSON"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "text": "c"}}', "line 2: there is no column 'completion'"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "completion": null}}', "line 2: 'completion' is missing"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": {{}}, "completion": "b"}}', "line 2: 'prompt' is an object"),
        ("a.jsonl", f"{GOOD}\n[1]", "line 2: a row must be an object"),
        ("a.jsonl", f'{GOOD}\n{{"text": "\\ud83d"}}', "line 2: .* surrogate"),
        ("a.jsonl", f'{GOOD}\n{{"text": {"[" * 100_000}', "line 2: this row nests deeper"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: .* no assistant turn"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', r"messages\[0\].role .* 'robot'"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', r"messages\[0\].content is required"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("a.jsonl", f"{GOOD}\n".encode() + b'{"text": "caf\xe9"}', "byte 0xe9 on line 2"),
        ("a.json", f"[\r\n{GOOD},\r\n{GOOD}\r\n{GOOD}]", "line 4: this is not valid JSON: .* expect ','"),
        ("a.json", f"[\n{GOOD},\n", "line 3: .* premature EOF"),
        ("a.json", f'[\n{GOOD},\n{{\n"prompt": oops}}]', "line 4: this is not valid JSON"),
        ("a.json", f'[\n{GOOD},\n{{"other": 1}}]', "line 3: no known columns"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells"),
        ("a.csv", "prompt,completion\na,b\nTotal\n", "line 3: 'completion' is missing"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "line 1: two columns are called 'prompt'"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.json", f'[{GOOD},\n"a"]', "line 2: a row must be an object"),
        ("a.jsonl", b"PAR1\x15\x04", "Parquet"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_names_the_file_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(FormatError, match=message) as caught:
        read(name, content)
    assert name in str(caught.value)


def test_folders(tmp_path):
    (tmp_path / "Train.csv").write_text(table(), encoding="utf-8")
    (tmp_path / "validation.jsonl").write_text(GOOD)
    assert len(open_source(tmp_path, DataConfig(), "train")) == 3
    assert len(open_source(tmp_path, DataConfig(), "test", "valid")) == 1
    with pytest.raises(NotFoundError, match=r"no test\.jsonl"):
        open_source(tmp_path, DataConfig(), "test")
    (tmp_path / "train.jsonl").write_text(GOOD)
    with pytest.raises(InvalidArgumentError, match=r"both Train\.csv and train\.jsonl"):
        open_source(tmp_path, DataConfig(), "train")


def test_the_fingerprint_follows_the_examples_and_not_the_file(tmp_path):
    (tmp_path / "a.csv").write_text(table(";"), encoding="utf-16")
    saved, held, other = (
        open_source(data, DataConfig(), "train") for data in (tmp_path / "a.csv", rows(), rows()[::-1])
    )
    assert saved.fingerprint == held.fingerprint != other.fingerprint


def test_what_cannot_be_read_twice_alike_is_refused(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(GOOD)
    source = open_source(path, DataConfig(), "train")
    path.write_text(f"\n{GOOD}")
    with pytest.raises(StateError, match="changed while"):
        source[0]
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FormatError, match="pipe"):
        open_source(tmp_path / "pipe", DataConfig(), "train")
    with pytest.raises(DTypeError, match="a path or a list"):
        open_source(iter(rows()), DataConfig(), "train")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    pairs = [("a" * 20_000, "b")] * 1500
    path = tmp_path / name
    writers = {"a.jsonl": lambda: jsonl(rows(pairs)), "a.json": lambda: json.dumps(rows(pairs))}
    path.write_text(writers.get(name, lambda: table(pairs=pairs))())
    tracemalloc.start()
    try:
        assert len(open_source(path, DataConfig(), "train")) == len(pairs)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
