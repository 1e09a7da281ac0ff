"""Stopping, failing and resuming lose nothing."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from budwood import io
from budwood.errors import FormatError, OverwriteError, StateError, UnsupportedError, WriteError
from budwood.models import CausalLM
from budwood.training import FinetuneConfig, finetune
from budwood.training.artifacts.checkpoint import Checkpoint
from budwood.training.artifacts.folder import RunFolder
from support.tiny_models import make_adapter, make_model
from support.training_runs import (
    QUIET,
    adapter_bytes,
    losses,
    make_rows,
    read_metrics,
    start,
    timeless_metrics,
    wait_for_step,
)

SETTINGS = QUIET | {"steps": 10, "dropout": 0.1, "lr": 0.01, "warmup": 2, "save_every": 4, "eval_every": 4}


@pytest.fixture(scope="module")
def unbroken(model, data, tmp_path_factory):
    return finetune(model, data, tmp_path_factory.mktemp("unbroken"), **SETTINGS).path


@pytest.fixture
def halfway(model, data, tmp_path):
    result = finetune(model, data, tmp_path / "out", stop_after=5, **SETTINGS)
    assert (result.steps, result.finished) == (5, False)
    return result.path


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(folder, expected):
    assert contents(folder).keys() == contents(expected).keys()
    assert adapter_bytes(folder) == adapter_bytes(expected)
    assert adapter_bytes(folder / "best") == adapter_bytes(expected / "best")
    assert timeless_metrics(folder) == timeless_metrics(expected)


def saved_step(folder):
    return Checkpoint(folder / "checkpoint.safetensors").state.step


def test_five_steps_and_five_more_are_ten(model, data, halfway, unbroken):
    with (halfway / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "loss": 1.0}\n{"step": 7, "lo')
    for _ in range(2):  # resuming a finished run changes nothing
        assert finetune(model, data, halfway, resume=True, **SETTINGS).finished
        assert_same_run(halfway, unbroken)


@pytest.mark.parametrize("kind", [{"full": True}, {"dora": True, "weights": "int8", "weight_decay": 0.1}])
def test_a_run_at_a_constant_rate_can_be_lengthened(model, data, tmp_path, kind):
    settings = QUIET | kind | {"schedule": "constant", "keep_best": False}
    finetune(model, data, tmp_path / "a", steps=6, **settings)
    finetune(model, data, tmp_path / "b", steps=3, **settings)
    finetune(model, data, tmp_path / "b", steps=6, resume=True, **settings)
    name = "model.safetensors" if "full" in kind else "adapter_model.safetensors"
    assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


KILLER = """
import itertools, os, signal, sys
from budwood.training import finetune

def die_at_rename(count):
    renames, real = itertools.count(), os.replace
    def rename(*paths):
        if next(renames) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        real(*paths)
    os.replace = os.rename = rename

for count in itertools.count():
    if os.fork() == 0:
        die_at_rename(count)
        finetune(sys.argv[1], sys.argv[2], f"{sys.argv[3]}/{count}", **eval(sys.argv[4]))
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def test_kill_9_before_any_rename_resumes_to_the_same_bytes(model, data, unbroken, tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, model, data, tmp_path, repr(SETTINGS)], check=True)
    assert len(list(tmp_path.iterdir())) > 10
    for folder in tmp_path.iterdir():
        finetune(model, data, folder, resume=True, **SETTINGS)
        assert_same_run(folder, unbroken)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize(
    ("call", "step"), [(1, 0), (2, 0), (4, 2), (6, 4)], ids=["baseline", "first", "between", "validating"]
)
def test_a_signal_saves_a_checkpoint(
    model, data, unbroken, tmp_path, monkeypatch, number, ending, call, step
):
    calls, loss, handler = [], CausalLM.loss, signal.getsignal(number)

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(number)
        return loss(*arguments)

    monkeypatch.setattr(CausalLM, "loss", interrupted)
    with pytest.raises(ending):
        finetune(model, data, tmp_path, **SETTINGS)
    assert (saved_step(tmp_path), signal.getsignal(number)) == (step, handler)
    finetune(model, data, tmp_path, resume=True, **SETTINGS)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_exits_cleanly_on_a_signal(model, data, tmp_path, number):
    process = start("finetune", "--model", model, "--data", data, "--out", tmp_path, "--steps", 10**6)
    wait_for_step(process, tmp_path, 3)
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert "--resume" in errors
    assert "Traceback" not in errors
    assert saved_step(tmp_path) == len(read_metrics(tmp_path))


def test_a_full_disk_leaves_the_last_checkpoint(model, data, halfway, unbroken, monkeypatch):
    checkpoint, sync = (halfway / "checkpoint.safetensors").read_bytes(), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > len(checkpoint) / 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(WriteError, match=r"disk is full.*checkpoint of step 5 is intact"):
            finetune(model, data, halfway, resume=True, **SETTINGS)
    assert (halfway / "checkpoint.safetensors").read_bytes() == checkpoint
    finetune(model, data, halfway, resume=True, **SETTINGS)
    assert_same_run(halfway, unbroken)


