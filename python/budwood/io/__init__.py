"""Files. Each format has a folder: `safetensors`, `torch` and `gguf` for tensors, and `tables` for rows.

`reader` opens a tensor file by its content, `checkpoint` a model's shards, and `hub` finds either by name.
Only making a `Tensor` needs more than NumPy.
"""

from budwood.io.reader import TensorEntry, TensorFile, open_tensors
from budwood.io.safetensors.metadata import ModelMetadata
from budwood.io.safetensors.writer import TensorWriter, stream_tensors
from budwood.io.serialization import LoadedTensors, load, save

__all__ = [
    "LoadedTensors",
    "ModelMetadata",
    "TensorEntry",
    "TensorFile",
    "TensorWriter",
    "load",
    "open_tensors",
    "save",
    "stream_tensors",
]
