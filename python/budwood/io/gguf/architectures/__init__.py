"""llama.cpp's architectures: what each calls a model's settings and tensors, and how it stores them.

Adapters and whole models share these tables. `config` gives the model that llama.cpp would run from some
metadata, so a setting that does not survive the round trip is one that GGUF cannot express.
"""

from budwood.errors import UnsupportedError
from budwood.io.gguf.architectures.base import Architecture
from budwood.io.gguf.architectures.gemma import Gemma, Gemma2, Gemma3, Gemma4
from budwood.io.gguf.architectures.lfm import Lfm2, Lfm2Moe, Lfm3
from budwood.io.gguf.architectures.others import GPT2, Granite, Mistral3, Olmo2, Phi3, SmolLM3
from budwood.io.gguf.architectures.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe

ARCHITECTURES = {
    known.name: known()
    for known in (
        *(Architecture, Mistral3, SmolLM3, Granite, Olmo2, Phi3, GPT2, Gemma, Gemma2, Gemma3, Gemma4),
        *(Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe, Lfm2, Lfm2Moe, Lfm3),
    )
}


def architecture_of(model_type: object) -> Architecture:
    """The one that a config's `model_type` is written as."""
    for architecture in ARCHITECTURES.values():
        if model_type in architecture.model_types:
            return architecture
    known = ", ".join(kind for architecture in ARCHITECTURES.values() for kind in architecture.model_types)
    raise UnsupportedError(f"GGUF is written for {known}, and this model is {model_type!r}")
