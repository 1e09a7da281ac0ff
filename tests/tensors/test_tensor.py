"""Tensors on their own: values against NumPy, sharing, conversions, and mistakes."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

import budwood as bw
from budwood import errors
from support.gradients import assert_close

A = np.random.default_rng(0).standard_normal((3, 4, 19)).astype(np.float32)


@pytest.mark.parametrize(
    "code",
    [
        "x + x[0, :, :1] * 2 - x / 3",
        "m.exp(x) + m.tanh(x) + m.sqrt(abs(x)) + m.sin(x) + m.log1p(x * x)",
        "m.where(x > 0, x, x[0])",
        "(x // 0.5) + x % 0.75",
        "x.sum((0, 2)) + x.mean()",
        "m.amax(x, 1)",
        "x.argmin(2)",
        "x.cumsum(1)",
        "x @ x[0].T",
        "x[:, 1::2, None, -3:].reshape(2, -1)",
        "x[[0, 2], :, [1, -1]]",
        "x[x > 1]",
        "m.stack([x, -x], 1)",
        "m.tril(x, 1).clip(-1, 1)",
        "m.einsum('abc,adc->bd', x, x)",
    ],
)
def test_values_match_numpy(code):
    assert_close(eval(code, {"m": bw, "x": bw.tensor(A)}), eval(code, {"m": np, "x": A}))


def test_tensor_copies_and_narrows_while_from_numpy_shares():
    array = np.arange(6.0).reshape(2, 3)
    copied, shared, exact = bw.tensor(array), bw.from_numpy(array.T), bw.tensor(array, dtype=bw.float64)
    array[0, 1] = 9
    assert (copied.dtype, shared.dtype, exact.dtype) == (bw.float32, bw.float64, bw.float64)
    assert (copied[0, 1].item(), shared[1, 0].item(), exact[0, 1].item()) == (1, 9, 1)
    for back in (shared.numpy(), np.asarray(shared), np.from_dlpack(shared), np.asarray(memoryview(shared))):
        assert np.shares_memory(back, array)
        assert back.strides == array.T.strides


def test_awkward_arrays_are_read_correctly():
    frozen = A.copy()
    frozen.flags.writeable = False
    misaligned = np.frombuffer(bytearray(b"\0" + A.tobytes()), np.float32, offset=1).reshape(A.shape)
    for array in (
        A[::-1],
        A.astype(">f4"),
        frozen,
        misaligned,
        np.broadcast_to(A[0], A.shape),
        A[:0],
        A[0, 0, 0, ...],
    ):
        np.testing.assert_array_equal((bw.from_numpy(array) * 1).numpy(), array)
    bw.from_numpy(frozen).zero_()
    assert frozen.any()


def test_shared_memory_lives_as_long_as_either_side():
    array = np.ones(5, np.float32)
    alive = weakref.ref(array)
    view = bw.from_numpy(array)[1:]
    exported = bw.full((1000,), 7.0).numpy()
    del array
    bw.zeros(1000)
    assert alive() is not None
    assert (exported == 7).all()
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_extended_floats_cross_as_ml_dtypes(name):
    array = A.astype(getattr(ml_dtypes, name))
    x = bw.from_numpy(array)
    assert x.dtype.name == name
    assert x.numpy().dtype == np.asarray(x).dtype == array.dtype
    assert x.tolist() == array.astype(np.float32).tolist() == bw.tensor(A).to(x.dtype).tolist()


def test_views_share_and_copies_do_not():
    x = bw.zeros(4, 6)
    for view in (x[1:], x.T, x.view(-1), x.unsqueeze(0), x.detach(), x.data, x.split(2)[0], x.diagonal()):
        view.fill_(1)
        assert x.any()
        x.zero_()
    for other in (
        x.clone(),
        x[[0]],
        x.T.contiguous(),
        x.flip(0),
        x.repeat(1, 1),
        x.to(copy=True),
        bw.tensor(x),
    ):
        other.fill_(1)
        assert not x.any()
    assert x.contiguous() is x.float() is x.to("cpu") is x


def test_overlapping_writes_read_the_old_values():
    x = bw.arange(100)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(99)]
    square = bw.arange(4.0).view(2, 2)
    assert square.copy_(square.T).tolist() == [[0, 2], [1, 3]]


def test_numpy_operands_give_tensors():
    x = bw.ones(3)
    for result in (
        np.float32(2) * x,
        x * np.int64(2),
        np.full(3, 2.0) * x,
        x + np.ones(3),
        bw.add(x, np.float16(1)),
    ):
        assert isinstance(result, bw.Tensor)
        assert result.tolist() == [2, 2, 2]
    assert x[np.int64(1)].shape == ()
    assert (x == "text") is False


def test_python_protocols():
    x = bw.tensor([[1, 2], [3, 4]])
    assert [row.tolist() for row in x] == [[1, 2], [3, 4]]
    assert (len(x), 3 in x, 5 in x, "abc"[x[0, 0]], float(x[1, 1]), bool(x[0, 0])) == (
        2,
        True,
        False,
        "b",
        4.0,
        True,
    )
    assert f"{bw.tensor(0.125):.2f} {x[0, 1]}" == "0.12 2"
    assert {x: "found"}[x] == "found"
    assert (x.size(), x.size(-1), x.stride(), x.numel(), x.nbytes, x.dim()) == ((2, 2), 2, (2, 1), 4, 32, 2)
    assert bw.tensor(2**62 + 1).item() == 2**62 + 1


def test_repr():
    x = bw.tensor([1.5, 2.0], requires_grad=True)
    assert repr(x) == "tensor([1.5, 2. ], requires_grad=True)"
    assert repr(x * 2) == "tensor([3., 4.], grad_fn=<mul>)"
    assert repr(bw.ones(2, 1, dtype=bw.bfloat16)) == "tensor([[1.],\n        [1.]], dtype=bfloat16)"
    assert repr(bw.zeros(0, 3)) == "tensor([], size=(0, 3))"
    assert len(repr(bw.zeros(1000, 1000))) < 400


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", [bw.float32, bw.bfloat16, bw.int64, bw.bool])
def test_copying_and_pickling(duplicate, dtype):
    x = bw.tensor(A).to(dtype).mT.requires_grad_(dtype.is_floating_point)
    twin = duplicate(x)
    assert (twin.dtype, twin.requires_grad, twin.tolist()) == (dtype, x.requires_grad, x.tolist())
    assert twin.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("code", "name", "shapes"),
    [
        ("x + y", "add", None),
        ("x < y", "lt", None),
        ("x @ y", "matmul", None),
        ("bw.cat([x, y])", "cat", None),
        ("bw.stack([x, y])", "stack", None),
        ("bw.where(x > 0, x, y)", "where", None),
        ("x.masked_fill(y > 0, 1)", "masked_fill", None),
        ("x.copy_(y)", "copy_", None),
        ("x[y > 0]", "mask", None),
        ("x.reshape(4, 5)", "reshape", None),
        ("x.expand(4, 5)", "expand", None),
        ("x.gather(0, y.long())", "gather", None),
        ("bw.einsum('ij,jk', x, y)", "einsum", None),
        ("F.linear(x, y)", "linear", None),
        ("F.mse_loss(x, y)", "mse_loss", None),
        ("F.cross_entropy(x, y.long())", "cross_entropy", None),
        ("F.layer_norm(x, (4, 5))", "layer_norm", None),
        ("x[0].add_(x)", "add_", ["(3,)", "(2, 3)"]),
    ],
)
def test_a_shape_mistake_names_the_operation_and_both_shapes(code, name, shapes):
    with pytest.raises(errors.ShapeError) as caught:
        eval(code, {"bw": bw, "F": bw.nn.functional, "x": bw.zeros(2, 3), "y": bw.zeros(4, 5)})
    message = str(caught.value)
    assert all(part in message for part in (name, *(shapes or ["(2, 3)", "(4, 5)"])))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        *(
            (code, IndexError)
            for code in ("x[2]", "x[0, 0, 0]", "x[[0, 2]]", "x[[0, 0], [0, 3]]", "x[:, [-4]]", "x.sum(2)")
        ),
        *(
            (code, IndexError)
            for code in ("x.topk(4)", "x.gather(1, bw.tensor([[3]]))", "x.scatter(1, bw.tensor([[-1]]), 1)")
        ),
        *(
            (code, IndexError)
            for code in (
                "F.embedding(bw.tensor([2]), x)",
                "F.cross_entropy(x, bw.tensor([0, 3]))",
                "x.permute(0, 2)",
            )
        ),
        *(
            (code, ValueError)
            for code in ("x[::-1]", "bool(x)", "x.item()", "x.T.view(6)", "bw.zeros(-1)", "x.permute(0, 0)")
        ),
        *(
            (code, ValueError)
            for code in (
                "bw.tensor([[1], [1, 2]])",
                "x.to('cuda')",
                "x[:0].amax()",
                "x.split(0)",
                "x.reshape(-1, -1)",
            )
        ),
        *(
            (code, ValueError)
            for code in ("bw.arange(0, 1, 0)", "bw.cat([])", "bw.set_num_threads(0)", "x.long() // 0")
        ),
        *(
            (code, TypeError)
            for code in ("x[0.5]", "x[x]", "x.long().mean()", "x.long().add_(0.5)", "x.double() + 1", "x & x")
        ),
        *(
            (code, TypeError)
            for code in (
                "bw.tensor(['a'])",
                "bw.zeros(2.5)",
                "bw.zeros(2, dtype='f4')",
                "bw.zeros(2, grad=True)",
            )
        ),
        *(
            (code, TypeError)
            for code in ("len(x.sum())", "bw.where(x, x, x)", "bw.add(x, None)", "bw.cat([x, 1])")
        ),
        ("x.long().requires_grad_()", Exception),
        ("bw.empty(2**45)", MemoryError),
        ("bw.zeros(2**40, 2**40)", MemoryError),
        ("bw.ones(1).expand(2**45) + 1", MemoryError),
    ],
)
def test_bad_input_is_one_of_our_errors(code, error):
    with pytest.raises(error) as caught:
        eval(code, {"bw": bw, "F": bw.nn.functional, "x": bw.zeros(2, 3)})
    assert isinstance(caught.value, bw.BudwoodError)


def test_results_do_not_depend_on_the_number_of_threads():
    x = bw.randn(300, 700)
    previous, results = bw.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            bw.set_num_threads(count)
            results.append([y.numpy().tobytes() for y in (x.sum(), x.sum(0), x @ x.T, x.softmax(1))])
    finally:
        bw.set_num_threads(previous)
    assert results[0] == results[1] == results[2]


FORK = """
import os, budwood as bw
bw.set_num_threads(2)
x = bw.ones(400, 400)
assert (x @ x).amin() == 400
if (child := os.fork()) == 0:
    os._exit(0 if (x @ x).amin() == 400 else 1)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_can_compute():
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=60)
