"""Tensor files assembled byte by byte, sound or not, with neither PyTorch nor Budwood's writer."""

import io
import json
import pickle
import struct
import zipfile


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


class Opcodes(bytes):
    """A piece of pickle that pushes one value."""


def opcodes(value):
    if isinstance(value, Opcodes):
        return value
    if isinstance(value, tuple):
        return Opcodes(b"(" + b"".join(map(opcodes, value)) + b"t")
    if isinstance(value, list):
        return Opcodes(b"](" + b"".join(map(opcodes, value)) + b"e")
    if isinstance(value, dict):
        return Opcodes(b"}(" + b"".join(opcodes(k) + opcodes(v) for k, v in value.items()) + b"u")
    return Opcodes(pickle.dumps(value, protocol=2)[2:-1])


def named(name):
    module, _, attribute = name.rpartition(".")
    return Opcodes(f"c{module}\n{attribute}\n".encode())


def call(name, *arguments):
    return Opcodes(named(name) + opcodes(arguments) + b"R")


def storage(key="0", elements=6, kind="torch.FloatStorage", *view):
    return Opcodes(opcodes(("storage", named(kind), key, "cuda:0", elements, *view)) + b"Q")


def view(shape=(2, 3), strides=(3, 1), offset=0, source=None):
    hooks = call("collections.OrderedDict")
    return call("torch._utils._rebuild_tensor_v2", source or storage(), offset, shape, strides, False, hooks)


def pickled(value):
    return b"\x80\x02" + opcodes(value) + b"."


SIX_FLOATS = struct.pack("<6f", *range(6))


def zip_checkpoint(data_pkl, others=None, compression=zipfile.ZIP_STORED):
    """A zip checkpoint whose storage "0" holds the floats 0 to 5."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {"data.pkl": data_pkl, "data/0": SIX_FLOATS, **(others or {})}.items():
            archive.writestr(zipfile.ZipInfo(f"any name/{name}"), content, compression)
    return buffer.getvalue()


def legacy_checkpoint(root, keys=("0",), elements=6, little_endian=True):
    """A legacy checkpoint whose one storage holds the floats 0 to 5."""
    parts = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": little_endian}, root, list(keys))
    return b"".join(map(pickled, parts)) + struct.pack("<Q", elements) + SIX_FLOATS
