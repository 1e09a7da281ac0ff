"""One file per architecture, found by the `model_type` of config.json."""

from pathlib import Path

from budwood.errors import UnsupportedError
from budwood.models.architectures.bert import Bert
from budwood.models.architectures.distilbert import DistilBert
from budwood.models.architectures.gemma3 import Gemma3
from budwood.models.architectures.gemma4 import Gemma4
from budwood.models.architectures.gpt2 import GPT2
from budwood.models.architectures.granite import Granite
from budwood.models.architectures.lfm2 import Lfm2
from budwood.models.architectures.lfm2_moe import Lfm2Moe
from budwood.models.architectures.lfm3 import Lfm3
from budwood.models.architectures.llama import Llama
from budwood.models.architectures.ministral3 import Ministral3
from budwood.models.architectures.mistral import Mistral
from budwood.models.architectures.modernbert import ModernBert
from budwood.models.architectures.mpnet import MPNet
from budwood.models.architectures.olmo3 import Olmo3
from budwood.models.architectures.phi3 import Phi3
from budwood.models.architectures.qwen2 import Qwen2
from budwood.models.architectures.qwen3 import Qwen3
from budwood.models.architectures.qwen3_5 import Qwen35
from budwood.models.architectures.qwen3_5_moe import Qwen35Moe
from budwood.models.architectures.qwen3_moe import Qwen3Moe
from budwood.models.architectures.roberta import Roberta, XLMRoberta
from budwood.models.architectures.smollm3 import SmolLM3
from budwood.models.architectures.wrappers import WRAPPERS, text_config
from budwood.models.base import PreTrainedModel
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config

ARCHITECTURES = (
    *(GPT2, Llama, Mistral, Ministral3, Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe, SmolLM3),
    *(Gemma3, Gemma4, Granite, Lfm2, Lfm2Moe, Lfm3, Olmo3, Phi3),
)
ENCODERS = (Bert, DistilBert, Roberta, XLMRoberta, MPNet, ModernBert)


def is_encoder(config: Config) -> bool:
    """Whether the model reads a text in both directions, and so cannot continue it."""
    named = any(config.get("model_type") == known.model_type for known in ENCODERS)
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
    known = {architecture.model_type: architecture for architecture in (*ARCHITECTURES, *ENCODERS)}
    config.choice("model_type", dict.fromkeys([*known, *WRAPPERS]))
    config = text_config(config)
    architecture = config.choice("model_type", known)
    model: PreTrainedModel = architecture(Config({**architecture.defaults, **config}, config.source), folder)
    return model
