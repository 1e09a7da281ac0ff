"""From a spreadsheet to a judged, served model, with what was trained being what is served."""

import csv
import json
import shutil
from datetime import date

import pytest
from click.testing import CliRunner

import budwood as bw
from budwood.cli.app import app
from budwood.errors import BudwoodError, StateError
from budwood.server import run_batch
from budwood.training import finetuning, preview_data
from budwood.training.answers import macro_f1
from support.serving import serving
from support.tiny_models import CHAT_TEMPLATE, END_ID, make_model, make_tokenizer
from support.training_runs import QUIET, adapter_bytes, make_rows, read_metrics

TEMPLATE = "{{ style }}" + CHAT_TEMPLATE
PROMPTING = {
    "system": "Route it",
    "prompt_template": "Ticket: {text}",
    "chat_template_kwargs": {"style": "!"},
}
PROMPT = (
    "!<|im_start|>system\nRoute it<|im_end|>\n<|im_start|>user\nTicket: "
    "aaa<|im_end|>\n<|im_start|>assistant\n"
)
TICKETS = "Text;Category\r\n" + "".join(
    f"{letter * count};{letter.upper()}\r\n" for letter in "abc" for count in range(2, 10)
)


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("router")
    (root / "tickets.csv").write_bytes(TICKETS.encode("utf-16"))
    base = make_model(root / "base", chat_template=TEMPLATE)
    settings = {"completion_column": "category", "valid_fraction": 0.25, "steps": 30, "lr": 0.01} | PROMPTING
    bw.finetune(base, root / "tickets.csv", root / "router", **settings, **QUIET)
    return root


def test_every_way_in_builds_the_prompt_of_training(root, tmp_path):
    router, message = root / "router", [{"role": "user", "content": "aaa"}]
    llm = bw.LLM(router)
    expected = llm.tokenizer.encode(PROMPT)
    assert preview_data(router, [{"text": "aaa", "category": "A"}]).pieces[0] == (PROMPT, False)
    named = bw.LLM(root / "base", adapters={"r": router})
    answer = llm.chat(message, max_tokens=3)
    assert answer.prompt_token_ids == expected
    assert named.chat(message, adapter="r", max_tokens=3) == answer
    assert named.encode_chat(message) != expected
    assert invoke("generate", "aaa", "--model", router, "--max-tokens", 3) == f"{answer.text}\n"
    with serving(named) as server:
        assert server.request("/tokenize", {"model": "r", "messages": message}).json["tokens"] == expected
    bw.lora.bake(router, root / "base", tmp_path / "baked")
    assert bw.LLM(tmp_path / "baked").encode_chat(message) == expected
    told = bw.LLM(router, system="", prompt_template="", chat_template_kwargs={"style": ""})
    assert told.encode_chat(message) == named.encode_chat(message)


def test_a_batch_job_reads_the_columns_of_training(root, tmp_path):
    output, choices = tmp_path / "out.jsonl", root / "router/budwood_labels.txt"
    options = ["--input", root / "tickets.csv", "--output", output, "--choices-file", choices, "--strict"]
    invoke(
        "batch",
        "--model",
        root / "router",
        *options,
        "--keep",
        "category",
        "--keep",
        "text",
        "--temperature",
        0,
    )
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    conversations = [[{"role": "user", "content": row["kept"]["text"]}] for row in rows]
    answers = bw.LLM(root / "router").chat(conversations, choices=list("ABC"))
    assert [row["text"] for row in rows] == [answer.text for answer in answers]
    assert [row["kept"]["category"] for row in rows] == sorted("ABC" * 8)


def test_eval_judges_labels_beside_the_base(root, tmp_path):
    options = [
        "--model",
        root / "router",
        "--data",
        root / "tickets.csv",
        "--predictions",
        tmp_path / "p.csv",
    ]
    options += ["--choice", "A", "--choice", "B", "--choice", "C", "--compare-base"]
    report = json.loads(invoke("eval", *options, "--json"))
    with (tmp_path / "p.csv").open() as file:
        rows = list(csv.DictReader(file))
    for figures, column in ((report, "prediction"), (report["base"], "base_prediction")):
        right = sum(row[column] == row["Category"] for row in rows)
        assert figures["accuracy"] == right / 24
        assert sum(confusion["rows"] for confusion in figures["confusions"]) == 24 - right
    assert report["loss"] < report["base"]["loss"]
    assert "macro F1" in invoke("eval", *options)


def test_macro_f1_by_hand():
    pairs = [("a", "a"), ("a", "b"), ("b", "b"), ("b", "invented"), ("c", "b")]
    assert macro_f1(pairs, "abcd") == pytest.approx((2 / 3 + 2 / 5 + 0) / 3)


def test_a_moved_adapter_has_its_tokenizer_and_card(root, tmp_path):
    moved = shutil.copytree(root / "router", tmp_path / "moved")
    assert bw.models.load_tokenizer(moved).render_chat([{"role": "user", "content": "aaa"}]) == PROMPT
    assert '"Route it"' in (moved / "README.md").read_text()


