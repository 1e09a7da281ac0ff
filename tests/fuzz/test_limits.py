"""Files that claim huge sizes, nest deeply or expand without end are refused under a memory cap."""

import json
import os
import struct
import subprocess
import sys

import pytest

from support.containers import (
    Opcodes,
    entry,
    gguf_bytes,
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
import gguf
from budwood.errors import FormatError
from budwood.io.torch import containers as pytorch
from budwood.io.checkpoint import open_checkpoint
from budwood.models import load_model

cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
outcomes = []
for path in sys.argv[1:]:
    try:
        outcomes.append(f"accepted {(load_model if path.endswith('.gguf') else open_checkpoint)(path)}")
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


def gguf_model(architecture="gemma3", shapes=None, **fields):
    sizes = {"block_count": 1, "context_length": 8, "embedding_length": 2, "attention.head_count": 1}
    fields = sizes | {"attention.layer_norm_rms_epsilon": 1e-5} | fields
    fields = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in fields.items()}
    return gguf_bytes(fields, {"token_embd.weight": [2, 2], **(shapes or {})}, bytes(16 << 20))


def many_experts():
    stacks = {f"blk.{layer}.ffn_up_exps.weight": [4096, 1, 1] for layer in range(1000)}
    return gguf_model(
        "qwen3moe", stacks, expert_count=4096, expert_used_count=1, expert_feed_forward_length=1
    )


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
    "tensor count.gguf": (lambda: gguf_bytes({}, {}, counts=(1 << 40, 0)), "cut short"),
    "field count.gguf": (lambda: gguf_bytes({}, {}, bytes(8 << 20), (0, 500_000)), "items"),
    "string length.gguf": (lambda: gguf_bytes({"a": struct.pack("<IQ", 8, 1 << 62)}, {}), "cut short"),
    "list length.gguf": (lambda: gguf_bytes({"a": struct.pack("<IIQ", 9, 6, 1 << 34)}, {}), "cut short"),
    "empty strings.gguf": (
        lambda: gguf_bytes({"a": struct.pack("<IIQ", 9, 8, 3 << 20)}, {}, bytes(24 << 20)),
        "items",
    ),
    "tensor size.gguf": (lambda: gguf_model(shapes={"output.weight": [1 << 20, 1 << 20]}), "cut short"),
    "layers.gguf": (lambda: gguf_model(block_count=1 << 30), "block_count"),
    "draft layers.gguf": (lambda: gguf_model(nextn_predict_layers=-(1 << 30)), "nextn_predict_layers"),
    "widths.gguf": (lambda: gguf_model(block_count=1024, feed_forward_length=1 << 30), "do not fit"),
    "experts.gguf": (many_experts, "experts have more than"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    for name, (make, _) in HOSTILE.items():
        (folder / name).write_bytes(make())
    output = subprocess.check_output(
        [sys.executable, "-c", CHILD, *HOSTILE],
        cwd=folder,
        env=os.environ | {"HF_ASSETS_CACHE": str(folder / "assets")},
    )
    return dict(zip(HOSTILE, json.loads(output), strict=True))


@pytest.mark.parametrize("name", HOSTILE)
def test_it_is_refused(outcomes, name):
    assert outcomes[name].startswith("refused")
    assert HOSTILE[name][1] in outcomes[name]
