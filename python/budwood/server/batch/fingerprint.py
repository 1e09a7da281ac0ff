"""The digest of everything that decides a job's answers, by which an output is recognised as its own."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from budwood.generation import LLM
from budwood.generation.defaults import ModelDefaults
from budwood.io.companions import PROMPT_FILE
from budwood.io.hub import find_adapter
from budwood.io.paths import StrPath
from budwood.server.batch.rows import FIELDS, RowDefaults

_MODEL_FILES = (
    "*config.json",
    "tokenizer.json",
    "chat_template.*",
    "*.safetensors",
    "*.gguf",
    "*model*.bin",
    PROMPT_FILE,
)
# What version 0.1.0 lacked, each with the value that leaves the digest as it was then.
_LATER_OPTIONS = {
    **dict.fromkeys(("system", "prompt_template", "chat_template_kwargs", "reply_format")),
    "prompt_column": None,
    "header": None,
    "compute": "precise",
}
_NEWLY_READ = (
    "max_tokens",
    "min_tokens",
    "stop",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "no_repeat_ngram_size",
)


def model_files(llm: LLM, adapters: Mapping[str, StrPath]) -> dict[str, Path]:
    """The files that decide the answers, by names that do not depend on where they lie."""
    folders = {"": llm.model.folder} | {name: find_adapter(path) for name, path in adapters.items()}
    if llm.default_adapter:
        folders["/"] = llm.default_adapter
    files: dict[str, Path] = {}
    for name, folder in folders.items():
        found = (
            [folder] if folder.is_file() else [file for kind in _MODEL_FILES for file in folder.glob(kind)]
        )
        files |= {f"{name}/{file.name}": file for file in found}
    return files


def changes_since_first_release(llm: LLM, model_defaults: ModelDefaults, defaults: RowDefaults) -> list[str]:
    """Why version 0.1.0 would have answered the same job otherwise."""
    base, tokenizers = llm.tokenizer, list(map(llm.tokenizer_for, llm.adapters))
    least, most = model_defaults.lengths
    bounds_length = least or (most and most < llm.model.context_length)
    reasons = {
        "a kept field is now used too": any(name in FIELDS for name in defaults.keep),
        "an answer now stops at the end of a turn": base.stop_token_ids != base.end_token_ids,
        "more of the generation config is honoured": bounds_length
        or any(getattr(model_defaults.config, name) for name in _NEWLY_READ),
        "an adapter's own tokenizer or prompts are used": any(
            (own.templates, own.stop_token_ids, own.vocab_size)
            != (base.templates, base.stop_token_ids, base.vocab_size)
            for own in tokenizers
        ),
    }
    return [reason for reason, holds in reasons.items() if holds]


def job_digest(
    files: Mapping[str, Path], options: Mapping[str, Any], max_length: int, defaults: RowDefaults
) -> str:
    """The first half of a fingerprint. Threads, ranks, batch sizes and drafts change no answer."""
    later = [(name, options[name]) for name, old in _LATER_OPTIONS.items() if options.get(name, old) != old]
    setup = (options["weights"], options["kv"], max_length, *later)
    settings = sorted((name, value) for name, value in vars(defaults.config).items() if value is not None)
    digest = hashlib.sha256(repr((setup, settings, defaults.adapter, defaults.keep)).encode())
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            digest.update(ascii(name).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def renewed(digest: str) -> str:
    """The digest of a job that has such changes, which tells its rows from those of version 0.1.0."""
    return hashlib.sha256(digest.encode()).hexdigest()[:12]
