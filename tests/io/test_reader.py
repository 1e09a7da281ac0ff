"""Opening safetensors files: sound, odd and damaged."""

import copy
import gc
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from budwood.errors import BudwoodError, FormatError, NotFoundError, UnsupportedError
from budwood.io import open_tensors, save
from support.containers import SIX_FLOATS, entry, safetensors_bytes

SIX = {"w": entry("F32", [2, 3], 0, 24)}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("padding", range(8))
def test_a_header_of_any_length_loads(open_bytes, padding):
    header = b'{"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}' + b" " * padding
    file = open_bytes(safetensors_bytes(header, SIX_FLOATS))
    assert file.entries == {"w": ("F32", (2, 3), 24)}
    assert (file.format, file.data_start, file.size) == ("safetensors", 8 + len(header), 32 + len(header))
    assert file.raw("w").tolist() == file.float32("w").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("length", [0x0280, 0x8B1F, ord("{"), 0x0A7B])
def test_a_length_that_looks_like_another_format_is_still_safetensors(open_bytes, length):
    assert open_bytes(safetensors_bytes(b"{}".ljust(length))).format == "safetensors"


@pytest.mark.parametrize("metadata", [{}, {"__metadata__": None}, {"__metadata__": {}}])
def test_metadata_may_be_absent_null_or_empty(open_bytes, metadata):
    file = open_bytes(safetensors_bytes(metadata))
    assert (file.metadata, file.entries) == ({}, {})


