"""Files that claim huge sizes, nest deeply or expand without end are refused under a memory cap."""

import json
import struct
import subprocess
import sys

import pytest

from support.containers import (
    Opcodes,
    entry,
    legacy_checkpoint,
    opcodes,
    pickled,
    safetensors_bytes,
    storage,
    view,
    zip_checkpoint,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

# The cap is on top of what the imports take. A run that blows up in time is ended by the CPU limit.
CHILD = """
import json, resource, sys
from budwood.errors import FormatError
from budwood.io.torch import containers as pytorch
from budwood.io.checkpoint import open_checkpoint

cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
outcomes = []
for path in sys.argv[1:]:
    try:
        outcomes.append(f"accepted {open_checkpoint(path)}")
    except Exception as error:
        outcomes.append(f"refused: {error}" if isinstance(error, FormatError) else repr(error))
print(json.dumps(outcomes))
"""


def doubling(leaf, levels):
    """A value that holds `leaf` 2**levels times over, in two bytes for each level."""
    return Opcodes(opcodes(leaf) + b"2\x86" * levels)


def zipped(body):
    return zip_checkpoint(b"\x80\x02" + body + b".")


def huge_directory():
    size = 20 << 20
    return b"PK\3\4" + bytes(size) + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, size, 4, 0)


HOSTILE = {  # name: the content, and what the refusal says
    "header length": (lambda: struct.pack("<Q", 1 << 40) + b"{}", "the limit is"),
    "header past the end": (lambda: struct.pack("<Q", 99_999_999) + b"{}", "cut short"),
    "tensor size": (lambda: safetensors_bytes({"w": entry("U8", [1 << 50], 0, 1 << 50)}), "cut short"),
    "deep header": (lambda: safetensors_bytes(b'{"w":' + b"[" * 5_000_000), "deeper than 100"),
    "wide header": (lambda: safetensors_bytes(b'{"w":[' + b"{}," * 8_000_000), "more than 4,000,000 values"),
    "string length": (lambda: zipped(b"\x8d" + struct.pack("<Q", 1 << 40)), "cut short"),
    "memo index": (lambda: zipped(b"Nr\xff\xff\xff\xffh\0"), "damaged"),
    "deep pickle": (lambda: zipped(b"N" + b"\x85" * 200_000), "deeper than 100"),
    "deep key": (lambda: zipped(b"}N" + b"\x85" * 200_000 + b"2s"), "deeper than 100"),
    "endless steps": (lambda: zipped(b"}" * 2_100_000), "steps"),
    "doubling values": (lambda: zipped(doubling(None, 90)), "expands"),
    "doubling tensors": (lambda: zipped(doubling(view(), 40)), "more than 100,000 tensors"),
    "doubling names": (lambda: zipped(doubling({"k" * 9_000: view()}, 40)), "expands"),
    "long key": (lambda: zipped(opcodes({"k" * 100_000: 1})), "a key of more than"),
    "repeated class name": (lambda: zipped(opcodes("m" * 100_000) + b"2\x93"), "damaged"),
    "zero strides": (lambda: zip_checkpoint(pickled(view((1 << 20, 1 << 20), (0, 0)))), "claim"),
    "legacy storage": (
        lambda: legacy_checkpoint(view(source=storage(elements=1 << 50)), elements=1 << 50),
        "cut short",
    ),
    "zip directory": (huge_directory, "directory is longer"),
    "deep.index.json": (lambda: b'{"weight_map":' * 1_000_000, "deeper than 100"),
    "outside.index.json": (lambda: b'{"weight_map": {"w": "../zero strides"}}', "outside its folder"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    for name, (make, _) in HOSTILE.items():
        (folder / name).write_bytes(make())
    output = subprocess.check_output([sys.executable, "-c", CHILD, *HOSTILE], cwd=folder)
    return dict(zip(HOSTILE, json.loads(output), strict=True))


@pytest.mark.parametrize("name", HOSTILE)
def test_it_is_refused(outcomes, name):
    assert outcomes[name].startswith("refused")
    assert HOSTILE[name][1] in outcomes[name]
