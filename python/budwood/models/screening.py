"""Beside int4 layers, an int8 head is up to half of all that a token reads. A screen reads less of it."""

from budwood._core import PackedWeight
from budwood.errors import explain_memory
from budwood.models.causal_lm import CausalLM
from budwood.nn import Batch
from budwood.tensors import no_grad, topk

_LARGE_CHANNELS = 32  # as many as a screen takes
_PROBE_TOKENS = 8


def screen_head(model: CausalLM) -> None:
    """If the model is in fast int4, let its head estimate all but the likeliest tokens' logits from int4."""
    layers, head = model.adaptable().values(), model.lm_head.weight
    if not isinstance(head, PackedWeight) or (head.format, head.compute) != ("int8", "fast"):
        return
    if not any(isinstance(layer.weight, PackedWeight) and layer.weight.format == "int4" for layer in layers):
        return
    with explain_memory("making an int4 copy of the head", "--compute precise needs none"):
        screened = head.with_screen(_large_channels(model))
    for layer in layers:
        if layer.weight is head:  # tied weights stay tied
            layer.weight = screened


def _large_channels(model: CausalLM) -> list[int]:
    """The largest channels of the body's output. They are much the same for any tokens."""
    # From the vocabulary's first half, since its end may be padding or another modality's.
    step = model.vocab_size // (2 * _PROBE_TOKENS)
    tokens = [step * (place + 1) for place in range(min(_PROBE_TOKENS, model.context_length))]
    with no_grad():
        hidden = model.hidden(Batch([tokens]))
    energy = (hidden * hidden).sum(0)
    channels: list[int] = topk(energy, min(_LARGE_CHANNELS, len(energy))).indices.tolist()
    return channels
