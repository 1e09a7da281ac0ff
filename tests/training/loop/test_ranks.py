"""Jobs of several ranks, under a real mpiexec."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from budwood import _core
from budwood.training import evaluate, finetune
from support.training_runs import QUIET, adapter_bytes, losses, read_metrics, start

pytestmark = pytest.mark.compare
pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
if MPIEXEC is None:
    pytest.skip("there is no mpiexec", allow_module_level=True)

SETTINGS = {"steps": 8, "dropout": 0.1, "lr": 0.01, "save_every": 2, "eval_every": 4}
FLAGS = [part for name, value in SETTINGS.items() for part in (f"--{name.replace('_', '-')}", value)]


def run(ranks, *arguments):
    process = start(*arguments, launcher=(MPIEXEC, "-n", ranks))
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output


def run_script(script, *arguments):
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.fixture(scope="module")
def on_two(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    assert (
        run(2, "finetune", "--model", model, "--data", data, "--out", out, "--no-plot", *FLAGS).count("Saved")
        == 1
    )
    return out


def test_ranks_match_one_process(model, data, on_two, tmp_path):
    alone = finetune(model, data, tmp_path / "one", **SETTINGS, **QUIET)
    # An epoch's last step has two rows, so the third rank goes without.
    run(3, "finetune", "--model", model, "--data", data, "--out", tmp_path / "three", "--no-plot", *FLAGS)
    for folder in (on_two, tmp_path / "three"):
        assert losses(folder) == pytest.approx(losses(alone.path), abs=1e-4)
        assert [record["tokens"] for record in read_metrics(folder)] == [r["tokens"] for r in alone.metrics]
        assert read_metrics(folder)[-1]["valid_loss"] == pytest.approx(alone.valid_loss, abs=1e-4)


def test_eval_prints_one_result(model, data):
    output = run(2, "eval", "--model", model, "--data", data, "--json", "--exact-match")
    assert json.loads(output) == pytest.approx(evaluate(model, data, exact_match=True).to_dict(), rel=1e-5)


FAILING = """
import os, signal, sys
from budwood.training import finetune
from budwood.training.loop.trainer import Trainer

accumulate = Trainer.accumulate
def failing(self, step, number):
    if number == 7 and self._ranks.rank == 1:
        if sys.argv[5] == "raise":
            raise MemoryError("one rank failed")
        os.kill(os.getpid(), getattr(signal, sys.argv[5]))
    return accumulate(self, step, number)
Trainer.accumulate = failing
finetune(*sys.argv[1:4], **eval(sys.argv[4]))
"""


@pytest.mark.parametrize(("failure", "saved"), [("raise", 4), ("SIGKILL", 4), ("SIGTERM", 6)])
def test_one_rank_ends_the_job_and_it_resumes(model, data, on_two, tmp_path, failure, saved):
    job = run_script(FAILING, model, data, tmp_path, SETTINGS | QUIET, failure)
    assert job.returncode != 0
    assert ("one rank failed" in job.stderr) == (failure == "raise")
    process = start(
        *("finetune", "--model", model, "--data", data, "--out", tmp_path, "--no-plot", "--resume", *FLAGS),
        launcher=(MPIEXEC, "-n", 2),
    )
    assert f"resuming after step {saved}" in process.communicate(timeout=120)[1]
    assert adapter_bytes(tmp_path) == adapter_bytes(on_two)


def test_ranks_on_one_machine_divide_its_cpus():
    script = """
from budwood.mpi import join_ranks
with join_ranks() as ranks:
    threads = ranks.all_gather((ranks.threads(), ranks.threads(5)))
    if ranks.is_first:
        print(threads)
"""
    assert run_script(script).stdout == f"{[(max(1, _core.usable_cpus() // 2), 5)] * 2}\n"


def test_a_launcher_that_gives_only_a_rank_makes_one_job():
    script = (
        "import os; from mpi4py import MPI; os.environ['PMIX_RANK'] = os.environ.pop('PMI_RANK'); "
        "del os.environ['PMI_SIZE']; from budwood.mpi import join_ranks\n"
        "with join_ranks() as ranks: print(ranks.size, end='')"
    )
    assert run_script(script).stdout == "22"
