"""The examples run, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("name", ["conv_classifier.py", "char_lstm.py", "transformer_encoder.py"])
def test_the_loss_falls(name, monkeypatch, capsys):
    first, *_, last = map(
        float, re.findall(r"loss (\S+) in", run(name, ["--steps", "12"], monkeypatch, capsys))
    )
    assert last < 0.95 * first


@pytest.mark.compare
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("program", range(3))
def test_pytorch_gives_the_same_losses(program):
    pytest.importorskip("torch")
    benchmark = runpy.run_path(str(EXAMPLES.parent / "benchmarks" / "everyday_programs.py"))
    (file, model, options), weights = benchmark["PROGRAMS"][program], {}
    ours, theirs = (
        benchmark["run"](library, file, model, [*options, "--steps", "4"], weights)[0]
        for library in ("budwood", "torch")
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
