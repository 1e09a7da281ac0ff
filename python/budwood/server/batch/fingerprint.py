"""The digest of everything that decides a job's answers, by which an output is recognised as its own."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from budwood.generation import LLM
from budwood.io.hub import find_adapter
from budwood.io.paths import StrPath
from budwood.server.batch.rows import RowDefaults

_MODEL_FILES = (
    "*config.json",
    "tokenizer.json",
    "chat_template.*",
    "*.safetensors",
    "*.gguf",
    "*model*.bin",
    "budwood_prompt.json",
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


def job_digest(files: Mapping[str, Path], precision: object, defaults: RowDefaults) -> str:
    """The first half of a fingerprint. Threads, ranks, batch sizes and drafts change no answer."""
    settings = {name: value for name, value in vars(defaults.config).items() if value is not None}
    digest = hashlib.sha256(
        repr((precision, sorted(settings.items()), defaults.adapter, defaults.keep)).encode()
    )
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            digest.update(ascii(name).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]
