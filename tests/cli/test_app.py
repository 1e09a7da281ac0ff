"""What a run of the command imports, and how it ends."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from budwood.cli import answering
from budwood.cli.app import app
from release.surface import subcommands
from support.tiny_models import make_model
from support.training_runs import write_rows


def invoke(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False, color=True)


def test_generate_imports_only_what_it_needs(tmp_path):
    words = ["generate", "a", "--model", make_model(tmp_path), "--max-tokens", "1"]
    code = "import atexit, sys, budwood.cli; atexit.register(lambda: print(*sys.modules)); budwood.cli.main()"
    imported = set(subprocess.check_output([sys.executable, "-c", code, *words], text=True).split())
    unwanted = {"pydantic", "rich", *(f"budwood.cli.{name}" for name in subcommands(app))}
    assert imported & unwanted == {"budwood.cli.generate"}


def test_a_file_that_a_reward_left_open_is_flushed(tmp_path):
    (tmp_path / "own.py").write_text(
        "log = open('log', 'w')\n"
        "def score(completions, **_):\n    log.write('kept')\n    return [0.0] * len(completions)"
    )
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}])
    words = [
        "eval",
        "-m",
        make_model(tmp_path / "m"),
        "--data",
        rows,
        "--objective",
        "grpo",
        "--max-tokens",
        "1",
    ]
    subprocess.run(
        [sys.executable, "-m", "budwood", *words, "--reward", "own.py:score"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "log").read_text().startswith("kept")


def test_ctrl_c_ends_quietly_in_status_130(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(answering, "load", interrupt)
    result = invoke("generate", "a", "--model", "m")
    assert (result.exit_code, result.output) == (130, "")


@pytest.mark.parametrize("line", ["{}", "--{}", "info {}", "info --{}", "lora {}", "bench -m m --runs {}"])
def test_a_usage_error_shows_the_users_words_as_text(line):
    result = invoke(*line.format("a\x1b[2Jb").split())
    assert (result.exit_code, "a\\x1b[2Jb" in result.stderr) == (2, True)


def test_nan_is_in_no_range():
    assert invoke("generate", "a", "--model", "m", "--top-p", "nan").exit_code == 2


def test_a_mistyped_command_gets_a_suggestion():
    assert "'generate'" in invoke("genrate").stderr
    assert "'merge'" in invoke("lora", "merg").stderr


def test_help_lists_each_group_under_its_heading():
    lines = invoke("generate", "--help").stdout.splitlines()
    assert lines[lines.index("Limits:") + 1].startswith("  --max-length")
    assert lines.count("How the model runs:") == 1
