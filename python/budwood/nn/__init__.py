"""Modules, layers and losses, with PyTorch's names and defaults."""

from budwood import exports
from budwood._core import Batch as Batch
from budwood.nn import functional as functional, init as init, utils as utils
from budwood.nn.activations import (
    ELU as ELU,
    GELU as GELU,
    GLU as GLU,
    Dropout as Dropout,
    Dropout1d as Dropout1d,
    Dropout2d as Dropout2d,
    Flatten as Flatten,
    Identity as Identity,
    LeakyReLU as LeakyReLU,
    LogSigmoid as LogSigmoid,
    LogSoftmax as LogSoftmax,
    Mish as Mish,
    ReLU as ReLU,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    Tanh as Tanh,
    Unflatten as Unflatten,
)
from budwood.nn.attention import MultiheadAttention as MultiheadAttention
from budwood.nn.containers import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    ParameterDict as ParameterDict,
    ParameterList as ParameterList,
    Sequential as Sequential,
)
from budwood.nn.convolution import Conv1d as Conv1d, Conv2d as Conv2d, Fold as Fold, Unfold as Unfold
from budwood.nn.linear import Embedding as Embedding, Linear as Linear
from budwood.nn.lora import LoRA as LoRA
from budwood.nn.losses import (
    BCELoss as BCELoss,
    BCEWithLogitsLoss as BCEWithLogitsLoss,
    CrossEntropyLoss as CrossEntropyLoss,
    HuberLoss as HuberLoss,
    KLDivLoss as KLDivLoss,
    L1Loss as L1Loss,
    MSELoss as MSELoss,
    NLLLoss as NLLLoss,
    SmoothL1Loss as SmoothL1Loss,
)
from budwood.nn.module import Module as Module
from budwood.nn.norms import (
    BatchNorm1d as BatchNorm1d,
    BatchNorm2d as BatchNorm2d,
    BatchNorm3d as BatchNorm3d,
    GroupNorm as GroupNorm,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
)
from budwood.nn.parameter import Parameter as Parameter
from budwood.nn.pooling import (
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AdaptiveMaxPool1d as AdaptiveMaxPool1d,
    AdaptiveMaxPool2d as AdaptiveMaxPool2d,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
)
from budwood.nn.ragged import (
    causal_attention as causal_attention,
    embed_positions as embed_positions,
    embed_tokens as embed_tokens,
    gated_delta_rule as gated_delta_rule,
    project as project,
    rope as rope,
    rotary_table as rotary_table,
    select_logit_rows as select_logit_rows,
    short_conv as short_conv,
)
from budwood.nn.recurrent import (
    GRU as GRU,
    LSTM as LSTM,
    RNN as RNN,
    GRUCell as GRUCell,
    LSTMCell as LSTMCell,
    RNNCell as RNNCell,
)
from budwood.nn.state import (
    KVCache as KVCache,
    KVSpec as KVSpec,
    KVState as KVState,
    LayerState as LayerState,
    RecurrentState as RecurrentState,
    SharedKV as SharedKV,
)
from budwood.nn.transformer import (
    Transformer as Transformer,
    TransformerDecoder as TransformerDecoder,
    TransformerDecoderLayer as TransformerDecoderLayer,
    TransformerEncoder as TransformerEncoder,
    TransformerEncoderLayer as TransformerEncoderLayer,
)

exports.publish(globals(), modules=("functional", "init", "utils"))
