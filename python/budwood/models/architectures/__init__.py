"""One file per architecture, found by the `model_type` of config.json."""

from pathlib import Path

from budwood.models.architectures.gemma3 import Gemma3
from budwood.models.architectures.gpt2 import GPT2
from budwood.models.architectures.llama import Llama
from budwood.models.architectures.mistral import Mistral
from budwood.models.architectures.qwen2 import Qwen2
from budwood.models.architectures.qwen3 import Qwen3
from budwood.models.architectures.smollm3 import SmolLM3
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config

ARCHITECTURES = (GPT2, Llama, Mistral, Qwen2, Qwen3, SmolLM3, Gemma3)


def build(config: Config, folder: Path) -> CausalLM:
    """The model that `config` describes, with placeholders for its weights."""
    architecture = config.choice("model_type", {known.model_type: known for known in ARCHITECTURES})
    model: CausalLM = architecture(Config({**architecture.defaults, **config}, config.source), folder)
    return model
