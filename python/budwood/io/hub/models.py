"""Finding a model or an adapter, and choosing which of a repository's files it needs."""

import fnmatch
import os
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from budwood.errors import BudwoodError, DownloadError, InvalidArgumentError, NotFoundError, WriteError
from budwood.io.checkpoint import INDEX_SUFFIX, WEIGHT_FILES, choose_weights, read_index
from budwood.io.companions import SENTENCE_FILES
from budwood.io.gguf.reader import MARKER, is_gguf
from budwood.io.hub.gguf import find_tagged, only_model, tag_advice
from budwood.io.hub.repository import NAME, Repository, assets_folder, listing_path, note_listing
from budwood.io.paths import StrPath, as_path, exists
from budwood.io.text import read_json_object

_TAGGED = re.compile(r"([^:/]+/[^:/]+):([\w.-]+)", re.ASCII)


class Kind(NamedTuple):
    """The files that make a repository usable."""

    noun: str
    config: str
    weights: tuple[str, ...]
    extras: tuple[str, ...] = ()  # patterns
    tokenizers: tuple[tuple[str, ...], ...] = ()  # only the first set that a repository has is needed


_TOKENIZERS = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",), ("vocab.txt",))
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_EXTRAS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *_TEMPLATES,
    "additional_chat_templates/*.jinja",
    "budwood_*",
    *SENTENCE_FILES,
)
MODEL = Kind("model", "config.json", WEIGHT_FILES, _EXTRAS, _TOKENIZERS)
_CONFIG = Kind("model", "config.json", weights=())
ADAPTER = Kind(
    "adapter",
    "adapter_config.json",
    ("adapter_model.safetensors", "adapter_model.bin"),
    _EXTRAS,
    _TOKENIZERS[:1],
)


class IsAdapterError(NotFoundError):
    """A hub name that was taken for a model's is an adapter's."""


