"""Batch jobs: their answers, their error rows, and resuming."""

import fcntl
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from budwood.errors import BudwoodError, FormatError, OverwriteError, StateError
from budwood.generation import GenerateConfig, SchedulerLimits
from budwood.server import run_batch
from budwood.server.batch import coordinator, source, worker
from support.serving import HELLO, wait_until
from support.tiny_models import make_model

SHORT = GenerateConfig(max_tokens=8)
WITHOUT_THE_EXTRA = (
    "import sys; sys.modules.update(dict.fromkeys("
    "['starlette', 'uvicorn', 'prometheus_client', 'llguidance', 'mpi4py']));"
    "from budwood.cli import main; main()"
)


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="surrogateescape")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def mixed_rows(count, tokens=9):
    """Rows that finish out of order; a few are bad, and most are sampled with no seed of their own."""
    return [
        {"id": i, "prompt": f"社区 {i % 5}", "max_tokens": 1 + i * 7 % tokens, "temperature": i % 3}
        | {"adapter": [None, "a", "b", "absent"][i % 11 % 4], "logprobs": 0}
        for i in range(count)
    ]


@pytest.fixture
def run(folder, adapters, tmp_path):
    def run(rows, config=SHORT, *, model=folder, output="out.jsonl", **options):
        path = rows if isinstance(rows, Path) else write_rows(tmp_path / "in.jsonl", rows)
        run.summary = run_batch(model, path, tmp_path / output, config, adapters=adapters, **options)
        return read_rows(tmp_path / output)

    return run


@pytest.fixture
def arguments(folder, adapters, tmp_path):
    named = [f"--adapter={name}={path}" for name, path in adapters.items()]
    return ["batch", "--model", folder, *named, "--max-tokens=8", "--input", tmp_path / "in.jsonl"]


def test_rows_get_their_own_settings_and_adapter(run, llm):
    sampled = {"temperature": 1, "seed": 4, "max_tokens": 5, "n": 2, "logprobs": 2}
    rows = run(
        [
            {"id": "x", "prompt": "the", "metadata": {"k": [1]}},
            {"messages": HELLO, "adapter": "a"},
            {"prompt": [5, 6], "model": "b", **sampled},
            {"prompt": "the", "json_schema": {"const": [1, 2]}},
        ]
    )
    samples = llm.generate([5, 6], adapter="b", **sampled)
    texts = [
        llm.generate("the", SHORT)[0].text,
        llm.chat(HELLO, SHORT, adapter="a").text,
        samples[0].text,
        "[1, 2]",
    ]
    assert [(row["version"], row["index"], row["text"], row["error"]) for row in rows] == [
        (1, index, text, None) for index, text in enumerate(texts)
    ]
    assert (rows[0]["id"], rows[0]["metadata"]) == ("x", {"k": [1]})
    assert [(s["token_ids"], s["logprobs"]) for s in rows[2]["samples"]] == [
        (s.token_ids, s.logprobs) for s in samples
    ]
    assert rows[2]["top_logprobs"][0] == {str(k): v for k, v in samples[0].top_logprobs[0].items()}
    assert rows[2]["usage"]["completion_tokens"] == sum(len(sample.token_ids) for sample in samples)


def test_a_default_adapter_and_kept_fields(run, llm):
    rows = run([{"prompt": "a", "answer": 1}, {"prompt": "a", "adapter": None}], adapter="b", keep=["answer"])
    assert [row["text"] for row in rows] == [
        out.text for out in llm.generate(["a", "a"], SHORT, adapter=["b", None])
    ]
    assert rows[0]["kept"] == {"answer": 1}


def test_equal_rows_are_sampled_apart_and_each_reports_its_seed(run, llm):
    config = GenerateConfig(max_tokens=12, temperature=1, ignore_eos=True)
    rows = run([{"prompt": "a"}] * 3, config)
    assert [row["text"] for row in rows] == [
        llm.generate("a", config, seed=row["seed"])[0].text for row in rows
    ]
    config.seed = 1
    assert len({row["text"] for row in rows + run([{"prompt": "a"}] * 3, config, overwrite=True)}) == 6


