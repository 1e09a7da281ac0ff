"""A GGUF model as a folder: its config and tokenizer in transformers' files, beside links to its parts.

The folder is written once, in the cache. Whatever reads a model's folder then reads GGUF too.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from budwood.errors import FormatError, OverwriteError, WriteError
from budwood.io.atomic import atomic_folder, write_text
from budwood.io.companions import GENERATION_FILE, PROMPT_FILE
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.gguf.model import GGUFModel
from budwood.io.gguf.reader import MARKER, part_names
from budwood.io.gguf.vocabulary import end_tokens, read_vocabulary
from budwood.io.paths import exists, naming
from budwood.io.text import parse_json

# A tuned model's chat template starts with Jinja that adds its prompts, up to this comment. Budwood takes
# them from `PROMPT_KEY` instead, where a user can override them.
PROMPT_KEY = "budwood.prompt_format"
END_OF_PROMPTS = "{# The model's own template follows. #}"
# The keys under `general.sampling.`, each with its name in generation_config.json and its type.
SAMPLING: dict[str, tuple[str, type]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}

_VERSION = 2  # raised when a file would be translated differently


def folder_for(path: Path, cache: Path) -> Path:
    """The folder for a file as it is now. Where the cache is read-only, it lasts as long as the process."""
    path = path.absolute()  # not resolved: in the hub's cache, the other parts lie beside the link
    parts = [path.with_name(name) for name in part_names(path.name)]
    states = [
        (os.fspath(part), (s := part.stat()).st_size, s.st_mtime_ns, s.st_ino)
        for part in parts
        if part.exists()
    ]
    digest = hashlib.sha256(ascii((_VERSION, states)).encode()).hexdigest()
    folder = cache / f"{parts[0].stem[:80]}-{digest[:16]}"
    if not exists(folder / MARKER):
        model = GGUFModel(path)
        with naming(path):
            files = _files(model)
        try:
            _write(folder, files, parts)
        except (OverwriteError, WriteError):
            if not exists(folder / MARKER):  # another process may have been first
                folder = Path(tempfile.mkdtemp(prefix="budwood-")) / folder.name
                atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
                _write(folder, files, parts)
    return folder


def _write(folder: Path, files: dict[str, str], parts: list[Path]) -> None:
    with atomic_folder(folder) as staging:
        for name, text in files.items():
            write_text(staging / name, text)
        for part in parts:
            (staging / (part.name if len(parts) > 1 else "model.gguf")).symlink_to(part)
        write_text(staging / MARKER, json.dumps({"path": os.fspath(parts[0])}))


def _files(model: GGUFModel) -> dict[str, str]:
    metadata = Metadata(model.parts[0].fields)
    vocabulary = metadata.section("tokenizer.ggml")
    tokens = {
        "eos_token_id": [end for end in end_tokens(vocabulary) if 0 <= end < model.config["vocab_size"]]
    }
    files: dict[str, Fields] = {
        "config.json": model.config | tokens,
        GENERATION_FILE: _sampling(metadata.section("general.sampling")) | tokens,
    }
    if vocabulary.get("model", str, "none") not in ("none", "no_vocab"):
        files["tokenizer.json"], named = read_vocabulary(vocabulary, metadata.get("general.name", str, ""))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _templates(metadata)}
        files["tokenizer_config.json"] = settings | named
    if PROMPT_KEY in metadata:
        files[PROMPT_FILE] = parse_json(metadata.get(PROMPT_KEY, str), PROMPT_KEY)
        if not isinstance(files[PROMPT_FILE], dict):
            raise FormatError(f"{PROMPT_KEY} must hold a JSON object")
    return {name: json.dumps(content, ensure_ascii=False) for name, content in files.items()}


def _sampling(metadata: Metadata) -> Fields:
    settings: Fields = {
        name: metadata.get(key, kind) for key, (name, kind) in SAMPLING.items() if key in metadata
    }
    return settings | ({"do_sample": True} if settings.get("temperature") else {})


def _templates(metadata: Metadata) -> str | list[dict[str, str]] | None:
    key = "tokenizer.chat_template"
    keys = {"default": key} | {name: f"{key}.{name}" for name in metadata.items(f"{key}s", str, [])}
    sources = {name: metadata.get(key, str) for name, key in keys.items() if key in metadata}
    if PROMPT_KEY in metadata:
        sources = {name: source.rpartition(END_OF_PROMPTS)[2] for name, source in sources.items()}
    if sources.keys() <= {"default"}:
        return sources.get("default")
    return [{"name": name, "template": source} for name, source in sources.items()]
