"""`budwood lora`, as a user types it."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from budwood.cli import lora as cli
from support.adapters import Q, model_folder, normal, peft_folder


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peft_folder(tmp_path / "all/a", {Q: (normal(0, 6, 2), normal(1, 2, 4))})
    peft_folder(tmp_path / "all/zero", {Q: (0 * normal(0, 6, 2), normal(1, 2, 4))})
    for seed, name in enumerate(("base", "tuned")):
        model_folder(tmp_path / name, {f"{Q}.weight": normal(seed, 6, 4)})


def run(line):
    return CliRunner().invoke(cli.command, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "status", "words", "field"),
    [
        ("inspect all/a --full --html page.html", 0, "Llama-like", "recommendations"),
        ("inspect all", 0, "2 adapters", "adapters"),
        ("check all/a --base base", 0, "1 of 1 matched", "base"),
        ("check all/zero", 1, "all-zero", "problems"),
        ("check all", 1, "all/a: ok", "adapters"),
        ("check base/config.json", 1, "FAILED", "problems"),
        ("check tuned", 1, "no adapter", "problems"),
        ("diff all/a all/a", 0, "1.0000", "similarity"),
        ("convert all/a --to kohya -o out --overwrite", 0, "(kohya)", "output"),
        ("resize all/a --rank 1 -o out --overwrite", 0, "Relative error", "error"),
        ("merge all/a all/zero --weights -1,0.5 -o out --overwrite", 0, "40 parameters", "output"),
        ("bake all/a --base base -o out --overwrite", 0, "Rounding", "rounding_error"),
        ("extract base tuned --energy 0.9 -o out --overwrite", 0, "Relative error", "error"),
        ("strip all/a -o out --overwrite", 0, "untouched", "removed"),
    ],
)
def test_every_command_speaks_text_and_json(line, status, words, field):
    text, data = run(line), run(f"{line} --json")
    assert (text.exit_code, data.exit_code) == (status, status)
    assert words in text.stdout
    assert field in json.loads(data.stdout)
    assert "Example: budwood lora" in run(f"{line.split()[0]} --help").stdout


def test_json_is_the_same_each_time_and_progress_stays_out_of_it(monkeypatch):
    quiet = run("inspect all/a --json")
    monkeypatch.setattr(cli, "_QUIET_SECONDS", 0)
    slow = run("inspect all/a --json")
    assert slow.stdout == quiet.stdout
    assert "Measuring 0/1" in slow.stderr


def test_a_mistake_is_a_short_message():
    line = [sys.executable, "-m", "budwood", "lora", "resize", "all/a", "--energy", "99", "-o", "out"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: the energy is a share above 0 and at most 1, such as 0.99, not 99.0\n"
