"""Every operation's value, type and gradient, over random shapes, strides, broadcasts and empty tensors."""

import numpy as np
import pytest

import budwood as bw
from support.gradients import assert_close, gradients
from support.op_cases import CASES, case

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]

# Sizes around the vector widths, so that kernels meet their tails.
TRIALS = [(2, 3, 4), (1, 2, 5), (1, 3, 8, 17), (2, 7, 16, 33), (3, 5, 9)]


def laid_out(array, trial):
    """The same values in fresh memory: row-major, column-major, or every other element of a larger block."""
    if trial % 3 == 0 or not array.ndim:
        return array.copy()
    if trial % 3 == 1:
        return array.copy(order="F")
    spaced = np.zeros([2 * size + 1 for size in array.shape], array.dtype)[(slice(1, None, 2),) * array.ndim]
    spaced[...] = array
    return spaced


def outcome(library, case, arrays, trial):
    tensors = {name: library.from_numpy(laid_out(array, trial)) for name, array in arrays.items()}
    leaves = [x.requires_grad_() for x in tensors.values() if x.dtype.is_floating_point]
    outputs = case.run(library, tensors)
    return outputs, gradients(library, outputs, leaves)


def compare(case, arrays, trial, theirs=None):
    their_outputs, their_gradients = theirs or outcome(torch, case, arrays, trial)
    outputs, our_gradients = outcome(bw, case, arrays, trial)
    assert [y.dtype.name for y in outputs] == [str(y.dtype).removeprefix("torch.") for y in their_outputs]
    for actual, expected in zip([*outputs, *our_gradients], [*their_outputs, *their_gradients], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_operation(case):
    for trial, sizes in enumerate(TRIALS):
        compare(case, case.arrays(trial, sizes), trial)
    for trial in range(4):
        arrays = case.arrays(trial, (2, 3), empty=True)
        try:
            theirs = outcome(torch, case, arrays, trial)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue  # the operation has no meaning for this empty tensor
        compare(case, arrays, trial, theirs)


LARGE = [
    case("(x + y, (x * y).tanh(), x > y, m.where(x > 0, x, y))", "ab", "b"),
    case("(x.sum(), x.sum(0), x.mean(1), x.amax(0), x.softmax(0), x.log_softmax(1), x.cumsum(0))", "ab"),
    case("(x @ y, F.linear(x, y.T, y[0]))", "ab", "bc"),
    case(
        "(F.cross_entropy(x, y), F.mse_loss(x, x.flip(0)), F.layer_norm(x, x.shape[1:], x[0], x[1]))",
        "ab",
        "@b:a",
    ),
    case("(F.embedding(y, x), x[y], m.cat([x, x], 1), x.T.contiguous())", "ab", "@a:c"),
]


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_operation_large_enough_for_threads(case):
    for trial in range(3):
        compare(case, case.arrays(trial, (257, 384, 601)), trial)


SPECIAL = [
    0.0,
    -0.0,
    0.5,
    1.0,
    -1.0,
    2.5,
    -3.0,
    1e-20,
    30.0,
    -30.0,
    88.0,
    -100.0,
    1e4,
    np.inf,
    -np.inf,
    np.nan,
]
UNARY = "neg abs floor ceil round trunc exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid relu".split()  # noqa: SIM905
BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "maximum",
    "minimum",
    "remainder",
    "floor_divide",
    "eq",
    "ne",
    "lt",
    "ge",
]


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_special_values(name):
    x = np.array(SPECIAL, np.float32)
    operands = [x] if name in UNARY else [x[:, None], x]
    ours, theirs = (getattr(m, name)(*map(m.tensor, operands)).numpy() for m in (bw, torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(
    "name", ["amax", "amin", "argmax", "argmin", "sum", "logsumexp", "softmax", "argsort"]
)
def test_special_values_along_a_dimension(name):
    x = np.array([[1, np.nan, 3], [-np.inf, -np.inf, 0], [2, np.inf, 1], [5, 4, -np.inf]], np.float32)
    assert_close(getattr(bw.tensor(x), name)(1), getattr(torch.tensor(x), name)(1))


@pytest.mark.parametrize("name", [dtype.name for dtype in bw.DType if dtype.is_floating_point])
def test_casts_round_as_in_pytorch(name):
    x = (np.random.default_rng(0).standard_normal(2000) * np.logspace(-6, 1.5, 2000)).astype(np.float32)
    x = np.abs(x) if "e8m0" in name else x
    ours, theirs = (m.tensor(x).to(getattr(m, name)).float().numpy() for m in (bw, torch))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "code",
    [
        "(m.arange(5), m.arange(2, 9, 3), m.arange(1, 0, -0.25), m.arange(3, dtype=m.float32))",
        "(m.zeros(2, 3), m.ones((2,), dtype=m.long), m.full((2,), 3), m.full((), True), m.eye(2, 3))",
        "(m.tensor(1), m.tensor([1.5, 2]), m.tensor([[True]]), m.tensor([]), m.tensor([1.9], dtype=m.int32))",
        "(m.linspace(-1, 2, 7), m.zeros(0, 2), m.Tensor([1]), m.ones(1).long().type_as(m.ones(1)))",
        "x = m.ones(2, dtype=m.half); (m.zeros_like(x), m.full_like(x, 2), x.new_ones(3), x.new_tensor([1]))",
        "(m.tensor([1.0, -2.0]).view(m.int32), m.tensor([m.tensor(1.0), m.tensor(2.0)]))",
        "p = m.tensor([0.0, 1.0, 0.0, 1.0]); F.binary_cross_entropy(p, p.sort().values, reduction='none')",
    ],
)
def test_constructors(code):
    compare(case(code), {}, 0)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int64", "uint8", "bool"])
def test_dlpack_shares_memory_both_ways(name):
    theirs = torch.zeros(3, 4, dtype=getattr(torch, name)).T[1:]
    ours = bw.from_dlpack(theirs)
    ours[0, 1] = 1
    back = torch.from_dlpack(ours)
    assert theirs[0, 1] == 1
    assert (back.data_ptr(), back.stride(), back.dtype) == (theirs.data_ptr(), theirs.stride(), theirs.dtype)
    assert bw.tensor(theirs).data_ptr() != theirs.data_ptr()
