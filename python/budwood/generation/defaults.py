"""What a model's generation_config.json asks for, with the meaning that transformers gives it."""

import math
from dataclasses import dataclass, field
from typing import Any

from budwood.checks import real_number, whole_number
from budwood.errors import UnsupportedError
from budwood.generation.config import GenerateConfig
from budwood.models.causal_lm import CausalLM
from budwood.models.config import generation_defaults, read_end_tokens

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_SAME = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size")
# What Budwood lacks, each with the value that asks for nothing.
_LACKING: dict[str, Any] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
_LACKING_FILTERS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclass(frozen=True)
class ModelDefaults:
    """A model's own settings.

    Attributes:
        lengths: `min_length` and `max_length`, which count the prompt's tokens too.
        lacking: A setting that Budwood cannot honour, if there is one.
    """

    config: GenerateConfig = field(default_factory=GenerateConfig)
    lengths: tuple[int, int | None] = (0, None)
    lacking: str | None = None

    def complete(self, config: GenerateConfig, prompt_length: int) -> None:
        """Fill in what depends on the prompt."""
        least, most = (length and length - prompt_length for length in self.lengths)
        if config.min_tokens is None and least and least > 0:
            config.min_tokens = least
        if config.max_tokens is None and most and most > 0:
            config.max_tokens = most

    def require_honoured(self, config: GenerateConfig) -> None:
        """Refuse a request that leaves the choice of tokens to a method that Budwood lacks."""
        if self.lacking and config.temperature is None and config.strategy is None and config.max_tokens != 0:
            raise UnsupportedError(
                f"{self.lacking} is not supported; set the temperature (0 is greedy) to go on without it"
            )


def model_defaults(model: object, has_tokenizer: bool = True) -> ModelDefaults:
    """What a loaded model's files say; nothing for a user's own model."""
    if not isinstance(model, CausalLM):
        return ModelDefaults()
    saved = generation_defaults(model.folder)
    names = _RENAMED | {name: name for name in _SAME}
    config = GenerateConfig(**{ours: saved[theirs] for theirs, ours in names.items() if saved.get(theirs)})

    def source(name: str) -> str:
        return f"{name} in the generation config of {model.folder}"

    if saved.get("do_sample"):
        config.temperature = real_number(source("temperature"), saved.get("temperature", 1), least=0)
    if "top_k" in saved:  # some authors write -1 for no limit
        config.top_k = max(0, whole_number(source("top_k"), saved["top_k"], least=-1))
    for name, most in (("top_p", 1), ("min_p", 1), ("repetition_penalty", math.inf)):
        if name in saved:
            setattr(config, name, real_number(source(name), saved[name], 0, most))
    if not has_tokenizer:  # which would know these end tokens, and its own
        config.eos_token_id = [token for token in read_end_tokens(model.folder) if token < model.vocab_size]
        config.stop = None
    least, longest = (
        whole_number(source(name), saved.get(name, 0), 0) for name in ("min_length", "max_length")
    )
    neutral = _LACKING | (_LACKING_FILTERS if saved.get("do_sample") else {})
    lacking = next((name for name, value in neutral.items() if saved.get(name, value) != value), None)
    return ModelDefaults(config, (least, longest or None), lacking and source(lacking))
