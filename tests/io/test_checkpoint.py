"""Model folders, single or sharded."""

import json

import numpy as np
import pytest

from budwood.errors import FormatError, NotFoundError
from budwood.io import load, save
from budwood.io.checkpoint import open_checkpoint
from support.containers import pickled, view, zip_checkpoint

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def write_index(folder, weight_map, name="model.safetensors.index.json"):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    save({"a": np.array([1.0]), "b": np.array([2.0])}, folder / FIRST, {"format": "pt"})
    save({"a": np.array([9.0]), "c": np.array([3.0]), "unlisted": np.array([4.0])}, folder / SECOND)
    write_index(folder, {"a": FIRST, "b": f"./{FIRST}", "c": SECOND})
    return folder


def test_shards_read_as_one_file(folder):
    checkpoint = open_checkpoint(folder)
    assert {name: checkpoint.float32(name).item() for name in checkpoint} == {
        "a": 1,
        "b": 2,
        "c": 3,
        "unlisted": 4,
    }
    assert [file.path.name for file in checkpoint.files] == [FIRST, SECOND]
    assert (checkpoint.metadata, checkpoint.entries["c"]) == ({"format": "pt"}, ("F64", (1,), 8))
    with pytest.raises(KeyError, match="no tensor 'd'"):
        checkpoint.raw("d")


def test_load_takes_a_folder(folder):
    assert load(folder)["c"].tolist() == [3]


def test_shards_may_be_links_as_in_the_hubs_cache(folder):
    (folder / FIRST).rename(folder.parent / "blob")
    (folder / FIRST).symlink_to("../blob")
    assert open_checkpoint(folder).raw("a").tolist() == [1]


def test_safetensors_is_preferred_to_pytorch_shards(tmp_path):
    (tmp_path / "part.bin").write_bytes(zip_checkpoint(pickled({"w": view()})))
    write_index(tmp_path, {"w": "part.bin"}, "pytorch_model.bin.index.json")
    assert open_checkpoint(tmp_path).format == "pytorch-zip"
    save({}, tmp_path / "model.safetensors")
    assert open_checkpoint(tmp_path).format == "safetensors"


def test_a_lone_file_may_have_any_name(tmp_path):
    save({"w": np.ones(1)}, tmp_path / "weights.safetensors")
    (tmp_path / "._weights.safetensors").write_bytes(b"resource fork")
    assert list(open_checkpoint(tmp_path)) == ["w"]


@pytest.mark.parametrize(
    "shard", ["../outside", "sub/../../outside", "{parent}/outside", "..\\outside", "..", ""]
)
def test_an_index_cannot_point_outside_its_folder(folder, shard):
    save({"a": np.ones(1)}, folder.parent / "outside")
    write_index(folder, {"a": shard.format(parent=folder.parent)})
    with pytest.raises(FormatError, match="outside its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("weight_map", "error", "message"),
    [
        ({"a": FIRST, "b": "gone"}, NotFoundError, "lacks 1 of its 2 shards.*gone"),
        ({"c": FIRST}, FormatError, "places 'c'.*lacks it"),
        ({"a": 1}, FormatError, "no file name"),
        ({"a": "nul\0"}, FormatError, "no file name"),
        ({"a": "x" * 300}, FormatError, "no file name"),
        ([], FormatError, "weight_map"),
    ],
)
def test_a_wrong_index(folder, weight_map, error, message):
    write_index(folder, weight_map)
    with pytest.raises(error, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no weights"),
        ([FIRST], "shards but no"),
        (["adapter_config.json", "adapter_model.safetensors"], "an adapter"),
        (["model.gguf"], "GGUF"),
    ],
)
def test_a_folder_without_a_model(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(NotFoundError, match=message):
        open_checkpoint(tmp_path)
