"""What every objective keeps: dry runs, evaluation, plots, quantised bases, resuming and MPI."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import budwood as bw
from budwood.errors import InvalidArgumentError, StateError
from budwood.training import evaluate, finetune, preview_data
from budwood.training.artifacts.checkpoint import Checkpoint
from support.objective_runs import CASES, objective_case
from support.training_runs import (
    QUIET,
    adapter_bytes,
    assert_tensors_close,
    first_gradients,
    losses,
    read_metrics,
    timeless_metrics,
    write_rows,
)

RUN = {"steps": 7, "save_every": 2, "eval_every": 4, "dropout": 0.1}
SCRIPT = """
import json, os, signal, sys
from budwood.training import finetune
from budwood.training.loop.trainer import Trainer

update, updates = Trainer.update, []
def dying(self, lr):
    updates.append(lr)
    if len(updates) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    update(self, lr)
Trainer.update = dying
finetune(**json.loads(sys.argv[1]))
"""


@pytest.fixture(scope="module", params=CASES)
def case(request, model, teacher, tmp_path_factory):
    """The arguments of a run, and the folder that it wrote."""
    folder = tmp_path_factory.mktemp("case")
    train, valid, settings = objective_case(request.param, teacher)
    write_rows(folder / "data" / "train.jsonl", train)
    write_rows(folder / "data" / "valid.jsonl", valid)
    arguments = {"model": str(model), "data": str(folder / "data")} | settings | RUN
    return arguments, finetune(out=folder / "out", **arguments).path


def in_process(arguments, out, die_at=0, launcher=()):
    command = [
        *launcher,
        sys.executable,
        "-c",
        SCRIPT,
        json.dumps(arguments | {"out": str(out)}),
        str(die_at),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def two_ranks():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return mpiexec or pytest.skip("there is no mpiexec"), "-n", "2"


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def test_kill_9_resumes_to_the_same_bytes(case, tmp_path):
    arguments, unbroken = case
    assert in_process(arguments, tmp_path, die_at=6).returncode == -9
    finetune(out=tmp_path, resume=True, **arguments | {"threads": 2})
    assert adapter_bytes(tmp_path) == adapter_bytes(unbroken)
    assert adapter_bytes(tmp_path / "best") == adapter_bytes(unbroken / "best")
    assert timeless_metrics(tmp_path) == timeless_metrics(unbroken)
    assert [p.read_bytes() for p in tmp_path.glob("samples*")] == [
        p.read_bytes() for p in unbroken.glob("samples*")
    ]


@pytest.mark.parametrize("kind", [{"full": True}, {"weights": "int8", "dora": True, "checkpointing": True}])
def test_other_ways_to_train_resume_alike(case, kind, tmp_path):
    arguments = case[0] | kind | {"dropout": 0, "steps": 4, "lr": 1e-3}
    finetune(out=tmp_path / "a", **arguments)
    finetune(out=tmp_path / "b", stop_after=2, **arguments)
    finetune(out=tmp_path / "b", resume=True, **arguments)
    name = "model.safetensors" if "full" in kind else "adapter_model.safetensors"
    assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert all(record["grad_norm"] > 0 for record in read_metrics(tmp_path / "a"))


def test_resuming_notices_another_setting(case, tmp_path):
    shutil.copytree(case[1], tmp_path / "out")
    with pytest.raises(StateError, match=r"--beta .* \(now 0.5\)"):
        finetune(out=tmp_path / "out", resume=True, **case[0] | {"beta": 0.5})


def test_eval_agrees_with_the_last_validation(case, tmp_path):
    arguments, out = case
    settings = without(arguments, *RUN, "plot", "lr", "model", "num_generations")
    result = evaluate(out, **settings, compare_base=True, predictions=tmp_path / "answers.jsonl")
    last = read_metrics(out)[-1]
    assert result.loss == pytest.approx(last["valid_loss"], abs=1e-4)
    assert result.base.loss != result.loss
    if name := {"dpo": "reward_accuracy", "grpo": "reward"}.get(arguments["objective"]):
        assert result.to_dict()[name] == pytest.approx(last[f"valid_{name}"])
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 3


def test_the_result_is_plotted_and_opens(case, tmp_path):
    pytest.importorskip("matplotlib")
    result = finetune(out=tmp_path, **case[0] | {"plot": True, "steps": 1})
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert result.metrics[0].keys() >= {"step", "loss", "tokens", "seconds", "lr", "grad_norm", "epoch"}
    assert bw.LLM(tmp_path).generate("Shout", max_tokens=2, ignore_eos=True)[0].token_ids


def test_a_dry_run_reads_no_weights(case, monkeypatch):
    monkeypatch.setattr("budwood.training.objectives.base.load_model", None)
    monkeypatch.setattr("budwood.training.objectives.policy.load_model", None)
    text = str(preview_data(**without(case[0], "progress")))
    assert "Shout" in text
    assert "train: 10 rows" in text


def test_a_trained_head_has_the_gradient_of_a_frozen_one(case, model, tmp_path, monkeypatch):
    """With B = 0 on the head, the two ways of chunking the logits must give the other layers one gradient."""
    arguments = case[0] | {"steps": 1, "clip": 0, "dropout": 0}
    finetune(out=tmp_path / "whole", target_modules="q_proj", **arguments)
    monkeypatch.setattr("budwood.training.objectives.policy.LOGIT_CHUNK_BYTES", 4096)
    expected = {name: x for name, x in first_gradients(tmp_path / "whole").items() if "lora_B" in name}
    for targets in ("q_proj", "q_proj,lm_head"):
        found = first_gradients(finetune(out=tmp_path / targets, target_modules=targets, **arguments).path)
        assert_tensors_close({name: found[name] for name in expected}, expected, 1e-4)


@pytest.mark.compare
def test_two_ranks_match_one_process(case, tmp_path):
    job = in_process(case[0], tmp_path, launcher=two_ranks())
    assert job.returncode == 0, job.stderr
    assert losses(tmp_path) == pytest.approx(losses(case[1]), abs=1e-4)
    assert read_metrics(tmp_path)[-1]["valid_loss"] == pytest.approx(
        read_metrics(case[1])[-1]["valid_loss"], abs=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.1}, "sft has no such setting; leave out --beta"),
        ({"objective": "dpo", "teacher": "x"}, "leave out --teacher"),
        ({"objective": "dpo", "beta": 0}, "beta must be above 0"),
        ({"objective": "grpo"}, "needs a --reward"),
        ({"objective": "grpo", "reward": "regex:a", "num_generations": 1}, "num_generations must be"),
        ({"objective": "grpo", "reward": "regex:a", "temperature": 0}, "temperature must be above 0"),
        ({"objective": "grpo", "reward": "regex:a", "reward_weights": [1, 2]}, "one number for each"),
        ({"objective": "distill"}, "needs a --teacher"),
        ({"objective": "distill", "teacher": "x", "beta": 2}, "forward KL"),
        ({"objective": "distill", "teacher": "x", "on_policy": False, "max_tokens": 3}, "samples nothing"),
    ],
)
def test_settings_that_do_not_fit_are_refused(model, data, settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        preview_data(model, data, **settings)


@pytest.mark.compare
def test_a_reward_that_fails_on_one_rank_leaves_the_checkpoint(model, tmp_path):
    (tmp_path / "reward.py").write_text("def invert(n):\n    return [1 / each for each in n]\n")
    rows = [{"prompt": "?", "n": n} for n in (3, 2, 1, 0)]
    arguments = {
        "model": str(model),
        "data": rows,
        "objective": "grpo",
        "reward": f"{tmp_path}/reward.py:invert",
    }
    arguments |= QUIET | {"batch_size": 2, "shuffle": False, "max_tokens": 2}
    job = in_process(arguments, tmp_path / "out", launcher=two_ranks())
    assert "index 3: the reward invert raised ZeroDivisionError" in job.stderr
    assert Checkpoint(tmp_path / "out" / "checkpoint.safetensors").state.step == 1
