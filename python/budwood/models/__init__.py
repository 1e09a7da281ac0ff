"""Language models and their tokenizers, loaded from Hugging Face's files.

A model is a body under a head. `architectures/` has a file for each family, built from `layers/` and
`heads.py`; `loading/` moves weights between checkpoints and models; `pretrained.py` joins the two.
"""

from budwood.models.causal_lm import CausalLM
from budwood.models.config import generation_defaults
from budwood.models.pretrained import load_model, load_model_and_tokenizer
from budwood.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "CausalLM",
    "Tokenizer",
    "generation_defaults",
    "load_model",
    "load_model_and_tokenizer",
    "load_tokenizer",
]
