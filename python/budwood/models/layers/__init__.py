"""The parts that bodies are built from. Each is called with its input and the pass's `ForwardContext`."""

from budwood.models.layers.attention import Attention, HeadNorm
from budwood.models.layers.context import ForwardContext, split
from budwood.models.layers.conv import ShortConv
from budwood.models.layers.experts import ExpertSpec, Router, SparseMLP
from budwood.models.layers.mlp import GatedMLP
from budwood.models.layers.placeholders import (
    MAX_LAYERS,
    MAX_WIDTH,
    Renamable,
    embedding,
    linear,
    placeholder,
)
from budwood.models.layers.spec import ACTIVATIONS, FULL, SLIDING, DecoderSpec, read_layer_types, read_windows

__all__ = [
    "ACTIVATIONS",
    "FULL",
    "MAX_LAYERS",
    "MAX_WIDTH",
    "SLIDING",
    "Attention",
    "DecoderSpec",
    "ExpertSpec",
    "ForwardContext",
    "GatedMLP",
    "HeadNorm",
    "Renamable",
    "Router",
    "ShortConv",
    "SparseMLP",
    "embedding",
    "linear",
    "placeholder",
    "read_layer_types",
    "read_windows",
    "split",
]
