"""`bw.save` and `bw.load` on tensors, and `ModelMetadata`."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.errors import DTypeError, FormatError, InvalidArgumentError, UnsupportedError
from budwood.io import ModelMetadata
from support.containers import SIX_FLOATS, call, pickled, safetensors_bytes, view, zip_checkpoint

GPT = ModelMetadata(
    "gpt", vocab_size=65, embedding_dim=8, num_layers=2, num_heads=4, block_size=16, dropout=0.1
)
FIELDS = {
    "model_type": "gpt",
    "vocab_size": 65,
    "embedding_dim": 8,
    "num_layers": 2,
    "num_heads": 4,
    "block_size": 16,
    "dropout": 0.1,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_tensors_of_any_layout_and_history(path):
    x = bw.tensor(np.arange(6.0).reshape(2, 3), requires_grad=True)
    tensors = {
        "leaf": x,
        "view": x.T,
        "sum": x.sum(),
        "half": x.to(bw.bfloat16),
        "none": x[:0],
        "mask": x > 2,
    }
    bw.save(tensors, path, metadata={"step": "7"})
    loaded = bw.load(path)
    assert (loaded.metadata, loaded.model_metadata) == ({"step": "7"}, None)
    assert set(loaded) == set(tensors)
    for name, tensor in loaded.items():
        assert (tensor.dtype, tensor.shape) == (tensors[name].dtype, tensors[name].shape)
        assert tensor.tolist() == tensors[name].tolist()
        assert not tensor.requires_grad


def test_a_module_round_trips(path):
    first, second = bw.nn.Linear(3, 2), bw.nn.Linear(3, 2)
    with pytest.raises(DTypeError, match=r"model\.state_dict\(\)"):
        bw.save(first, path)
    bw.save(first.state_dict(), path)
    second.load_state_dict(bw.load(path))
    assert second(bw.ones(1, 3)).tolist() == first(bw.ones(1, 3)).tolist()


def test_changes_reach_neither_the_file_nor_another_load(path):
    bw.save({"w": bw.zeros(3)}, path)
    before, changed, other = path.read_bytes(), bw.load(path), bw.load(path)
    changed["w"] += 1
    assert (changed["w"].tolist(), other["w"].tolist()) == ([1, 1, 1], [0, 0, 0])
    assert path.read_bytes() == before


def test_saving_over_the_loaded_file(path):
    bw.save({"w": bw.ones(100_000)}, path)
    loaded = bw.load(path)
    bw.save({"tail": loaded["w"][-2:]}, path)
    assert loaded["w"].sum().item() == 100_000
    assert bw.load(path)["tail"].tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_lies_in_the_mapping_and_keeps_it_alive(path):
    def mappings():
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
        return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]

    bw.save({"v": bw.zeros(5), "w": bw.ones(5)}, path)
    tail = bw.load(path)["w"][3:]
    [addresses] = mappings()
    assert tail.numpy().ctypes.data in addresses
    path.unlink()
    assert tail.tolist() == [1, 1]
    del tail
    assert mappings() == []


@pytest.mark.parametrize("padding", range(4))
def test_a_misaligned_tensor_computes(path, padding):
    header = b'{"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}' + b" " * padding
    path.write_bytes(safetensors_bytes(header, SIX_FLOATS))
    w = bw.load(path)["w"]
    assert w.numpy().flags.aligned
    assert (w @ w.T).tolist() == [[5, 14], [14, 50]]


def test_a_tensor_with_too_many_axes_is_named(path):
    bw.save({"deep": np.ones((1,) * 13)}, path)
    with pytest.raises(bw.errors.ShapeError, match=r"'deep'.*axes"):
        bw.load(path)


def test_a_pytorch_file(path):
    path.write_bytes(
        zip_checkpoint(pickled({"model": {"w": view((3, 2), (1, 3))}, "ema": view(), "step": 2}))
    )
    loaded = bw.load(path)
    assert loaded["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (loaded.metadata, loaded.left_out) == ({"step": "2"}, ("ema",))
    assert list(bw.load(path, unwrap=False)) == ["model.w", "ema"]


def test_a_pickle_of_code_alone_is_not_an_empty_model(path):
    path.write_bytes(zip_checkpoint(pickled(call("builtins.print", "hello"))))
    with pytest.raises(FormatError, match=r"no tensors.*builtins\.print"):
        bw.load(path)


def test_model_metadata_goes_in_the_header(path):
    bw.save({}, path, metadata=GPT)
    assert bw.load(path).model_metadata == GPT
    assert json.loads(bw.load(path).metadata["budwood.model"]) == {"version": 1, **FIELDS}
    assert list(path.parent.iterdir()) == [path]


def test_a_file_from_the_first_release_still_opens(path):
    path.write_bytes(
        safetensors_bytes(
            b'{"__metadata__":{"budwood.model":"{\\"version\\":1,\\"model_type\\":\\"gpt\\",\\"vocab_size\\":65,'
            b'\\"embedding_dim\\":8,\\"num_layers\\":2,\\"num_heads\\":4,\\"block_size\\":16,'
            b'\\"dropout\\":0.1}"}}'
        )
    )
    assert bw.load(path).model_metadata == GPT


def test_a_later_version_is_refused(path):
    bw.save({}, path, {"budwood.model": json.dumps({**FIELDS, "version": 2})})
    with pytest.raises(UnsupportedError, match=r"version 2.*upgrade"):
        bw.load(path)


def test_the_sidecar_is_written_on_request_and_read_when_the_header_is_silent(path):
    sidecar = path.with_name("model.safetensors.json")
    bw.save({}, path, {"note": "n"}, model_metadata=GPT, sidecar=True)
    assert json.loads(sidecar.read_text()) == FIELDS
    wider = dataclasses.replace(GPT, embedding_dim=16)
    bw.save({}, path, wider)
    assert bw.load(path).model_metadata == wider
    bw.save({}, path)
    sidecar.write_text(json.dumps(FIELDS, indent=1), encoding="utf-16", newline="\r\n")
    assert bw.load(path).model_metadata == GPT


def test_another_tools_notes_are_ignored_and_a_damaged_sidecar_is_not(path):
    bw.save({}, path)
    sidecar = path.with_name("model.safetensors.json")
    sidecar.write_text('{"description": "a style", "model_type": "lora"}')
    assert bw.load(path).model_metadata is None
    sidecar.write_text('{"model_type": "gpt", "vocab_size": 3}')
    with pytest.raises(FormatError, match=r"safetensors\.json.*lacks embedding_dim"):
        bw.load(path)


@pytest.mark.parametrize(
    "wrong", [{"vocab_size": -1}, {"num_heads": 2.5}, {"num_layers": True}, {"dropout": 2}, {"model_type": 1}]
)
def test_model_metadata_is_typed(wrong):
    with pytest.raises(InvalidArgumentError, match=next(iter(wrong))):
        ModelMetadata(**FIELDS | wrong)


def test_other_kinds_of_number_are_accepted_as_fields():
    metadata = ModelMetadata(
        **FIELDS | {"vocab_size": np.int64(65), "num_heads": 4.0, "dropout": np.float64(0.1)}
    )
    assert json.loads(json.dumps(metadata.to_dict())) == FIELDS