def test_scalars_empty_tensors_and_nan_are_legal(open_bytes):
    header = {"nan": entry("F32", [], 0, 4), "none": entry("I64", [3, 0], 4, 4), "": entry("U8", [0], 0, 0)}
    file = open_bytes(safetensors_bytes(header, struct.pack("<f", float("nan"))))
    assert file.float32("nan").shape == ()
    assert np.isnan(file.float32("nan"))
    assert file.raw("none").shape == (3, 0)
    file.release("none")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer.*lfs pull"),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (safetensors_bytes(SIX, SIX_FLOATS)[:-10], "cut short: 10 bytes are missing"),
        (safetensors_bytes(SIX, SIX_FLOATS)[:-30], "at least 6 bytes are missing"),
        (safetensors_bytes(SIX, SIX_FLOATS + b"xyz"), "3 extra bytes"),
        (b"", "empty file"),
        (bytes(4096), "zero bytes"),
        (b"GGUF\x03\0\0\0" + bytes(20), "GGUF"),
        (b'{"error":{"code":404}}', "JSON text"),
        (b'{"data":{"code":404}}', "JSON text"),
        (b"Entry not found", "neither.*Entry not found"),
        (struct.pack("<Q", 2**63) + b'{"', "claims 9,223,372,036,854,775,808 bytes"),
        (safetensors_bytes(b'{"\xff":1}'), "not UTF-8"),
        (safetensors_bytes(b'{"w":'), "not valid JSON"),
        (safetensors_bytes(b'{"w":{},"w":{}}'), "'w' more than once"),
        (safetensors_bytes(b'{"w":' + b"9" * 5000 + b"}"), "thousands of digits"),
        (safetensors_bytes({"__metadata__": {"k": "\ud800"}}), "surrogate"),
        (safetensors_bytes({"__metadata__": {"k": 1}}), "'k' is not a string"),
        (safetensors_bytes({"__metadata__": []}), "not a JSON object"),
        (
            safetensors_bytes(b'{"w":{"dtype":"U8","dtype":"I8","shape":[0],"data_offsets":[0,0]}}'),
            "once each",
        ),
        (
            safetensors_bytes({"v": entry("U8", [1], 0, 1), "w": entry("U8", [True], 1, 2)}, b"12"),
            "other than a size",
        ),
        (safetensors_bytes({"w": 1}), "needs a dtype"),
        (safetensors_bytes({"w": entry("F32", [2], 0, 24)}, SIX_FLOATS), "takes 8 bytes, but has 24"),
        (safetensors_bytes({"w": entry("F32", [-2, -3], 0, 24)}, SIX_FLOATS), "other than a size"),
        (safetensors_bytes({"w": entry("F32", [True, 6], 0, 24)}, SIX_FLOATS), "other than a size"),
        (safetensors_bytes({"w": entry("F32", [1] * 33, 0, 4)}, bytes(4)), "at most 32"),
        (safetensors_bytes({"w": entry("F32", [2**32, 2**32], 0, 0)}), "impossibly large"),
        (safetensors_bytes({"w": entry("F32", [0, 2**62], 0, 0)}), "impossibly large"),
        (safetensors_bytes({"w": entry("F32", [6], 24, 0)}, SIX_FLOATS), "invalid data_offsets"),
        (safetensors_bytes({"w": entry("F32", [5], 4, 24)}, SIX_FLOATS), "4 bytes before"),
        (safetensors_bytes({**SIX, "v": entry("F32", [1], 4, 8)}, SIX_FLOATS), "'w' and 'v' overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_damage_is_named(open_bytes, tmp_path, content, message):
    with pytest.raises(FormatError, match=message) as caught:
        open_bytes(content)
    assert str(caught.value).startswith(str(tmp_path / "file"))


@pytest.mark.parametrize(("dtype", "elements"), [("C64", 3), ("F4", 48), ("F6_E2M3", 32), ("F6_E3M2", 32)])
def test_other_dtypes_are_listed_but_refused_by_name(open_bytes, dtype, elements):
    file = open_bytes(safetensors_bytes({"w": entry(dtype, [elements], 0, 24)}, SIX_FLOATS))
    assert file.entries["w"].dtype == dtype
    with pytest.raises(UnsupportedError, match=f"'w' has the unsupported dtype {dtype}"):
        file.raw("w")


def test_a_hostile_name_is_escaped_and_cut_short_in_messages(open_bytes):
    with pytest.raises(UnsupportedError, match="unknown dtype 'F128'") as caught:
        open_bytes(safetensors_bytes({"\x1b[2J" * 10_000: entry("F128", [], 0, 16)}))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 500


def test_paths_that_lead_to_no_file(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(NotFoundError, match="does not exist"):
        open_tensors(tmp_path / "absent")
    with pytest.raises(NotFoundError, match="link to gone"):
        open_tensors(tmp_path / "link")
    with pytest.raises(FormatError, match="is a folder"):
        open_tensors(tmp_path)
    with pytest.raises(FormatError, match="pipe"):
        open_tensors(tmp_path / "pipe")


def test_a_missing_tensor_is_a_key_error(open_bytes):
    with pytest.raises(KeyError, match="has no tensor 'v'") as caught:
        open_bytes(safetensors_bytes(SIX, SIX_FLOATS)).raw("v")
    assert isinstance(caught.value, BudwoodError)


def test_raw_is_read_only_and_float32_is_the_callers_own(open_bytes):
    file = open_bytes(safetensors_bytes(SIX, SIX_FLOATS))
    assert not file.raw("w").flags.writeable
    file.float32("w")[:] = 9
    assert file.raw("w")[0, 0] == 0
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(file)  # a copy would keep the address after the mapping is gone


@linux_only
def test_open_files_hold_no_descriptors_and_the_last_view_unmaps(tmp_path):
    path = tmp_path / "w.safetensors"
    save({"w": np.arange(4)}, path)
    gc.collect()
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    files = [open_tensors(path) for _ in range(1500)]
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors
    last = files[0].raw("w")[2:]
    del files
    assert Path("/proc/self/maps").read_text().count(str(path)) == 1
    assert last.tolist() == [2, 3]
    del last
    assert str(path) not in Path("/proc/self/maps").read_text()


@linux_only
def test_release_drops_pages_and_keeps_values(tmp_path):
    path = tmp_path / "w.safetensors"
    save({"w": np.ones(1 << 20, np.float32)}, path)

    def resident_kilobytes():
        return int(Path("/proc/self/smaps").read_text().split(str(path))[1].split("Rss:")[1].split()[0])

    file = open_tensors(path)
    assert resident_kilobytes() == 0
    weights = file.raw("w")
    assert weights.sum() == 1 << 20
    assert resident_kilobytes() >= 4096
    file.release("w")
    assert resident_kilobytes() <= 2 * os.sysconf("SC_PAGE_SIZE") // 1024
    assert weights.sum() == 1 << 20
    file.release()
    assert resident_kilobytes() == 0


def test_a_file_larger_than_memory_opens(tmp_path):
    path, size = tmp_path / "sparse", 1 << 39
    with path.open("wb") as file:
        file.truncate(file.write(safetensors_bytes({"w": entry("U8", [size], 0, size)})) + size)
    try:
        assert open_tensors(path).raw("w")[-1] == 0
    finally:
        path.unlink()


def test_arrays_need_only_numpy(tmp_path):
    program = """
import sys, numpy as np
from budwood import io
from budwood.io import hub
io.save({"w": np.ones(2, "f")}, sys.argv[1], dtypes={"w": "BF16"})
assert io.open_tensors(sys.argv[1]).float32("w").tolist() == [1, 1]
print(*{"budwood._core", "ml_dtypes", "safetensors", "huggingface_hub"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "w"]).strip() == b""


def test_a_published_adapter(shared):
    file = open_tensors(shared / "samples/lora/diffusers_sd15.safetensors")
    assert sum(file.raw(name).size for name in file) == 797_184
