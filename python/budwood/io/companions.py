"""The small files beside a model's or an adapter's weights that say how its text is written."""

from pathlib import Path

from budwood.io.atomic import copy_file

TEMPLATE_FOLDER = "additional_chat_templates"
LABELS_FILE = "budwood_labels.txt"
PROMPT_FILE = "budwood_prompt.json"
GENERATION_FILE = "generation_config.json"  # beside an adapter, it only names more end tokens
COMPANIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
    f"{TEMPLATE_FOLDER}/*.jinja",
    PROMPT_FILE,
    LABELS_FILE,
)
# What makes a folder one of sentence-transformers.
SENTENCE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
)


def copy_companions(source: Path, folder: Path, *others: str) -> None:
    """Copy those that `source` has, and the files that match `others`."""
    for pattern in (*COMPANIONS, *others):
        for path in source.glob(pattern):
            copy_file(path, folder / path.relative_to(source))
