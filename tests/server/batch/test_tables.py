"""Batch jobs on tables that are not JSON Lines, and on inputs that change."""

import json

import pytest

from budwood.errors import FormatError, StateError
from budwood.generation import GenerateConfig, SchedulerLimits
from budwood.server import run_batch
from budwood.server.batch import job, worker

ROWS = [
    {"id": "1", "prompt": "a, b", "temperature": 0, "max_tokens": 3},
    {"id": "2", "prompt": "7", "max_tokens": 2},
]


@pytest.fixture
def run(folder, tmp_path):
    def run(name, text, **options):
        (tmp_path / name).write_text(text)
        run_batch(
            folder, tmp_path / name, tmp_path / "out", GenerateConfig(max_tokens=4), overwrite=True, **options
        )
        return [
            json.loads(line) | {"fingerprint": None} for line in (tmp_path / "out").read_text().splitlines()
        ]

    return run


def test_every_format_gives_the_same_answers(run):
    expected = run("a.jsonl", "\n".join(map(json.dumps, ROWS)))
    assert [row["error"] for row in expected] == [None, None]
    assert run("a.json", json.dumps(ROWS, indent=2)) == expected
    assert run("a.csv", 'Tickets\n\nid,Prompt,Temperature,Max tokens\n1,"a, b",0,3\n2,7,,2\n') == expected


def test_a_kept_field_is_still_used(run):
    text = "\n".join(map(json.dumps, ROWS))
    kept = run("a.jsonl", text, keep=["prompt", "temperature"])
    assert [row.pop("kept") for row in kept] == [{"prompt": "a, b", "temperature": 0}, {"prompt": "7"}]
    assert kept == run("a.jsonl", text)


def test_a_column_becomes_the_users_message(run):
    with pytest.raises(FormatError, match=r"found: 'text', 'label'.*--prompt-column"):
        run("a.csv", "text,label\nHi,x\n")
    with pytest.warns(UserWarning, match="not used: 'label'"):
        answers = run("a.csv", "text,label\nHi,x\n", prompt_template="Say {text}", system="S")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Say Hi"}]
    assert answers == run("a.jsonl", json.dumps({"messages": messages}))


def test_an_input_that_is_rewritten_is_an_error(run, tmp_path, monkeypatch):
    work = worker.Worker.work

    def rewriting(self, seconds):
        if self._running:
            (tmp_path / "a.jsonl").write_text('{"prompt": "other"}\n' * 9)
        return work(self, seconds)

    monkeypatch.setattr(worker.Worker, "work", rewriting)
    with pytest.raises(StateError, match="changed while"):
        run("a.jsonl", '{"prompt": "a"}\n' * 9, limits=SchedulerLimits(max_running=2))


def test_lines_of_text_and_empty_cells_are_read_as_in_training(run):
    expected = run("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "stop": "5"}\n')
    assert run("a.txt", "a\nb\n")[0] == expected[0]
    assert run("a.csv", "prompt,stop\na,\nb,5\n") == expected
    assert run("a.jsonl", '{"prompt": "a", "top_k": NaN}') == expected[:1]
    assert [bool(row["error"]) for row in run("a.txt", 'oops\n{"prompt": "a"}\n')] == [True, False]


def test_a_job_of_the_first_release_goes_on_with_a_warning_if_it_reads_differently(
    folder, tmp_path, monkeypatch
):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text(json.dumps(ROWS[0]) + "\n")
    with monkeypatch.context() as patch:
        patch.setattr(job, "renewed", str)
        run_batch(folder, source, output, keep=["temperature"])
    source.write_text("\n".join(map(json.dumps, ROWS)))
    with pytest.warns(UserWarning, match="0.1.0 began this job.*a kept field"):
        assert run_batch(folder, source, output, keep=["temperature"]).resumed == 1
    assert run_batch(folder, source, output, keep=["temperature"]).resumed == 2


@pytest.mark.parametrize("name", ["body", "url", "seed", "store", "prediction"])
def test_a_column_may_have_the_name_of_a_field_of_the_api(run, name):
    (expected,) = run("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    assert run("a.csv", f"{name}\nHi\n", prompt_column=name) == [expected]
    assert run("a.jsonl", json.dumps({name: "Hi"}), prompt_column=name) == [expected]
    if name != "seed":
        (kept,) = run("a.jsonl", json.dumps({"prompt": "Hi", name: "x"}), keep=[name])
        assert (kept["kept"], kept["error"]) == ({name: "x"}, None)


def test_labels_and_kept_fields_are_found_as_other_columns_are(run):
    (row,) = run("a.csv", "ID,Prompt,Label\n7,Hi,x\n", keep=["label"])
    assert (row["id"], row["kept"], row["error"]) == ("7", {"label": "x"}, None)
    assert run("a.jsonl", json.dumps({"id": "7", "prompt": "Hi", "label": "x"}), keep=["Label"]) == [
        row | {"kept": {"Label": "x"}}
    ]


def test_a_table_may_mix_prompts_and_conversations(run):
    rows = run("a.csv", 'prompt,messages\nHi,\n,"[{""role"": ""user"", ""content"": ""Hi""}]"\n')
    assert [row["error"] for row in rows] == [None, None]
