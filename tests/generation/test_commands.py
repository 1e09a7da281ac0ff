"""`budwood generate`, `chat`, `bench` and `info`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import budwood as bw
from budwood.cli import answering
from budwood.cli.app import app
from support.tiny_models import make_model


def run(*arguments, typed=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)


def user(text):
    return {"role": "user", "content": text}


def printed(result):
    return result.stdout_bytes.decode()


def test_generate_applies_the_template_and_ends_with_the_speed(llm, folder, adapters):
    options = ["--adapter", adapters["a"], "--max-tokens", 9, "--temperature", 1, "--seed", 4, "--top-k", 50]
    result = run("generate", "hi", "--model", folder, "--system", "Be brief.", "--draft", "lookup", *options)
    messages = [{"role": "system", "content": "Be brief."}, user("hi")]
    expected = llm.chat(messages, adapter="a", max_tokens=9, temperature=1, seed=4, top_k=50)
    assert printed(result) == expected.text + "\n"
    assert re.search(r"answer: 9 tokens, cut at the length limit, [\d.]+ tokens/s\n$", result.stderr)


def test_generate_continues_plain_text_when_asked_or_when_there_is_no_template(llm, folder, tmp_path):
    expected = llm.generate("hi", max_tokens=9)[0].text + "\n"
    base = make_model(tmp_path, chat_template=None)
    assert printed(run("generate", "hi", "-m", folder, "--max-tokens", 9, "--raw")) == expected
    assert printed(run("generate", "hi", "-m", base, "--max-tokens", 9)) == expected
    with pytest.raises(bw.errors.UnsupportedError, match="no chat template"):
        run("chat", "-m", base)


def test_generate_reads_the_prompt_from_a_pipe_and_a_schema_in_utf16(folder, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum":\r\n["Äpfel"]}', encoding="utf-16")
    command = [sys.executable, "-m", "budwood", "generate", "-", "-m", folder, "--json-schema", schema]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}  # a pipe gets UTF-8 all the same
    done = subprocess.run(command, input=b"Which fruit?\n", capture_output=True, check=True, env=environment)
    assert json.loads(done.stdout) == "Äpfel"


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    update = bw.Update(0, 0, "a\x1b[2J\n", [1], completion="done")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    answering.print_answer([update], [])
    assert capsys.readouterr().out == "a\\x1b[2J\n\n"


def test_chat_remembers_resets_and_leaves(llm, folder):
    result = run(
        "chat", "-m", folder, "--max-tokens", 6, typed="one\n\ntwo\\\nlines\n/reset\none\n/exit\nunread\n"
    )
    first = llm.chat([user("one")], max_tokens=6).text
    history = [user("one"), {"role": "assistant", "content": first}, user("two\nlines")]
    assert printed(result) == f"{first}\n{llm.chat(history, max_tokens=6).text}\n{first}\n"


def test_chat_says_when_it_forgets_and_survives_a_message_that_is_too_long(folder):
    result = run("chat", "-m", folder, "--max-tokens", 2, typed=f"{'x' * 600}\n{'y' * 2000}\n{'z' * 600}\n")
    notes = result.stderr.splitlines()
    assert re.match(r"error: the prompt has 20\d\d tokens.*1024", notes[1])
    assert notes[2] == "[the context is full: forgetting 1 of 1 exchanges]"
    assert (len(notes), result.exit_code) == (4, 0)


def test_ctrl_c_stops_only_the_current_answer(llm, folder, monkeypatch):
    forward_step, passes = bw.models.CausalLM.forward_step, []

    def interrupt_the_fourth_pass(*arguments):
        passes.append(None)
        if len(passes) == 4:
            signal.raise_signal(signal.SIGINT)
        return forward_step(*arguments)

    first = "".join(update.text for update in list(llm.stream([user("one")], max_tokens=9))[:3])
    second = llm.chat([user("one"), {"role": "assistant", "content": first}, user("two")], max_tokens=9).text
    monkeypatch.setattr(bw.models.CausalLM, "forward_step", interrupt_the_fourth_pass)
    result = run("chat", "-m", folder, "--max-tokens", 9, typed="one\ntwo\n")
    assert (printed(result), result.exit_code) == (f"{first}\n{second}\n", 0)
    assert result.stderr.startswith("[stopped")


def test_bench_runs_the_workloads_that_it_reports(folder, monkeypatch):
    forward_step, passes = bw.models.CausalLM.forward_step, []

    def count_tokens(model, batch, cache):
        passes.append(len(batch))
        return forward_step(model, batch, cache)

    monkeypatch.setattr(bw.models.CausalLM, "forward_step", count_tokens)
    sizes = ["--prompt-tokens", 40, "--requests", 3, "--context", 7, "--new-tokens", 5, "--runs", 1]
    figures = json.loads(run("bench", "-m", folder, "--json", *sizes).stdout)
    assert passes[-7:] == [40, 21, 3, 3, 3, 3, 3]
    assert min(figures["prefill"], figures["decode"]) > 0
    assert "tokens/s  (3 x 5 tokens after 7)" in run("bench", "-m", folder, *sizes).stdout


def test_bench_sweeps_the_threads(folder):
    before, sizes = bw.get_num_threads(), ("--prompt-tokens", 8, "--new-tokens", 2, "--runs", 1)
    bw.set_num_threads(6)
    try:
        figures = json.loads(
            run("bench", "-m", folder, "--sweep", "--compute", "fast", "--json", *sizes).stdout
        )
        table = run("bench", "-m", folder, "--sweep", "--threads", 2, *sizes).stdout
        assert bw.get_num_threads() == 6
    finally:
        bw.set_num_threads(before)
    assert [row["threads"] for row in figures["sweep"]] == [1, 2, 4, 6]
    assert (figures["compute"], figures["decode"]) == ("fast", figures["sweep"][-1]["decode"])
    assert re.search(r"^ +1 +[\d.]+ +100% +[\d.]+ +100%\n +2 .*\n\Z", table, re.MULTILINE)


def test_bench_names_a_workload_beyond_the_context(folder):
    with pytest.raises(bw.errors.InvalidArgumentError, match="2001 tokens, and the model has 1024"):
        run("bench", "-m", folder, "--prompt-tokens", 2000)


def test_info_shows_the_widest_instruction_set_unless_told_otherwise():
    facts = json.loads(run("info", "--json").stdout)
    proven = [name for name in facts["available_instruction_sets"] if name not in ("avx_vnni", "avx512_bf16")]
    assert facts["instruction_set"] == (os.getenv("BUDWOOD_ISA") or proven[-1])
    assert re.search(rf"^threads +{bw.get_num_threads()}$", run("info").stdout, re.MULTILINE)


def test_chat_forgets_at_the_limit_that_it_is_given(folder):
    result = run("chat", "-m", folder, "--max-tokens", 2, "--max-length", 100, typed=f"{'x' * 50}\n" * 2)
    assert "forgetting 1 of 1" in result.stderr and "error" not in result.stderr


def test_raw_refuses_whatever_needs_the_chat_template(folder):
    for option in ("--system", "--prompt-template", "--chat-template-kwargs"):
        with pytest.raises(bw.errors.InvalidArgumentError, match=f"{option} needs the chat template"):
            run("generate", "hi", "-m", folder, "--raw", option, "a={b}")
