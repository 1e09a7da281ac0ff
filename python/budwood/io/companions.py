"""The small files beside a model's or an adapter's weights that say how its text is written."""

from pathlib import Path

from budwood.io.atomic import copy_file

TEMPLATE_FOLDER = "additional_chat_templates"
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
    "budwood_prompt.json",
    "budwood_labels.txt",
)


def copy_companions(source: Path, folder: Path, *others: str) -> None:
    """Copy those that `source` has, and the files that match `others`."""
    for pattern in (*COMPANIONS, *others):
        for path in source.glob(pattern):
            copy_file(path, folder / path.relative_to(source))
