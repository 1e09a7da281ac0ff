"""Choosing one GGUF model among a folder's or a repository's files."""

import re
from collections.abc import Collection
from pathlib import Path

from budwood.errors import InvalidArgumentError, NotFoundError
from budwood.io.gguf.reader import PART, part_names
from budwood.io.hub.repository import Repository


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each model. Vision towers are not models."""
    files = (name for name in names if name.endswith(".gguf") and not name.rpartition("/")[2].startswith("."))
    return sorted({PART.sub(r"\1-00001-of-\2.gguf", name) for name in files if "mmproj" not in name})


def only_model(folder: Path, names: Collection[str]) -> Path | None:
    """The model among a folder's files, if there is one."""
    if len(models := models_among(names)) > 1:
        raise InvalidArgumentError(
            f"{folder} holds {len(models)} GGUF models; name one, such as {folder / models[0]}"
        )
    return folder / models[0] if models else None


def find_tagged(repository: Repository, tag: str) -> Path:
    """The first part of the model that a tag names, with all of its parts in the cache."""
    cached = repository.cached_files()
    if (parts := _tagged(cached, tag)) and cached.issuperset(parts):
        return repository.snapshot / parts[0]
    _, listed = repository.list_files()
    if not (parts := _tagged(listed, tag)):
        raise NotFoundError(
            f"{repository.name} has no GGUF file for {tag}{tag_advice(repository.name, listed)}"
        )
    first, *_ = map(repository.fetch, parts)
    return first


def tag_advice(name: str, listed: Collection[str]) -> str:
    """Advice on naming one of a repository's GGUF models, if it has any."""
    stems = (re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file) for file in models_among(listed))
    tags = sorted({re.split("[-./]", stem)[-1] for stem in stems})
    return f"; name one of {', '.join(tags)}, as in {name}:{tags[0]}" if tags else ""


def _tagged(listed: Collection[str], tag: str) -> list[str]:
    """The files of the GGUF model that a tag names: its type of quantisation, or its whole name."""
    pattern = re.compile(
        rf"(^|[-./]|(?<![A-Z]\d)_){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE
    )
    matches = [name for name in models_among(listed) if pattern.search(name)]
    return part_names(min(matches, key=len)) if matches else []
