"""The model card in a result's folder."""

import json
from collections.abc import Mapping
from pathlib import Path

from budwood.io.atomic import write_text

CARD = "README.md"
_MARK = "<!-- Written by budwood finetune, which replaces it unless this line is removed. -->"


def write_card(folder: Path, base: str, is_adapter: bool, facts: Mapping[str, object]) -> None:
    """Describe a result, with the front matter that the hub reads."""
    kind = "A LoRA adapter for" if is_adapter else "A fine-tuned copy of"
    front = [f"library_name: {'peft' if is_adapter else 'transformers'}", "tags: [budwood]"]
    front += [] if Path(base).exists() else [f"base_model: {json.dumps(base)}"]  # the hub refuses a path
    # An indented block, in which no text can become markup.
    table = [
        f"    {name:22}{json.dumps(value, ensure_ascii=False)}"
        for name, value in facts.items()
        if value is not None
    ]
    lines = ["---", *front, "---", _MARK, ""]
    lines += [f"{kind} this model, made with Budwood:", "", f"    {json.dumps(base)}", ""]
    lines += ["Give this folder as `--model` to any `budwood` command.", "", "## Training", "", *table]
    write_text(folder / CARD, "\n".join(lines) + "\n")


def is_own_card(path: Path) -> bool:
    """Whether writing here would replace nothing that a person wrote."""
    return not path.exists() or _MARK.encode() in path.read_bytes()
