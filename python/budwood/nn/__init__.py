"""Modules, layers and losses, with PyTorch's names and defaults."""

from typing import TYPE_CHECKING

from budwood import exports
from budwood.nn import functional as functional, init as init, utils as utils
from budwood.nn.activations import (
    ELU as ELU,
    GELU as GELU,
    Dropout as Dropout,
    Flatten as Flatten,
    Identity as Identity,
    LeakyReLU as LeakyReLU,
    LogSoftmax as LogSoftmax,
    Mish as Mish,
    ReLU as ReLU,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    Tanh as Tanh,
)
from budwood.nn.attention import MultiheadAttention as MultiheadAttention
from budwood.nn.containers import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    ParameterDict as ParameterDict,
    ParameterList as ParameterList,
    Sequential as Sequential,
)
from budwood.nn.linear import Embedding as Embedding, Linear as Linear
from budwood.nn.lora import LoRA as LoRA
from budwood.nn.losses import (
    BCELoss as BCELoss,
    BCEWithLogitsLoss as BCEWithLogitsLoss,
    CrossEntropyLoss as CrossEntropyLoss,
    L1Loss as L1Loss,
    MSELoss as MSELoss,
    NLLLoss as NLLLoss,
    SmoothL1Loss as SmoothL1Loss,
)
from budwood.nn.module import Module as Module
from budwood.nn.norms import BatchNorm1d as BatchNorm1d, LayerNorm as LayerNorm, RMSNorm as RMSNorm
from budwood.nn.parameter import Parameter as Parameter
from budwood.nn.ragged import (
    Batch as Batch,
    KVCache as KVCache,
    KVSpec as KVSpec,
    causal_attention as causal_attention,
    embed_positions as embed_positions,
    embed_tokens as embed_tokens,
    project as project,
    rope as rope,
    rotary_table as rotary_table,
    select_logit_rows as select_logit_rows,
)

if not TYPE_CHECKING:
    __all__ = [*exports.exported_names(globals()), "functional", "init", "utils"]
