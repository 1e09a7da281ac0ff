"""Threads, instruction sets and recordings."""

import os
import subprocess
import sys

import numpy as np
import pytest

import budwood as bw
from budwood import _core

ALL = _core.usable_cpus("/no/cgroups/here")


def python(code, **environment):
    command = [
        sys.executable,
        "-c",
        f"import os, numpy as np, budwood as bw\nfrom budwood import _core\n{code}",
    ]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "200000 100000"}, min(ALL, 2)),
        ({"cpu.max": "max 100000"}, ALL),
        ({"cpu.max": "max 100000", "pod/cpu.max": "100000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/old/cpu.cfs_quota_us": "100000", "cpu/old/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ALL),
    ],
)
def test_threads_stay_within_a_cgroup_quota(tmp_path, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "4:cpu,cpuacct:/old\n0::/pod/app"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _core.usable_cpus(str(tmp_path)) == cpus


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")
def test_threads_stay_within_the_affinity_mask():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(bw.get_num_threads())"
    assert python(code, BUDWOOD_NUM_THREADS="").stdout == "1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this topology")
def test_smt_siblings_count_as_one_core(tmp_path):
    for place, cpu in enumerate(sorted(os.sched_getaffinity(0))):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{place & ~1}-{place | 1}\n")
    assert _core.usable_cpus(str(tmp_path)) == (ALL + 1) // 2


def test_many_threads_all_get_tasks_and_change_no_bit():
    code = """
weight = _core.PackedWeight(bw.randn(576, 1536), "int8")
for compute in ("precise", "fast"):
    for x in (bw.randn(1, 1536), bw.randn(400, 1536)):
        def product():
            return _core.linear(x, weight.with_compute(compute), None).numpy()
        bw.set_num_threads(1)
        alone = product()
        for threads in (70, 16):
            bw.set_num_threads(threads)
            assert np.array_equal(product(), alone)
        width, tasks = _core.trace_launches(product)[-1]
        assert width == 16 and len(tasks) >= (16 if len(x) == 1 else 100), (width, len(tasks))
"""
    assert python(code).stderr == ""


def test_a_product_completes_in_a_forked_child():
    code = """
x = bw.ones(400, 400)
x @ x
if (child := os.fork()) == 0:
    os._exit(int((x @ x).sum().item() != 400**3))
print(os.waitpid(child, 0)[1])
"""
    assert python(code, BUDWOOD_NUM_THREADS="3").stdout == "0\n"


def test_the_interpreter_exits_cleanly_under_a_busy_daemon_thread():
    code = """
import threading
x, started = bw.ones(300, 300), threading.Event()
def work():
    while True:
        x @ x
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    result = python(code)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("isa", _core.available_isas())
def test_each_instruction_set_can_be_chosen(isa):
    code = """
a = np.random.default_rng(0).standard_normal((50, 70), "f")
np.testing.assert_allclose((bw.tensor(a) @ bw.tensor(a.T)).numpy(), a @ a.T, atol=1e-4)
print(_core.isa())
"""
    assert python(code, BUDWOOD_ISA=isa).stdout == f"{isa}\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"BUDWOOD_ISA": "sse9"}, "BUDWOOD_ISA is 'sse9', but this CPU runs only: portable"),
        ({"BUDWOOD_NUM_THREADS": "many"}, "BUDWOOD_NUM_THREADS must be a whole number, not 'many'"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    assert python(
        "from budwood.cli import main; import sys; sys.argv[1:] = ['info']; main()", **setting
    ).stderr.startswith(f"error: {message}")


def test_the_callers_denormal_mode_is_restored():
    bw.ones(200, 200) @ bw.ones(200, 200)
    assert np.float32(1e-38) / np.float32(16) > 0


def test_a_recording_replays_on_another_batch():
    table, first = bw.randn(9, 4), _core.Batch([[1]])
    recording = _core.Recording(lambda: _core.embed_tokens(table, first, 0) * 2)
    np.testing.assert_array_equal(recording.replay(_core.Batch([[3, 8]]), None), table.numpy()[[3, 8]] * 2)


@pytest.mark.parametrize("step", [lambda x: x.cumsum(-1) + 1, lambda x: x.add_(1), lambda x: x + bw.ones(4)])
def test_a_recording_that_missed_a_step_refuses_to_replay(step):
    table, batch = bw.randn(9, 4), _core.Batch([[1]])
    recording = _core.Recording(lambda: step(_core.embed_tokens(table, batch, 0)))
    assert not recording.complete
    with pytest.raises(bw.errors.StateError, match="incomplete"):
        recording.replay(batch, None)
