"""Saving arrays, whole or streamed, checked against the safetensors package and ml_dtypes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

from budwood.errors import DTypeError, InvalidArgumentError, ShapeError, StateError, UnsupportedError
from budwood.io import open_tensors, save, stream_tensors
from budwood.io.dtypes import ELEMENTS, decode, encode
from budwood.io.safetensors.writer import replace_metadata
from support.containers import SIX_FLOATS, entry, safetensors_bytes

NATIVE = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
NARROW = ["BF16", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"]
ANY_ARRAY = arrays.arrays(st.sampled_from(NATIVE), arrays.array_shapes(min_dims=0, min_side=0, max_side=4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


@settings(max_examples=60)
@given(st.dictionaries(st.text(max_size=4), ANY_ARRAY, max_size=6), st.text())
def test_the_bytes_are_those_of_the_safetensors_package(tmp_path_factory, tensors, note):
    path = tmp_path_factory.getbasetemp() / "same.safetensors"
    save(tensors, path, {"note": note})
    assert path.read_bytes() == safetensors.numpy.save(tensors, {"note": note})
    file = open_tensors(path)
    assert file.metadata == {"note": note}
    assert {name: file.raw(name).tobytes() for name in file} == {n: a.tobytes() for n, a in tensors.items()}


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray([[0, 1, 2], [3, 4, 5]]),
        np.arange(24.0).reshape(2, 3, 4)[::-1, :, ::2],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(6, dtype=">i4"),
        np.arange(1_200_000, dtype=np.int32).reshape(600_000, 2).T,
        np.arange(1_200_000, dtype=np.int32).reshape(2, 600_000).T,
        np.float16(1.5),
    ],
    ids=["fortran", "reversed", "broadcast", "big-endian", "long rows", "many rows", "scalar"],
)
def test_any_layout_reads_back_the_same(path, array):
    save({"w": array}, path)
    assert np.array_equal(safetensors.numpy.load_file(path)["w"], array)


def test_the_order_of_names_and_metadata_does_not_matter(path):
    rng, contents = np.random.default_rng(0), set()
    for _ in range(5):
        keys = rng.permutation(list("abcdefgh")).tolist()
        save({key: np.array(ord(key)) for key in keys}, path, {key: key for key in keys})
        contents.add(path.read_bytes())
    assert len(contents) == 1


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_of_a_narrow_float(path, dtype):
    element = ELEMENTS[dtype]
    codes = np.arange(1 << element.bits).astype(element.storage)
    typed = codes.view(getattr(ml_dtypes, element.name))
    save({"bits": codes, "typed": typed}, path, dtypes={"bits": dtype})
    file = open_tensors(path)
    for name in ("bits", "typed"):
        assert file.entries[name].dtype == dtype
        assert np.array_equal(file.raw(name), codes)
        np.testing.assert_array_equal(file.float32(name), typed.astype(np.float32), strict=True)
    assert decode(np.asarray(codes[64]), dtype).shape == ()


def test_rounding_to_bf16():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, dtype=np.uint32)
    ties, edges = bits & 0xFFFF0000 | 0x8000, np.array([0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 1], np.uint32)
    values = np.concatenate([bits, ties, edges]).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(decode(encode(values, "BF16"), "BF16"), expected)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F8_E4M3", "F64"])
def test_floats_are_converted_on_request(path, dtype):
    tensors = {"a": np.array([1.5, -2]), "b": np.array([1.5, -2], ml_dtypes.bfloat16), "c": np.float32(4)}
    save(tensors, path, dtypes=dict.fromkeys(tensors, dtype))
    file = open_tensors(path)
    assert {entry.dtype for entry in file.entries.values()} == {dtype}
    assert [file.float32(name).tolist() for name in file] == [[1.5, -2], [1.5, -2], 4]


def test_saving_copies_no_tensor(path):
    array = np.ones((2048, 4096), np.float32)
    tracemalloc.start()
    save({"plain": array, "transposed": array.T, "rounded": array}, path, dtypes={"rounded": "BF16"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"w": np.ones(2, np.complex64)}, {}, UnsupportedError, "'w'.*C64"),
        ({"w": np.array(["a"])}, {}, UnsupportedError, "'w'.*str"),
        ({"w": np.array([None])}, {}, UnsupportedError, "'w'.*object"),
        ({1: np.ones(2)}, {}, InvalidArgumentError, "must be a string"),
        ({"__metadata__": np.ones(2)}, {}, InvalidArgumentError, "other than __metadata__"),
        ({"\ud800": np.ones(2)}, {}, InvalidArgumentError, "surrogate"),
        (np.ones(2), {}, DTypeError, "by name"),
        ({}, {"metadata": {"step": 1}}, DTypeError, "'step' maps to int"),
        ({}, {"dtypes": {"w": "F16"}}, InvalidArgumentError, "not among"),
        ({"w": np.ones(2)}, {"dtypes": {"w": "half"}}, UnsupportedError, "half.*F16"),
        ({"w": np.ones(2)}, {"dtypes": {"w": "I8"}}, DTypeError, "F64 as I8"),
        ({}, {"sidecar": True}, InvalidArgumentError, "ModelMetadata"),
    ],
)
def test_a_refusal_leaves_the_old_file(path, tensors, options, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        save(tensors, path, **options)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_streaming_in_any_order_and_by_rows_equals_saving(path, tmp_path):
    a, b = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(5)
    with stream_tensors(
        path, {"a": ("BF16", (4, 3)), "b": ("I64", [5]), "c": ("U8", [0])}, {"k": "v"}
    ) as out:
        out.write("a", a[:1])
        out.write("b", b)
        out.write("a", a[1:])
        assert not path.exists()
    save({"a": a, "b": b, "c": np.zeros(0, "u1")}, tmp_path / "whole", {"k": "v"}, dtypes={"a": "BF16"})
    assert path.read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(
    ("name", "shape", "error", "message"),
    [
        ("w", (1, 3), StateError, "not written in full.*'w'"),
        ("w", (3, 2), ShapeError, r"\[2, 3\], but is \[3, 2\]"),
        ("w", (3, 3), ShapeError, "more rows"),
        ("v", (2, 3), InvalidArgumentError, "not among"),
    ],
)
def test_a_broken_promise_leaves_no_file(path, name, shape, error, message):
    with pytest.raises(error, match=message), stream_tensors(path, {"w": ("F32", (2, 3))}) as out:
        out.write(name, np.ones(shape))
    assert not list(path.parent.iterdir())


def test_replacing_metadata_keeps_the_data_in_its_order(path, tmp_path):
    header = {"z": entry("U8", [4], 0, 4), "a": entry("F32", [5], 4, 24), "__metadata__": {"private": "x"}}
    path.write_bytes(safetensors_bytes(header, SIX_FLOATS))
    replace_metadata(path, tmp_path / "copy", {"title": "t"})
    file = open_tensors(tmp_path / "copy")
    assert file.metadata == {"title": "t"}
    assert file.path.read_bytes()[file.data_start :] == SIX_FLOATS
    assert file.raw("a").tolist() == [1, 2, 3, 4, 5]