def test_a_stopped_run_leaves_an_adapter_and_a_plot_but_spares_the_users_readme(model, data, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    result = bw.finetune(model, data, tmp_path, steps=9, stop_after=2, **QUIET | {"plot": True})
    assert not result.finished
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert bw.evaluate(tmp_path, data, progress=False).loss < bw.evaluate(model, data, progress=False).loss
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_run_that_was_fitted_to_a_time_resumes_and_repeats(model, data, tmp_path):
    bw.finetune(model, data, tmp_path / "a", max_minutes=0.005, steps=10**6, stop_after=1, **QUIET)
    steps = bw.finetune(model, data, tmp_path / "a", max_minutes=9, steps=10**6, resume=True, **QUIET).steps
    assert len(read_metrics(tmp_path / "a")) == steps < 10**6
    bw.finetune(model, data, tmp_path / "b", steps=steps, **QUIET)
    assert adapter_bytes(tmp_path / "a") == adapter_bytes(tmp_path / "b")


def test_a_run_keeps_its_date_and_notices_other_tokens(tmp_path, monkeypatch):
    model = make_model(tmp_path / "m", chat_template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    rows, settings = make_rows(8), {"steps": 4} | QUIET
    bw.finetune(model, rows, tmp_path / "unbroken", **settings)
    bw.finetune(model, rows, tmp_path / "broken", stop_after=2, **settings)
    monkeypatch.setattr(finetuning, "date", type("Tomorrow", (), {"today": lambda: date(2099, 1, 1)}))
    with pytest.raises(StateError, match="--system"):
        bw.finetune(model, rows, tmp_path / "broken", resume=True, system="New", **settings)
    bw.finetune(model, rows, tmp_path / "broken", resume=True, **settings)
    bw.finetune(model, rows, tmp_path / "later", **settings)
    assert (
        adapter_bytes(tmp_path / "later")
        != adapter_bytes(tmp_path / "unbroken")
        == adapter_bytes(tmp_path / "broken")
    )


def test_a_dry_run_checks_the_layers(model, data):
    with pytest.raises(BudwoodError, match="no layer called 'nothing'"):
        preview_data(model, data, target_modules="nothing")


def test_the_commands_name_their_version_and_describe_themselves_whole():
    assert invoke("--version") == f"budwood {bw.__version__}\n"
    assert (
        "..."
        not in invoke("--help").partition("Commands")[2] + invoke("lora", "--help").partition("Commands")[2]
    )


def test_eval_can_take_an_even_share_of_the_rows(model):
    rows = make_rows(9)
    assert bw.evaluate(model, rows, max_rows=3, progress=False) == bw.evaluate(
        model, rows[::3], progress=False
    )


def test_an_edited_adapter_is_still_prompted_as_it_was_tuned(root, tmp_path):
    router, message = root / "router", [{"role": "user", "content": "aaa"}]
    bw.lora.resize(router, tmp_path / "resized", rank=2)
    bw.lora.convert(router, tmp_path / "converted")
    bw.lora.merge([router, tmp_path / "resized"], tmp_path / "merged")
    for name in ("resized", "converted", "merged"):
        assert bw.LLM(tmp_path / name).tokenizer.render_chat(message) == PROMPT
    (tmp_path / "resized/budwood_prompt.json").unlink()
    assert "different prompts" in str(bw.lora.merge([router, tmp_path / "resized"], tmp_path / "mixed"))


def test_a_saved_model_names_the_end_of_a_turn_for_other_programs(data, tmp_path):
    base = make_model(tmp_path / "base", eos_token_id=0, generation={"eos_token_id": 0, "top_k": 7})
    make_tokenizer(base, eos_token="<|endoftext|>")
    bw.finetune(base, data, tmp_path / "full", full=True, steps=1, **QUIET)
    bw.finetune(base, data, tmp_path / "adapter", steps=1, **QUIET)
    bw.lora.bake(tmp_path / "adapter", base, tmp_path / "baked")
    for name in ("full", "baked"):
        saved = json.loads((tmp_path / name / "generation_config.json").read_text())
        assert (saved["eos_token_id"], saved["top_k"]) == ([0, END_ID], 7)


def test_an_empty_system_prompt_is_sent_where_there_is_none_to_remove(root):
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "a" * 9000}]
    tokens = bw.LLM(root / "base", system="").encode_chat(messages[1:])
    assert tokens == bw.models.load_tokenizer(root / "base").encode_chat(messages)


def test_predictions_spare_the_model(root):
    with pytest.raises(BudwoodError, match="would overwrite"):
        bw.evaluate(root / "router", root / "tickets.csv", predictions=root / "router/adapter_config.json")


def test_a_batch_job_warns_of_prompts_that_miss_the_template_of_training(model, data, tmp_path):
    result = bw.finetune(model, data, tmp_path / "a\nb", steps=1, **QUIET)
    assert str(result).endswith(r"a\nb")
    (tmp_path / "in").write_text('{"prompt": "a", "max_tokens": 1}')
    with pytest.warns(UserWarning, match="--prompt-column prompt"):
        run_batch(result.path, tmp_path / "in", tmp_path / "out")
