"""`budwood finetune` and `budwood eval`."""

import dataclasses
import json
import os
import pty

from click.testing import CliRunner

from budwood.cli import finetune as finetune_command
from budwood.cli.app import app
from budwood.training import FinetuneConfig, evaluate, finetune
from budwood.training.config import RECIPES
from release.surface import option_default
from support.training_runs import QUIET, adapter_bytes, start


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_every_setting_is_a_flag_with_the_same_default():
    flags = {option.name: option_default(option) for option in finetune_command.command.params}
    defaults = {field.name: field.default for field in dataclasses.fields(FinetuneConfig)}
    assert {name: flags[name] for name in defaults} == defaults


def test_defaults_follow_the_objective():
    config = FinetuneConfig()
    assert (config.batch_size, config.peak_lr) == (4, 5e-4)
    assert (
        FinetuneConfig.from_keywords(config, {"objective": "embed"}).batch_size == RECIPES["embed"].batch_size
    )
    assert FinetuneConfig.from_keywords(FinetuneConfig(batch_size=3), {"objective": "embed"}).batch_size == 3


def test_the_commands_do_what_the_functions_do(model, data, tmp_path):
    flags = "--rank 2 --alpha 8 --lr 1e-3 --batch-size 2 --steps 3 --schedule linear --warmup 0 --no-shuffle"
    flags += (
        " --seed 5 --save-every 2 --resume --no-plot --target-modules q_proj --target-modules v_proj,o_proj"
    )
    result = invoke("finetune", "--model", model, "--data", data, "--out", tmp_path / "a", *flags.split())
    assert "tokens/s" in result.stderr
    assert result.stdout.endswith(f"Saved in {tmp_path / 'a'}\n")
    settings = {"rank": 2, "alpha": 8, "lr": 1e-3, "batch_size": 2, "steps": 3, "shuffle": False, "seed": 5}
    finetune(model, data, tmp_path / "b", target_modules=["q_proj", "v_proj", "o_proj"], **settings, **QUIET)
    assert adapter_bytes(tmp_path / "a") == adapter_bytes(tmp_path / "b")

    result = invoke(
        "eval", "--model", model, "--adapter", tmp_path / "a", "--data", data, "--exact-match", "--json"
    )
    expected = evaluate(model, data / "test.jsonl", adapter=tmp_path / "a", exact_match=True)
    assert json.loads(result.stdout) == expected.to_dict()
    assert {"loss", "perplexity", "tokens", "exact_match"} <= expected.to_dict().keys()


def test_a_dry_run_writes_nothing(model, data, tmp_path):
    result = invoke("finetune", "--model", model, "--data", data, "--out", tmp_path / "out", "--dry-run")
    assert "train.jsonl, line 1" in result.stdout
    assert "valid: 5 rows: 0 cut" in result.stdout
    assert not (tmp_path / "out").exists()


def test_a_malformed_row_is_a_short_message(model, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"text": "a"}\n{"text": \n')
    process = start("finetune", "--model", model, "--data", path, "--out", tmp_path / "out")
    output, errors = process.communicate()
    assert (process.returncode, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith(f"error: {path}, line 2: ")


def test_a_terminal_gets_a_bar(model, data, tmp_path, monkeypatch):
    master, slave = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with open(slave, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr("sys.stderr", terminal)
        finetune(model, data / "train.jsonl", tmp_path, steps=1, plot=False)
        shown = os.read(master, 1 << 16).decode()
    os.close(master)
    assert all(part in shown for part in ("step 1/1", "━", "loss ", "tokens/s", "left"))
