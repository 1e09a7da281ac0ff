"""Where the tape could go wrong without a sound: aliases, threads, partial passes and extreme values."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import budwood as bw
from budwood import nn
from budwood.errors import AutogradError, DTypeError

FRESH = {
    "zeros": lambda: bw.zeros(2, 2),
    "matmul": lambda: bw.ones(2, 2) @ bw.ones(2, 2),
    "sum": lambda: bw.ones(3, 2, 2).sum(0),
    "copying reshape": lambda: bw.ones(2, 2).T.reshape(4).reshape(2, 2),
    "packed embedding": lambda: nn.Embedding(3, 2).pack()(bw.tensor([0, 1])),
}


@pytest.mark.parametrize("make", FRESH.values(), ids=FRESH)
def test_an_older_view_of_any_result_goes_stale(make):
    result = make()
    view = result.T
    result += bw.ones(2, 2, requires_grad=True)
    with pytest.raises(AutogradError, match="changed in place"):
        view.sum()


def test_threads_that_share_a_leaf_lose_no_gradient():
    weight = bw.zeros(1 << 18, requires_grad=True)  # large enough for kernels to release the GIL
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: weight.sum().backward(), range(600)))
    assert (weight.grad.min().item(), weight.grad.max().item()) == (600, 600)


def test_grad_leaves_the_graph_below_its_inputs_alone():
    weight = bw.ones(2, requires_grad=True)
    hidden = weight * 2
    (gradient,) = bw.autograd.grad((hidden * hidden).sum(), hidden)
    hidden.backward(gradient)
    assert weight.grad.tolist() == [8, 8]


def test_grad_reaches_inputs_at_several_depths():
    weight = bw.ones(2, requires_grad=True)
    first = weight * 2
    second = first * 3
    loss = (second * first).sum()
    for inputs, expected in (((second, first), [2, 12]), ((second, weight), [2, 24])):
        found = bw.autograd.grad(loss, inputs, retain_graph=True)
        assert [gradient[0].item() for gradient in found] == expected


@pytest.mark.parametrize("level", [bw.finfo().min, 1e20])
def test_equal_logits_are_uniform_however_large(level):
    logits = bw.full((1, 4), level, requires_grad=True)
    assert nn.functional.cross_entropy(logits, bw.tensor([0])).item() == pytest.approx(math.log(4))
    chosen = logits.log_softmax(-1)[0, 0]
    chosen.backward()
    assert chosen.item() == pytest.approx(-math.log(4))
    assert logits.grad[0].tolist() == pytest.approx([0.75, -0.25, -0.25, -0.25])


@pytest.mark.parametrize("operation", [lambda x: x > 1, lambda x: x // 2, bw.max, bw.argmax, bw.argsort])
def test_uint64_is_refused_where_int64_would_misread_it(operation):
    with pytest.raises(DTypeError, match="uint64"):
        operation(bw.from_numpy(np.array([2**64 - 1, 1], np.uint64)))


def test_nested_launches_work_after_a_subinterpreter_has_existed():
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    script = f"""
import budwood as bw, {name} as interpreters
x = bw.ones(8, 128, 128)
interpreters.destroy(interpreters.create())
print((x @ x).sum().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(result.stdout) == 8 * 128**3
