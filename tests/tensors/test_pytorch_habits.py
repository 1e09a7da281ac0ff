"""Spellings that code written for PyTorch relies on."""

import operator

import numpy as np
import pytest

import budwood as bw
from budwood.errors import DTypeError, UnsupportedError


def test_a_shape_and_its_slices_count_their_elements():
    x = bw.zeros(2, 3, 4)
    assert (x.shape.numel(), x.shape[1:].numel(), x.size().numel(), bw.tensor(1).shape.numel()) == (
        24,
        12,
        24,
        1,
    )
    assert x.shape == bw.Size([2, 3, 4]) == (2, 3, 4)
    assert (x.shape[-1], repr(x.shape), hash(x.shape)) == (4, "(2, 3, 4)", hash((2, 3, 4)))


@pytest.mark.parametrize("make", [bw.empty, bw.zeros, bw.ones, bw.rand, bw.randn])
def test_constructors_take_size_by_keyword(make):
    assert make(size=(2, 3)).shape == (2, 3)
    with pytest.raises(DTypeError, match="both"):
        make(4, size=(2, 3))


def test_reshape_and_permute_take_keywords():
    x = bw.arange(6)
    assert bw.permute(x.reshape(shape=(2, 3)), dims=(1, 0)).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_device_has_a_type():
    assert bw.ones(1).device.type == bw.device("cpu").type == bw.ones(1).device == "cpu"


def test_constants():
    assert bw.tensor([bw.nan, -bw.inf, bw.pi]).nan_to_num(1, neginf=2).tolist() == [1, 2, np.float32(np.pi)]


@pytest.mark.parametrize("dtype", [bw.float16, bw.bfloat16, bw.float8_e5m2])
def test_a_list_of_scalar_tensors_becomes_a_tensor(dtype):
    one, two = bw.tensor([1.0, 2.0]).to(dtype)
    joined = bw.tensor([[one, two], [two, one]])
    assert (joined.dtype, joined.tolist()) == (dtype, [[1, 2], [2, 1]])


def test_gradient_modes_decorate_without_parentheses():
    assert bw.inference_mode(bw.is_grad_enabled)() is False
    with bw.no_grad():
        assert bw.enable_grad(bw.is_grad_enabled)() is True


def test_backward_hooks_name_their_replacement():
    x = bw.ones(2, requires_grad=True)
    x.retain_grad()  # a leaf keeps its gradient anyway
    with pytest.raises(UnsupportedError, match=r"autograd\.grad"):
        (x * 2).retain_grad()
    with pytest.raises(UnsupportedError, match=r"autograd\.Function"):
        x.register_hook(print)


def test_a_large_uint64_is_read_as_it_is():
    x = bw.from_numpy(np.array([2**64 - 1], np.uint64))
    assert (x.item(), int(x), float(x)) == (2**64 - 1, 2**64 - 1, 2.0**64)


def test_a_long_chain_of_dlpack_views_is_freed():
    first = x = bw.ones(2)
    for _ in range(100_000):
        x = bw.from_dlpack(x)
    assert x.data_ptr() == first.data_ptr()
    del x


def test_a_program_finds_that_there_is_no_gpu():
    bw.cuda.manual_seed_all(0)
    assert bw.device("cuda" if bw.cuda.is_available() else "cpu") == "cpu"


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("compile", "run the module as it is"),
        ("linalg.eig", "no complex numbers"),
        ("cuda.amp", "float32"),
        *(
            (path, "docs/tensors.md")
            for path in ("nn.Conv3d", "nn.functional.grid_sample", "optim.LBFGS", "utils.data.StackDataset")
        ),
    ],
)
def test_a_name_that_is_lacking_says_so(path, hint):
    with pytest.raises(AttributeError, match=f"'{path.split('.')[-1]}'.*only the everyday part.*{hint}"):
        operator.attrgetter(path)(bw)


def test_a_lone_bool_is_var_s_unbiased_and_not_a_dimension():
    x = bw.tensor([[0.0, 2.0], [4.0, 6.0]])
    assert (x.var(False).item(), x.std(True).item()) == (5, pytest.approx(np.std(x.numpy(), ddof=1)))


def test_other_spellings_of_arguments():
    x = bw.tensor([[1, 2], [3, 4], [1, 2]])
    assert bw.flip(x, dims=[1]).equal(x.flip(1))
    assert bw.tile(x, dims=(2, 1)).equal(bw.concatenate([x, x]))
    assert [grid.tolist() for grid in bw.meshgrid([x[0], x[1]])] == [[[1, 1], [2, 2]], [[3, 4], [3, 4]]]
    assert [y.tolist() for y in x.unique(True, True, True, dim=0)] == [[[1, 2], [3, 4]], [0, 1, 0], [2, 1]]
    assert x.float().norm(None, axis=1)[1] == 5
    with pytest.raises(ValueError, match="matrix_norm"):
        x.float().norm("nuc")


def test_dropout_in_place():
    x = bw.ones(100)
    assert bw.nn.functional.dropout(x, 0.5, True, True) is x
    assert x.unique().tolist() == [0, 2]


def test_lists_of_modules_join_and_lose_slices():
    first, *others = layers = [bw.nn.ReLU() for _ in range(4)]
    joined = bw.nn.Sequential(first) + bw.nn.Sequential(*others)
    del joined[1:3]
    assert list(joined.named_children()) == [("0", first), ("1", layers[3])]
