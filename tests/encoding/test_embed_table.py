"""`budwood embed`: a file of vectors, which survives an interruption."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.encoding import embed_table
from budwood.errors import FormatError, OverwriteError, StateError
from support.tiny_encoders import add_sentence_files, make_bert
from support.training_runs import start

TEXTS = [f'row {index}, "quoted"\n' + "bark " * (index % 9) for index in range(700)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_sentence_files(make_bert(tmp_path_factory.mktemp("embedder")))


@pytest.fixture
def encoder(folder):
    return bw.Encoder(folder)


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS)])
    return tmp_path / "rows.csv"


@pytest.fixture
def unfinished(folder, table, tmp_path, monkeypatch):
    """An output that was left off after two chunks, with half a row after them."""
    encoder, output = bw.Encoder(folder), tmp_path / "out.npy"
    run = encoder._run

    def run_twice(*arguments):
        if encoder.stats().texts == 512:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(encoder, "_run", run_twice)
    monkeypatch.setattr(bw.encoding.table, "_SYNC_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        embed_table(encoder, table, output)
    with Path(f"{output}.partial").open("ab") as file:
        file.write(b"\1" * 50)
    assert not output.exists()
    return output


def test_the_command(folder, encoder, table, tmp_path):
    output, errors = start(
        "embed", "--model", folder, "--input", table, "--output", tmp_path / "v.npy", "--dimensions", 8
    ).communicate()
    assert np.array_equal(np.load(tmp_path / "v.npy"), encoder.embed(TEXTS, dimensions=8))
    assert f"{encoder.stats().truncated} texts cut to 32" in output and encoder.stats().truncated
    assert "row 700/700" in errors


def test_it_resumes(folder, encoder, table, unfinished):
    summary = embed_table(encoder, table, unfinished)
    assert (summary.resumed, summary.rows, encoder.stats().texts) == (512, 700, 188)
    whole = bw.Encoder(folder)
    assert np.array_equal(np.load(unfinished), whole.embed(TEXTS))
    assert (summary.tokens, summary.truncated) == (whole.stats().tokens, whole.stats().truncated)
    assert sorted(path.name for path in table.parent.iterdir()) == ["out.npy", "rows.csv"]


def test_the_note_keeps_its_format(unfinished):
    note = json.loads(Path(f"{unfinished}.partial.json").read_text())
    note["identity"]["model"] = "depends on the instruction set"
    assert note == json.loads((Path(__file__).parent / "partial_v1.json").read_text())


def test_it_resumes_only_the_same_job(folder, encoder, table, unfinished):
    with pytest.raises(StateError, match="another model"):
        embed_table(bw.Encoder(folder, "int8"), table, unfinished)
    table.write_text(table.read_text().replace("row 3,", "row three,"))
    with pytest.raises(StateError, match="another input"):
        embed_table(encoder, table, unfinished)
    assert embed_table(encoder, table, unfinished, overwrite=True).resumed == 0
    assert np.array_equal(np.load(unfinished)[3], encoder.embed(TEXTS[3].replace("3", "three")))


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "bud\nwood\n", None),
        ("a.jsonl", '{"body": "bud"}\n{"body": "wood"}\n', "body"),
        ("a.csv", "My notes\n\nn,text\n1,bud\n2,wood\n", None),
        ("a.tsv", "n\tNote\n1\tbud\n2\twood\n", "note"),
    ],
)
def test_other_tables(encoder, tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    embed_table(encoder, tmp_path / name, tmp_path / "v.npy", text_column=column)
    assert np.array_equal(np.load(tmp_path / "v.npy"), encoder.embed(["bud", "wood"]))


def test_nothing_is_lost_or_begun_in_vain(encoder, table, tmp_path):
    with pytest.raises(OverwriteError, match="the input"):
        embed_table(encoder, table, table, overwrite=True)
    (tmp_path / "old.npy").write_text("mine")
    with pytest.raises(OverwriteError, match="--overwrite"):
        embed_table(encoder, table, tmp_path / "old.npy")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    with pytest.raises(FormatError, match="line 2: the text is missing"):
        embed_table(encoder, tmp_path / "bad.jsonl", tmp_path / "v.npy")
    with pytest.raises(FormatError, match="no column 'body'"):
        embed_table(encoder, table, tmp_path / "v.npy", text_column="body")
    assert not list(tmp_path.glob("v.npy*"))


def test_nan_is_no_text(encoder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": NaN}\n')
    with pytest.raises(bw.errors.FormatError, match="line 2: the text is missing"):
        embed_table(encoder, tmp_path / "rows.jsonl", tmp_path / "out.npy")