def test_rows_of_an_openai_batch_file(run, llm):
    def row(url, **body):
        return {"custom_id": url, "method": "POST", "url": url, "body": body}

    chat, listed, refused = run(
        [
            row("/v1/chat/completions", model="a", messages=HELLO, seed=1),
            row("/v1/completions", prompt=["a", "b"], temperature=0),
            row("/v1/embeddings", input="a"),
        ]
    )
    answer = ChatCompletion.model_validate(chat["response"]["body"], strict=True)
    assert (
        answer.choices[0].message.content == llm.chat(HELLO, SHORT, adapter="a", temperature=1, seed=1).text
    )
    choices = listed["response"]["body"]["choices"]
    assert [choice["text"] for choice in choices] == [out.text for out in llm.generate(["a", "b"], SHORT)]
    assert (refused["custom_id"], refused["error"]["param"]) == ("/v1/embeddings", "url")


def test_a_bad_row_gets_an_error_and_the_job_goes_on(run, monkeypatch):
    for module in (source, worker):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 5000)
    bad = {
        '{"prompt": "cut': "not valid JSON",
        '"bare"': "JSON object",
        "{}": "prompt or messages",
        '{"prompt": "caf\udce9"}': "UTF-8",
        '{"prompt": "\\ud800", "id": "\\ud800"}': "surrogate",
        '{"prompt": "a", "id": NaN}': "NaN",
        '{"prompt": "a", "max_token": 1}': "did you mean max_tokens",
        '{"prompt": "a", "label": 1}': "--keep",
        '{"prompt": "a", "adapter": "c"}': "does not exist",
        '{"prompt": "a", "json_schema": {"not": {}}}': "cannot be enforced",
        json.dumps({"prompt": "x" * 1025}): "1025 tokens",
        json.dumps({"prompt": "x" * 12000}): "longer than",
        "[" * 200: "deeper",
    }
    first, *errors, last = run([{"prompt": "a"}, "", *bad, {"prompt": "a"}])
    assert first["text"] == last["text"]
    for line, (row, words) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert row["error"]["message"].startswith(f"line {line}: ") and words in row["error"]["message"]
    assert (run.summary.rows, run.summary.errors) == (len(bad) + 2, len(bad))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n \n")]
)
def test_files_as_people_save_them(run, tmp_path, encoding, newline):
    rows = [{"prompt": "é\u2028社", "id": "\x85\x1b"}, {"messages": HELLO}]
    path = tmp_path / "saved.jsonl"
    path.write_bytes(newline.join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))
    assert run(path, output="other.jsonl") == run(rows)


def test_the_schedule_changes_no_byte(run, tmp_path, monkeypatch):
    run(mixed_rows(60))
    monkeypatch.setattr(coordinator, "_WINDOW_BATCHES", 1)
    monkeypatch.setattr(coordinator, "_ROUND_SECONDS", 0.001)
    run(
        mixed_rows(60), output="other.jsonl", limits=SchedulerLimits(max_running=3), draft="lookup", threads=1
    )
    assert (tmp_path / "other.jsonl").read_bytes() == (tmp_path / "out.jsonl").read_bytes()


