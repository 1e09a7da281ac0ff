"""What the commands say on a narrow terminal, under a cap on memory, and under a foreign launcher."""

import os
import subprocess
import sys

import pytest

from support.tiny_models import make_model
from support.training_runs import write_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=16)


def run(*arguments, setup="", **variables):
    command = [sys.executable, "-c", f"{setup}\nfrom budwood.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


def test_a_dry_run_prints_escapes_where_stdout_is_ascii(model, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "果", "completion": "b"}])
    result = run("finetune", "--model", model, "--data", rows, "--dry-run", PYTHONIOENCODING="ascii")
    assert (result.returncode, "\\u679c" in result.stdout) == (0, True)


def test_too_little_memory_names_the_option_that_helps(model):
    setup = (
        "import resource, budwood.generation; used = int(open('/proc/self/statm').read().split()[0]) * 4096\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + (700 << 20),) * 2)"
    )
    arguments = ("generate", "a", "--model", model, "--max-tokens", 1, "--threads", 1)
    refused = run(*arguments, setup=setup, RAYON_NUM_THREADS="1").stderr
    assert "reserving 1,024 MiB" in refused and "--kv-memory" in refused
    assert run(*arguments, "--kv-memory", 16, setup=setup, RAYON_NUM_THREADS="1").returncode == 0


def test_a_later_rank_never_runs_the_whole_job_alone(model, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a pear"}])
    result = run(
        "eval", "--model", model, "--data", rows, setup="import sys; sys.modules['mpi4py'] = None", PMI_ID="1"
    )
    assert (result.returncode, "`mpi` extra" in result.stderr) == (1, True)