def find_model(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's folder. Of a hub model, only the config, the tokenizer and one set of weights are fetched.

    `revision`, or a name's `@revision`, is a branch, tag or commit. A cached model is used as it is, with
    no network call, even if its branch has moved on since.

    A GGUF model is named by its file, or on the hub as `owner/name:Q4_K_M`. It gets a cache folder.
    """
    return _find(name_or_folder, revision, MODEL)


def find_config(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's config.json, found as `find_model` finds a model. Nothing else is fetched."""
    return _find(name_or_folder, revision, _CONFIG) / _CONFIG.config


def find_adapter(name_or_path: StrPath, revision: str | None = None) -> Path:
    """An adapter's file or folder. A PEFT adapter on the hub is found as `find_model` finds a model."""
    return _find(name_or_path, revision, ADAPTER)


def _find(given: StrPath, revision: str | None, kind: Kind) -> Path:
    path = as_path(given)
    if exists(path):
        if revision is not None:
            raise InvalidArgumentError(f"{path} is on disk, and only a hub {kind.noun} has revisions")
        return path if kind is ADAPTER else _local_model(path)

    name, _, suffix = os.fspath(given).partition("@")
    tagged = kind is not ADAPTER and _TAGGED.fullmatch(name)
    name, tag = tagged.groups() if tagged else (name, None)
    if name.endswith(".gguf") and not tag:
        raise NotFoundError(f"{given} does not exist; a GGUF file on the hub is named as owner/name:Q4_K_M")
    # Only a few early models have no owner, so an adapter without one is a mistyped folder.
    if not isinstance(given, str) or not NAME.fullmatch(name) or (kind is ADAPTER and "/" not in name):
        hint = "; name it as owner/name, without the address" if "://" in name else ""
        raise NotFoundError(f"{given} does not exist, and is not the name of a hub {kind.noun}{hint}")
    if suffix and revision not in (None, suffix):
        raise InvalidArgumentError(f"{given} names another revision than {revision!r}")
    repository = Repository(name, revision or suffix, kind.noun)
    if tag:
        return _local_model(find_tagged(repository, tag))
    if not is_cached(repository, kind):
        _download(repository, kind)
    elif lacking := _lacking(repository, kind):
        try:
            _download(Repository(name, repository.snapshot.name, kind.noun), kind)
        except (DownloadError, NotFoundError, WriteError) as error:
            warnings.warn(f"{name} is used as it is cached, without {lacking}: {error}", stacklevel=3)
    return repository.snapshot


def _local_model(path: Path) -> Path:
    """A model's folder as it is, or the one that stands for a GGUF file, or for a folder's only one."""
    if path.is_dir():
        names = [item.name for item in path.iterdir()]
        has_weights = MARKER in names or ADAPTER.config in names or choose_weights(names)
        if has_weights or not (file := only_model(path, names)):
            return path
        path = file
    elif not (path.is_file() and (path.suffix == ".gguf" or is_gguf(path))):
        raise InvalidArgumentError(
            f"{path} is a file, and not GGUF; name the model's folder, which holds config.json"
        )
    from budwood.io.gguf.folder import folder_for

    return folder_for(path, assets_folder() / "gguf")


def is_cached(repository: Repository, kind: Kind) -> bool:
    """Whether the cache has the config and all of the weights."""
    present = repository.cached_files()
    weights = _weight_files(present, kind)
    if kind.config not in present or (kind.weights and not weights):
        return False
    return all(present.issuperset(_shards(repository.snapshot / file)) for file in weights)


def _lacking(repository: Repository, kind: Kind) -> str | None:
    """A small file that the hub may have and the snapshot lacks, if another program made it."""
    snapshot, present = repository.snapshot, repository.cached_files()
    # Recent versions of the library keep a commit's list of files, but only after fetching a whole snapshot.
    for listing in (snapshot.parents[1] / "trees" / f"{snapshot.name}.json", listing_path(snapshot.name)):
        with suppress(BudwoodError, OSError, KeyError, TypeError):
            wanted = _small_files(read_json_object(listing)["files"], kind)
            return next((file for file in wanted if file not in present), None)
    if not kind.tokenizers:
        return None
    if not any(map(present.issuperset, kind.tokenizers)):
        return "any tokenizer"
    config = snapshot / "tokenizer_config.json"
    if present.isdisjoint(_TEMPLATES) and not (
        config.is_file() and b'"chat_template"' in config.read_bytes()
    ):
        return "any chat template"
    return None


def _weight_files(listed: Collection[str], kind: Kind) -> list[str]:
    """The file of weights or their index, if the kind needs one and there is one."""
    chosen = choose_weights(listed, kind.weights) if kind.weights else None
    return [chosen] if chosen else []


def _shards(weights: Path) -> list[str]:
    return sorted(set(read_index(weights).values())) if weights.name.endswith(INDEX_SUFFIX) else []


def _small_files(listed: Collection[str], kind: Kind) -> list[str]:
    tokenizer = next((names for names in kind.tokenizers if all(name in listed for name in names)), ())
    patterns = [kind.config, *kind.extras, *tokenizer]
    if kind.extras and not fnmatch.filter(listed, "[0-9]_Dense/model.safetensors"):
        patterns.append("[0-9]_Dense/pytorch_model.bin")
    return [name for pattern in patterns for name in fnmatch.filter(listed, pattern)]


def _download(repository: Repository, kind: Kind) -> None:
    _, listed = repository.list_files()
    weights = _weight_files(listed, kind)
    if kind.config not in listed or (kind.weights and not weights):
        raise _unusable(repository.name, listed, kind)
    # Weights go last, so a snapshot that has them is never the remains of an interrupted download.
    for file in (*_small_files(listed, kind), *weights):
        for shard in _shards(repository.fetch(file)):
            repository.fetch(shard)
    commit = repository.snapshot.name
    note_listing(commit, commit, listed)


def _unusable(name: str, listed: Collection[str], kind: Kind) -> NotFoundError:
    if kind is MODEL and ADAPTER.config in listed:
        return IsAdapterError(
            f"{name} is an adapter, not a model; name its base model, and it as the adapter"
        )
    if kind is MODEL and any(file.endswith(".gguf") for file in listed):
        return NotFoundError(f"{name} has only GGUF weights{tag_advice(name, listed)}")
    lacking = kind.config if kind.config not in listed else kind.weights[0]
    return NotFoundError(
        f"{name} is on the hub, but is no {kind.noun} that Budwood reads: it has no {lacking}"
    )