@pytest.mark.parametrize("steps", [6, 10], ids=["in the last step", "earlier"])
def test_divergence_leaves_the_last_good_checkpoint(model, data, halfway, steps):
    before, adapter = (halfway / "checkpoint.safetensors").read_bytes(), adapter_bytes(halfway)
    changes = {"lr": 1e38, "save_every": 1, "steps": steps}
    with pytest.raises(StateError, match=r"not finite.*step 5 is intact.*lower --lr"):
        finetune(model, data / "train.jsonl", halfway, resume=True, allow_changes=True, **SETTINGS | changes)
    assert (halfway / "checkpoint.safetensors").read_bytes() == before
    assert adapter_bytes(halfway) == adapter


def test_resuming_as_another_run_is_refused_unless_asked_for(model, data, halfway, tmp_path):
    before = contents(halfway)
    arguments = {"model": model, "data": data, "out": halfway, "resume": True} | SETTINGS
    for change, message in [
        ({"lr": 0.02}, r"--lr 0.01 \(now 0.02\)"),
        ({"steps": 11}, "--steps 10"),
        ({"shuffle": False}, "--shuffle on"),
        ({"alpha": 3}, "--alpha 16"),
        ({"target_modules": "q_proj"}, "other target modules"),
        ({"data": make_rows(14, seed=9), "valid": data}, "other training data"),
        ({"model": make_model(tmp_path / "other", seed=1)}, "other model"),
        ({"rank": 2, "allow_changes": True}, "cannot change within a run"),
        ({"steps": 3, "allow_changes": True}, "raise --steps"),
    ]:
        with pytest.raises(StateError, match=message):
            finetune(**arguments | change)
    assert contents(halfway) == before
    assert finetune(**arguments | {"data": make_rows(3), "batch_size": 1, "allow_changes": True}).steps == 10


def test_the_model_and_the_data_may_move(model, data, halfway, unbroken, tmp_path):
    moved = [shutil.copytree(folder, tmp_path / folder.name) for folder in (model, data)]
    finetune(*moved, halfway, resume=True, **SETTINGS)
    assert adapter_bytes(halfway)[0] == adapter_bytes(unbroken)[0]


def test_a_checkpoint_that_cannot_be_trusted_is_refused(model, data, halfway):
    path = halfway / "checkpoint.safetensors"
    good = path.read_bytes()
    for content, error, message in [
        (good[:-10], FormatError, "cannot be resumed"),
        (good[:-1] + bytes([good[-1] ^ 1]), FormatError, "does not match its hash"),
        (good.replace(b'"version":"2"', b'"version":"3"'), UnsupportedError, "format version '3'"),
    ]:
        path.write_bytes(content)
        with pytest.raises(error, match=message):
            finetune(model, data, halfway, resume=True, **SETTINGS)
    path.write_bytes(good)
    assert io.open_tensors(path).metadata["version"] == "2"


def test_an_adapter_leaves_a_config_file_of_the_users_own(model, data, tmp_path):
    (tmp_path / "config.json").write_text('{"mine": true}')
    with pytest.raises(OverwriteError, match=r"config\.json"):
        finetune(model, data, tmp_path, full=True, steps=1, **QUIET)
    finetune(model, data, tmp_path, steps=1, **QUIET)
    finetune(model, data, tmp_path, steps=1, overwrite=True, **QUIET)
    assert (tmp_path / "config.json").read_text() == '{"mine": true}'


def test_earlier_work_is_replaced_only_when_asked(model, data, halfway, unbroken, tmp_path):
    foreign = make_adapter(tmp_path / "foreign", model)
    for folder, settings, message in [
        (halfway, {}, "go on with --resume"),
        (unbroken, {}, "already holds a result"),
        (foreign, {"resume": True}, "no checkpoint"),
        (foreign, {"overwrite": True, "adapter": foreign}, "would change the input"),
        (halfway, {"overwrite": True, "adapter": halfway / "best"}, "would change the input"),
        (model, {"overwrite": True}, "would change the input"),
    ]:
        before = contents(folder)
        with pytest.raises(OverwriteError, match=message):
            finetune(model, data, folder, **SETTINGS | settings)
        assert contents(folder) == before

    (halfway / "notes.txt").write_text("mine")
    before = contents(halfway)
    with pytest.raises(FormatError):
        finetune(model, [{"prompt": "no completion"}], halfway, overwrite=True, **SETTINGS)
    assert contents(halfway) == before
    finetune(model, make_rows(4), halfway, overwrite=True, steps=1, **QUIET)
    assert (len(losses(halfway)), (halfway / "best").exists(), (halfway / "notes.txt").exists()) == (
        1,
        False,
        True,
    )


def test_two_runs_cannot_share_a_folder(model, data, halfway):
    with RunFolder(halfway, FinetuneConfig()).locked(), pytest.raises(StateError, match="another run"):
        finetune(model, data, halfway, resume=True, **SETTINGS)
