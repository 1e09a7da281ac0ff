"""Multimodal models, of which Budwood runs the text model. Their other towers are never read."""

from budwood.models.config import WRAPPER, Config

# By wrapper: the type of its text model, unless text_config says, and whether it ties the embeddings.
WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}

# transformers' AutoModelForCausalLM opens these as their text model alone, with no `language_model` in paths.
_OPENED_BARE = ("qwen3_5", "qwen3_5_moe")


def text_config(config: Config) -> Config:
    """A wrapper's `text_config`, made whole. Any other config is returned as it is."""
    wrapper = config.get("model_type")
    if not isinstance(wrapper, str) or wrapper not in WRAPPERS:
        return config
    model_type, ties = WRAPPERS[wrapper]
    text = config.section("text_config") if config.has("text_config") else config
    fields = {"model_type": model_type, **text}
    if fields["model_type"] == wrapper:
        fields["model_type"] = model_type
    tied = config.flag("tie_word_embeddings", ties) or text.flag("tie_word_embeddings")
    fields["tie_word_embeddings"] = tied
    if config.has("eos_token_id"):
        fields["eos_token_id"] = config["eos_token_id"]
    return Config(fields if wrapper in _OPENED_BARE else {**fields, WRAPPER: wrapper}, text.source)
