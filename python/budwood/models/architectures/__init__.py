"""One file per architecture, found by the `model_type` of config.json and imported only then."""

import pkgutil
from pathlib import Path

from budwood.errors import UnsupportedError
from budwood.models.architectures.wrappers import WRAPPERS, text_config
from budwood.models.base import PreTrainedModel
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config

# By `model_type`: the file, and the class in it.
ARCHITECTURES = {
    "gpt2": "gpt2:GPT2",
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "ministral3": "ministral3:Ministral3",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5_moe:Qwen35Moe",
    "smollm3": "smollm3:SmolLM3",
    "gemma3_text": "gemma3:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "granite": "granite:Granite",
    "lfm2": "lfm2:Lfm2",
    "lfm2_moe": "lfm2_moe:Lfm2Moe",
    "lfm3": "lfm3:Lfm3",
    "olmo3": "olmo3:Olmo3",
    "phi3": "phi3:Phi3",
}
ENCODERS = {
    "bert": "bert:Bert",
    "distilbert": "distilbert:DistilBert",
    "roberta": "roberta:Roberta",
    "xlm-roberta": "roberta:XLMRoberta",
    "mpnet": "mpnet:MPNet",
    "modernbert": "modernbert:ModernBert",
}


def is_encoder(config: Config) -> bool:
    """Whether the model reads a text in both directions, and so cannot continue it."""
    named = any(config.get("model_type") == known for known in ENCODERS)
    return named or (
        bool(config.get("use_bidirectional_attention")) and config.get("model_type") == "gemma3_text"
    )


def build(config: Config, folder: Path) -> CausalLM:
    """The language model that `config` describes, with placeholders for its weights."""
    if is_encoder(config):
        raise UnsupportedError(
            f"{config.source} describes an encoder ({config['model_type']}), which writes no text; use "
            "budwood.Encoder or `budwood embed`, or train it with --objective classify or embed"
        )
    model = build_any(config, folder)
    assert isinstance(model, CausalLM)
    return model


def build_any(config: Config, folder: Path) -> PreTrainedModel:
    """`build`, for an encoder too."""
    known = ARCHITECTURES | ENCODERS
    config.choice("model_type", dict.fromkeys([*known, *WRAPPERS]))
    config = text_config(config)
    architecture = pkgutil.resolve_name(f"{__name__}.{config.choice('model_type', known)}")
    model: PreTrainedModel = architecture(Config({**architecture.defaults, **config}, config.source), folder)
    return model
