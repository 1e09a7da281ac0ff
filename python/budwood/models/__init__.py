"""Language models and their tokenizers, loaded from Hugging Face's files."""

from budwood.models.causal_lm import CausalLM
from budwood.models.config import generation_defaults
from budwood.models.loading.pretrained import load_model, load_model_and_tokenizer
from budwood.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "CausalLM",
    "Tokenizer",
    "generation_defaults",
    "load_model",
    "load_model_and_tokenizer",
    "load_tokenizer",
]
