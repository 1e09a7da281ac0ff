"""PyTorch's containers, assembled by hand so that they can be wrong in chosen ways."""

import pickle
import pickletools
import sys
import zipfile
from collections import OrderedDict
from io import BytesIO

import pytest
from hypothesis import given, strategies as st

from budwood.errors import FormatError, UnsupportedError
from budwood.io import open_tensors
from budwood.io.torch.pickles import PickleReader
from support.containers import (
    Opcodes,
    call,
    legacy_checkpoint,
    opcodes,
    pickled,
    storage,
    view,
    zip_checkpoint,
)

ROWS = [[0, 1, 2], [3, 4, 5]]


def zipped(root):
    return zip_checkpoint(pickled(root))


both_containers = pytest.mark.parametrize("pack", [zipped, legacy_checkpoint])


@both_containers
def test_views_of_one_storage(open_bytes, pack):
    root = {
        "rows": view(),
        "columns": view((3, 2), (1, 3)),
        "odd": view((3,), (2,), offset=1),
        "repeated": view((2, 2), (0, 1), offset=4),
        "scalar": call("torch._utils._rebuild_parameter", view((), (), offset=5), True, {}),
        "empty": view((0, 9), (9, 1), offset=99),
    }
    file = open_bytes(pack(root))
    for name in file:
        file.release(name)
    assert {name: file.float32(name).tolist() for name in file} == {
        "rows": ROWS,
        "columns": [[0, 3], [1, 4], [2, 5]],
        "odd": [1, 3, 5],
        "repeated": [[4, 5], [4, 5]],
        "scalar": 5,
        "empty": [],
    }
    assert file.ignored_globals == ()


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_weights_are_unwrapped_and_the_rest_is_reported(open_bytes, key):
    content = zipped({key: {"fc.weight": view()}, "moments": {0: [view()]}, "epoch": 3, "losses": [0.5]})
    file = open_bytes(content)
    assert (list(file), file.left_out, file.metadata) == (["fc.weight"], ("moments.0.0",), {"epoch": "3"})
    assert list(open_bytes(content, unwrap=False)) == [f"{key}.fc.weight", "moments.0.0"]


def test_names_that_merely_start_with_model_are_kept(open_bytes):
    names = ["model.norm.weight", "lm_head.weight"]
    assert list(open_bytes(zipped({"model": "llama", **dict.fromkeys(names, view())}))) == names


@both_containers
def test_nothing_is_imported_or_called(open_bytes, tmp_path, monkeypatch, pack):
    marker = tmp_path / "ran"
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    root = {"w": view(), "a": call("os.mkdir", str(marker)), "b": Opcodes(b"(iplanted\nThing\n")}
    file = open_bytes(pack(root))
    assert file.raw("w").tolist() == ROWS
    assert file.ignored_globals == ("os.mkdir", "planted.Thing")
    assert not marker.exists()
    assert "planted" not in sys.modules


def test_a_cycle_is_followed_once(open_bytes):
    cycle = Opcodes(b"}q\x07" + opcodes("w") + view() + b"s" + opcodes("self") + b"h\x07s")
    assert list(open_bytes(zipped(cycle))) == ["w"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped(view(offset=1)), "28 bytes into a storage of 24"),
        (zipped(view(strides=(4, 1))), "28 bytes into a storage of 24"),
        (zipped(view((600,), (1,), source=storage(elements=600))), "into a storage of 24"),
        (zipped(view(strides=(-3, 1))), "invalid offset or strides"),
        (zipped(view(offset=-1)), "invalid offset or strides"),
        (zipped(view(strides=(1,))), "invalid offset or strides"),
        (zipped(view((1, 3), (2**64, 1))), "invalid offset or strides"),
        (zipped(view(source=storage("../1"))), "which the file lacks"),
        (zipped(view(source=opcodes("text"))), "refers to a storage"),
        (zipped(call("torch._utils._rebuild_tensor_v2")), "lacks a storage"),
        (zipped({"a.b": view(), "a": {"b": view()}}), "both be named 'a.b'"),
        (zipped(view())[:-10], "cut short"),
        (zipped(view()).replace(b"data.pkl", b"data.txt"), "not a PyTorch checkpoint"),
        (zipped(view()).replace(b"PK\3\4", b"PK\0\0").replace(b"PK\0\0", b"PK\3\4", 1), "not where"),
        (zip_checkpoint(pickled(view())[:-5]), "pickle is damaged"),
        (zip_checkpoint(b"h\x05."), "pickle is damaged"),
        (zip_checkpoint(b"NNs."), "pickle is damaged"),
        (zip_checkpoint(b"S'\\q'\nt."), "pickle is damaged"),
        (zipped(10**5000), "pickle is damaged"),
        (legacy_checkpoint(view())[:-10], "10 bytes are missing"),
        (legacy_checkpoint(view(), elements=5), "does not have the length"),
        (legacy_checkpoint(view(), keys=["1"]), "does not match"),
        (pickled({"w": 1}), "plain pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_damage_is_named(open_bytes, content, message):
    with pytest.raises(FormatError, match=message):
        open_bytes(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zip_checkpoint(pickled({}), {"constants.pkl": b""}), "TorchScript"),
        (zip_checkpoint(pickled({}), {"byteorder": b"big"}), "big-endian"),
        (legacy_checkpoint(view(), little_endian=False), "big-endian"),
        (zip_checkpoint(pickled({}), compression=zipfile.ZIP_DEFLATED), "compressed"),
        (zipped(view(source=storage(kind="torch.ComplexDoubleStorage"))), "ComplexDoubleStorage"),
        (zipped({"w": call("torch._utils._rebuild_sparse_tensor")}), "'w' is a 'sparse_tensor'"),
        (zip_checkpoint(b"\x82\x01."), "EXT1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_unsupported_is_named(open_bytes, content, message):
    with pytest.raises(UnsupportedError, match=message):
        open_bytes(content)


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text(), inner, max_size=3)
        | st.dictionaries(st.text(), inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=10,
)


@given(PLAIN_DATA, st.integers(0, 5), st.booleans())
def test_plain_data_reads_as_pickle_reads_it(value, protocol, optimize):
    data = pickle.dumps([value, value], protocol)
    data = pickletools.optimize(data) if optimize else data
    assert PickleReader(BytesIO(data), len(data)).read() == [value, value]


def test_published_files(shared):
    fortran = open_tensors(shared / "samples/lora/torch_zip_fortran.pth")
    assert fortran.entries == {"tensor_fortran": ("I64", (2, 3, 4), 192)}
    assert fortran.raw("tensor_fortran").ravel().tolist() == list(range(1, 25))
    checkpoint = open_tensors(shared / "samples/lora/torch_checkpoint.pt")
    assert list(checkpoint) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    assert checkpoint.metadata["epoch"] == "42"
