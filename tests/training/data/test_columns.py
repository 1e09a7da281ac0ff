"""Everything in a row reaches the model, or is reported."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from budwood.errors import FormatError
from budwood.training import DataConfig, preview_data
from budwood.training.data.sources import open_source


def examples(data, **settings):
    source = open_source(data, DataConfig(**settings), "train")
    return [source[index] for index in range(len(source))]


def write(path, text):
    path.write_text(text)
    return path


def test_an_unused_column_is_named(model, tmp_path):
    with pytest.warns(UserWarning, match="column 'category'.*--completion-column"):
        preview_data(model, write(tmp_path / "a.csv", "text,category\nA pear,fruit\n"))


@pytest.mark.parametrize("rows", ["Name a pear,Conference,text\n", "a,b,c\nName a pear,,messages\nd,e,f\n"])
def test_a_row_that_holds_a_columns_name_is_no_header(tmp_path, rows):
    with pytest.raises(FormatError, match="found: 'question', 'answer', 'type'"):
        examples(write(tmp_path / "a.csv", f"question,answer,type\n{rows}"))


def test_messages_in_cells_read_as_in_jsonl_and_other_json_stays_text(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]},
        {"prompt": "List it", "completion": '[{"name": "pear"}]'},
    ]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], map(json.dumps, rows[0].values()), rows[1].values()])
    assert examples(tmp_path / "a.csv") == examples(rows)
    assert examples(rows)[1].messages[1]["content"] == '[{"name": "pear"}]'


def test_stray_quotes_in_a_tsv_file_join_no_rows(tmp_path):
    found = examples(write(tmp_path / "a.tsv", 'prompt\tcompletion\n"a\tb\nc\td\ne"\tf\ng\th\n'))
    assert [example.messages[0]["content"] for example in found] == ['"a', "c", 'e"', "g"]
    (quoted,) = examples(write(tmp_path / "b.tsv", 'prompt\tcompletion\n"a\nb"\tc\n'))
    assert quoted.messages[0]["content"] == "a\nb"


def test_nan_is_empty_and_a_number_is_text(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"instruction": "Add", "input": NaN, "output": 4}\n')
    assert examples(path) == examples([{"prompt": "Add", "completion": "4"}])


def test_a_template_is_filled_from_several_columns(model):
    row = {"Subject": "Hi", "body": "{x}", "completion": "ok"}
    assert (
        "\nHi: {x} {}<" in preview_data(model, [row], prompt_template="{subject}: {body} {{}}").pieces[0][0]
    )
    with pytest.raises(FormatError, match="no column 'sender'"):
        preview_data(model, [row], prompt_template="{sender}: {body}")


def test_parquet_shards_read_in_order_with_their_labels_names(tmp_path):
    features = json.dumps(
        {"info": {"features": {"completion": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    )
    for index in range(2):
        table = pyarrow.table(
            {"prompt": [f"p{index}"], "completion": [index]}, metadata={"huggingface": features}
        )
        pyarrow.parquet.write_table(table, tmp_path / f"train-0000{index}-of-00002.parquet")
    assert examples(tmp_path) == examples(
        [{"prompt": "p0", "completion": "no"}, {"prompt": "p1", "completion": "yes"}]
    )
    with pytest.raises(FormatError, match="damaged Parquet"):
        examples(write(tmp_path / "cut.parquet", "PAR1 and no more"))


def test_a_header_may_stand_under_the_names_of_its_groups(tmp_path):
    assert examples(write(tmp_path / "a.csv", "Ticket,,Notes\nid,text,note\n1,A pear,\n")) == examples(
        ["A pear"]
    )


@pytest.mark.parametrize(
    "text",
    [
        ",question,answer,type\n0,Name a pear,Conference,text\n1,a,b,c\n",
        'question,answer,type\n"Please, a pear",Conference,text\na,b,c\n',
        "question,answer,type\nName a pear,text\na,b\n",
    ],
)
def test_no_row_under_a_header_is_taken_for_it(tmp_path, text):
    with pytest.raises(FormatError, match="found: 'question', 'answer', 'type'"):
        examples(write(tmp_path / "a.csv", text))


@pytest.mark.parametrize("between", [", ", "\n "], ids=["pandas", "numpy"])
def test_a_cell_may_hold_messages_as_python_prints_them(tmp_path, between):
    prompt = [{"role": "system", "content": "}\n {"}, {"role": "user", "content": "a"}]
    path = write(tmp_path / "a.csv", f'prompt,completion\n"[{between.join(map(repr, prompt))}]",b\n')
    assert examples(path) == examples([{"prompt": prompt, "completion": "b"}])


def test_text_parts_and_nan_are_read_wherever_they_stand():
    plain, nan = examples([{"prompt": "a", "completion": "b"}]), float("nan")
    reply = {"role": "assistant", "content": "b", "tool_calls": nan, "weight": nan}
    assert examples([{"prompt": [{"type": "text", "text": "a"}], "completion": [reply]}]) == plain
    with pytest.raises(FormatError, match="true or false"):
        examples([{"prompt": "a", "completion": [reply | {"train": "false"}]}])
