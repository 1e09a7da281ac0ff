"""Tensor files: safetensors and PyTorch checkpoints. Only making a `Tensor` needs more than NumPy."""

from budwood.io.metadata import ModelMetadata
from budwood.io.reader import TensorEntry, TensorFile, open_tensors
from budwood.io.serialization import LoadedTensors, load, save
from budwood.io.writer import TensorWriter, stream_tensors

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
