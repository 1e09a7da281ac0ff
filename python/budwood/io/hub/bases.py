"""An adapter may be named in place of a model. Its config then names the base."""

import os
from pathlib import Path

from budwood.errors import NotFoundError
from budwood.io.checkpoint import WEIGHT_FILES
from budwood.io.hub.models import ADAPTER, MODEL, IsAdapterError, find_adapter, find_model, is_cached
from budwood.io.hub.repository import NAME, Repository
from budwood.io.paths import StrPath, as_path, exists
from budwood.io.text import read_json_object


def find_model_and_adapter(name_or_folder: StrPath) -> tuple[StrPath, Path | None]:
    """A model's name as it is, or for an adapter's, the base that its config names and its own folder."""
    adapter = _as_adapter(name_or_folder)
    if adapter is None:
        return name_or_folder, None
    config = read_json_object(adapter / ADAPTER.config)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(base, str) or not base:
        raise NotFoundError(
            f"{name_or_folder} holds an adapter, not a model, and does not name its base; "
            "name the base model, and it as the adapter"
        )
    # A relative path was written from somewhere above the adapter.
    for folder in (Path(), *adapter.absolute().parents):
        if exists(found := folder / base):
            return found, adapter
    return f"{base}@{revision}" if revision and "@" not in base else base, adapter


def _as_adapter(given: StrPath) -> Path | None:
    path = as_path(given)
    if exists(path):
        is_model = (path / MODEL.config).exists() and any((path / name).exists() for name in WEIGHT_FILES)
        return path if not is_model and (path / ADAPTER.config).is_file() else None
    name, _, revision = os.fspath(given).partition("@")
    if NAME.fullmatch(name) and is_cached(repository := Repository(name, revision, ADAPTER.noun), ADAPTER):
        return None if is_cached(repository, MODEL) else find_adapter(given)
    try:
        find_model(given)
    except IsAdapterError:
        return find_adapter(given)
    return None