def test_any_prefix_is_completed_to_the_same_bytes(run, tmp_path):
    run(mixed_rows(12))
    output = tmp_path / "out.jsonl"
    whole = output.read_bytes()
    second = whole.index(b"\n") + 1
    cuts = [0, 5, second - 1, second, second + 1, len(whole) // 2, len(whole) - 1, len(whole)]
    for start in [*(whole[:cut] for cut in cuts), whole[:second] + bytes(100)]:
        output.write_bytes(start)
        run(mixed_rows(12))
        assert output.read_bytes() == whole
        assert (run.summary.resumed, run.summary.errors) == (start.count(b"\n"), 2)
    assert len(run(mixed_rows(15))) == 15 and output.read_bytes().startswith(whole)


def test_another_jobs_output_is_never_touched(run, folder, tmp_path):
    rows, output = mixed_rows(4), tmp_path / "out.jsonl"
    run(rows)
    whole = output.read_bytes()
    run(rows, model=shutil.copytree(folder, tmp_path / "moved"))
    for words, attempt in [
        ("line 2 of the input", lambda: run([rows[0], rows[2]])),
        ("more rows", lambda: run(rows[:2])),
        ("other settings", lambda: run(rows, GenerateConfig(max_tokens=9))),
        ("other settings", lambda: run(rows, weights="int8")),
        ("another model", lambda: run(rows, model=make_model(tmp_path / "moved", seed=1))),
    ]:
        with pytest.raises(OverwriteError, match=words):
            attempt()
        assert output.read_bytes() == whole
    newer = whole.replace(b'"version": 1', b'"version": 2')
    for words, content in [
        ("line 1", b"notes"),
        ("line 1", b'{"a": 1}\n'),
        ("line 5", whole * 2),
        ("version 2", newer),
    ]:
        output.write_bytes(content)
        with pytest.raises(OverwriteError, match=words):
            run(rows)
        assert output.read_bytes() == content
    run(rows, overwrite=True)
    assert output.read_bytes() == whole


def test_mistakes_in_the_job_stop_it_before_anything_is_written(run, tmp_path):
    row = {"prompt": "a"}
    for kind, words, attempt in [
        (OverwriteError, "would overwrite the input", lambda: run([row], output="in.jsonl", overwrite=True)),
        (FileNotFoundError, "does not exist", lambda: run(tmp_path / "absent")),
        (FormatError, "no rows", lambda: run([""])),
        (FormatError, "not valid JSON", lambda: run([json.dumps([row], indent=2)[:-1]])),
        (BudwoodError, "top_p", lambda: run([row], GenerateConfig(top_p=2))),
        (BudwoodError, "no adapter", lambda: run([row], adapter="c")),
    ]:
        with pytest.raises(kind, match=words):
            attempt()
    assert not (tmp_path / "out.jsonl").exists()


def test_two_jobs_cannot_share_an_output(run, tmp_path):
    with (tmp_path / "out.jsonl").open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(StateError, match="another job"):
            run([{"prompt": "a"}], overwrite=True)


def test_the_command_survives_kill_9_and_needs_no_extra(run, arguments, tmp_path):
    run(mixed_rows(600, tokens=40))
    whole, output = (tmp_path / "out.jsonl").read_bytes(), tmp_path / "killed.jsonl"
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, *arguments, "--output", output]
    with subprocess.Popen([*command, "--max-running=1"], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size))
        process.kill()
    assert 0 < output.stat().st_size < len(whole)
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert output.read_bytes() == whole
    assert result.stdout == "" and "in the output already" in result.stderr and "row 600/600" in result.stderr


def test_the_command_works_between_pipes(run, arguments, tmp_path):
    run(mixed_rows(5))
    command = [sys.executable, "-m", "budwood", *arguments[:-1], "/dev/stdin", "--output", "/dev/stdout"]
    result = subprocess.run(
        command, input=(tmp_path / "in.jsonl").read_bytes(), capture_output=True, timeout=120
    )
    assert result.stdout == (tmp_path / "out.jsonl").read_bytes()


@pytest.mark.compare
def test_ranks_share_the_rows_and_write_the_same_bytes(run, arguments, tmp_path):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        pytest.skip("there is no mpiexec")
    run(mixed_rows(100))
    whole, output = (tmp_path / "out.jsonl").read_bytes(), tmp_path / "ranks.jsonl"
    output.write_bytes(whole[: len(whole) // 10])  # begun by one process
    counting = (
        "import os; from budwood.cli import main; from budwood.server.batch.worker import Worker;"
        "add = Worker.add; Worker.add = lambda *given: (os.write(1, b'%d ' % os.getpid()), add(*given));"
        "main()"
    )
    command = [
        mpiexec,
        "-n",
        "3",
        sys.executable,
        "-c",
        counting,
        *arguments,
        "--max-running=4",
        "--output",
        output,
    ]
    takers = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.split()
    assert output.read_bytes() == whole
    assert len(set(takers)) == 3 and len(takers) == 100 - whole[: len(whole) // 10].count(b"\n")
