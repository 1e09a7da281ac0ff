"""Modules, layers and losses, with PyTorch's names and defaults."""

from budwood.nn import functional, init, utils
from budwood.nn.activations import (
    ELU,
    GELU,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    LogSoftmax,
    Mish,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from budwood.nn.attention import MultiheadAttention
from budwood.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from budwood.nn.linear import Embedding, Linear
from budwood.nn.lora import LoRA
from budwood.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from budwood.nn.module import Module
from budwood.nn.norms import BatchNorm1d, LayerNorm, RMSNorm
from budwood.nn.parameter import Parameter
from budwood.nn.ragged import (
    Batch,
    KVCache,
    KVSpec,
    causal_attention,
    embed_positions,
    embed_tokens,
    project,
    rope,
    rotary_table,
    select_logit_rows,
)

__all__ = [
    "ELU",
    "GELU",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Batch",
    "BatchNorm1d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "KVCache",
    "KVSpec",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRA",
    "LogSoftmax",
    "MSELoss",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "causal_attention",
    "embed_positions",
    "embed_tokens",
    "functional",
    "init",
    "project",
    "rope",
    "rotary_table",
    "select_logit_rows",
    "utils",
]
