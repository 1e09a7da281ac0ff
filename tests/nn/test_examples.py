"""The two examples run, and learn."""

import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_classifier(monkeypatch, capsys):
    output = run("classifier.py", [], monkeypatch, capsys)
    assert float(re.search(r"([\d.]+)%", output)[1]) > 97


def test_char_gpt_recites_what_it_learned(monkeypatch, capsys, tmp_path):
    line = "a shoot is grafted onto a rootstock. "
    (tmp_path / "text.txt").write_text(line * 20)
    arguments = [
        "--text",
        str(tmp_path / "text.txt"),
        "--steps",
        "150",
        "--out",
        str(tmp_path / "model.safetensors"),
    ]
    assert line in run("char_gpt.py", arguments, monkeypatch, capsys)
