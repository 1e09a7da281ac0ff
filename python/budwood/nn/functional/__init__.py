"""Layers, activations and losses as functions, with PyTorch's names and defaults."""

from budwood import exports
from budwood.nn.functional.activations import (
    elu as elu,
    gelu as gelu,
    glu as glu,
    leaky_relu as leaky_relu,
    logsigmoid as logsigmoid,
    mish as mish,
    relu as relu,
    silu as silu,
    softplus as softplus,
)
from budwood.nn.functional.attention import scaled_dot_product_attention as scaled_dot_product_attention
from budwood.nn.functional.convolution import (
    conv1d as conv1d,
    conv2d as conv2d,
    fold as fold,
    unfold as unfold,
)
from budwood.nn.functional.layers import (
    batch_norm as batch_norm,
    cosine_similarity as cosine_similarity,
    dropout as dropout,
    dropout1d as dropout1d,
    dropout2d as dropout2d,
    embedding as embedding,
    group_norm as group_norm,
    layer_norm as layer_norm,
    linear as linear,
    normalize as normalize,
    one_hot as one_hot,
    pad as pad,
    rms_norm as rms_norm,
)
from budwood.nn.functional.losses import (
    binary_cross_entropy as binary_cross_entropy,
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    cross_entropy as cross_entropy,
    huber_loss as huber_loss,
    kl_div as kl_div,
    l1_loss as l1_loss,
    mse_loss as mse_loss,
    nll_loss as nll_loss,
    smooth_l1_loss as smooth_l1_loss,
)
from budwood.nn.functional.pooling import (
    adaptive_avg_pool1d as adaptive_avg_pool1d,
    adaptive_avg_pool2d as adaptive_avg_pool2d,
    adaptive_max_pool1d as adaptive_max_pool1d,
    adaptive_max_pool2d as adaptive_max_pool2d,
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
)
from budwood.tensors import log_softmax as log_softmax, sigmoid as sigmoid, softmax as softmax, tanh as tanh

exports.publish(globals())
