"""Writing a GGUF file a tensor at a time, through the `gguf` package."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood.errors import InvalidArgumentError, import_extra
from budwood.io.atomic import atomic_file
from budwood.io.dtypes import ELEMENTS, encode
from budwood.progress import ProgressCallback, tracked

_PIECE_ELEMENTS = 1 << 18  # the temporaries of rounding a piece stay in the cache


class PlannedTensor(NamedTuple):
    """A tensor that is computed only when its turn comes."""

    dtype: str
    shape: tuple[int, ...]
    values: Callable[[], NDArray[np.float32]]


def write_file(
    path: Path,
    architecture: str,
    fields: Mapping[str, Any],
    tensors: Mapping[str, PlannedTensor],
    progress: ProgressCallback | None = None,
) -> None:
    """Write atomically. A whole number is stored as uint32, one in a list as int32, and a float as f32."""
    gguf = import_extra("gguf", "gguf")
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in fields.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, (dtype, shape, _) in tensors.items():
        kind = gguf.GGMLQuantizationType[dtype]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.float32, int(np.prod(shape)) // block * block_bytes, kind)
    with atomic_file(path) as file:
        writer.fout, writer.state = [file], gguf.WriterState.EMPTY  # it would open a path of its own
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, (dtype, _, values) in tracked(tensors.items(), "Writing", progress):
            writer.write_padding(file, file.tell())
            for piece in _encoded(name, values(), dtype):
                file.write(np.ascontiguousarray(piece).data)
        writer.write_padding(file, file.tell())


def _encoded(name: str, values: NDArray[np.float32], dtype: str) -> Iterable[NDArray[Any]]:
    gguf = import_extra("gguf", "gguf")
    kind = gguf.GGMLQuantizationType[dtype]
    rows = values.reshape(-1, values.shape[-1])
    step = max(1, _PIECE_ELEMENTS // rows.shape[1])
    limit = np.inf if dtype in ("F32", "BF16") else 65520  # where f16 rounds to infinity
    for start in range(0, len(rows), step):
        piece = np.ascontiguousarray(rows[start : start + step])
        if not np.abs(piece).max() < limit:
            raise InvalidArgumentError(f"{name} holds NaN, infinity, or a value too large for {dtype}")
        yield encode(piece, dtype) if dtype in ELEMENTS else gguf.quantize(piece, kind)
