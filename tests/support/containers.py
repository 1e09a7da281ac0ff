"""Tensor files assembled byte by byte, sound or not, with neither PyTorch nor Budwood's writer."""

import io
import json
import math
import pickle
import struct
import zipfile


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def gguf_bytes(fields, shapes, data=b"", counts=None):
    """A GGUF file of f32 tensors. `counts` are those of tensors and fields that it claims."""
    header = b"GGUF" + struct.pack("<IQQ", 3, *counts or (len(shapes), len(fields)))
    for key, value in fields.items():
        header += _gguf_value(key)[4:] + _gguf_value(value)
    offset = 0
    for name, shape in shapes.items():
        header += _gguf_value(name)[4:] + struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, offset
        )
        offset += 4 * math.prod(shape)
    return header + bytes(-len(header) % 32) + data


def _gguf_value(value):
    """Its type's code and its content. Bytes stand for themselves."""
    if isinstance(value, str):
        return struct.pack("<IQ", 8, len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = list(map(_gguf_value, value))
        (kind,) = {item[:4] for item in items or [bytes(4)]}
        return struct.pack("<I4sQ", 9, kind, len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, bytes):
        return value
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}[type(value)]
    return struct.pack(f"<I{code}", kind, value)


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
