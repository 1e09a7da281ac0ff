"""Finding a model or an adapter: in a folder, then in the Hugging Face cache, then on the hub.

huggingface_hub is slow to import and may connect even when told to use local files only. So the cache is
read here, by its documented layout, and the library is imported only to download.
"""

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from budwood.errors import BudwoodError, DownloadError, InvalidArgumentError, NotFoundError, WriteError
from budwood.io.checkpoint import INDEX_SUFFIX, WEIGHT_FILES, choose_weights, read_index
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object

_NAME = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+/-]{0,200}")
_COMMIT = re.compile("[0-9a-f]{40}")


class _Kind(NamedTuple):
    """The files that make a repository usable."""

    noun: str
    config: str
    weights: tuple[str, ...]
    extras: tuple[str, ...] = ()  # patterns
    tokenizers: tuple[tuple[str, ...], ...] = ()  # only the first set that a repository has is needed


_MODEL = _Kind(
    "model",
    "config.json",
    WEIGHT_FILES,
    extras=(
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/*.jinja",
    ),
    tokenizers=(("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",)),
)
_CONFIG = _Kind("model", "config.json", weights=())
_ADAPTER = _Kind("adapter", "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"))


def find_model(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's folder. Of a hub model, only the config, the tokenizer and one set of weights are fetched.

    `revision`, or a name's `@revision`, is a branch, tag or commit. A cached model is used as it is, with
    no network call, even if its branch has moved on since.
    """
    return _find(name_or_folder, revision, _MODEL)


def find_config(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's config.json, found as `find_model` finds a model. Nothing else is fetched."""
    return _find(name_or_folder, revision, _CONFIG) / _CONFIG.config


def find_adapter(name_or_path: StrPath, revision: str | None = None) -> Path:
    """An adapter's file or folder. A PEFT adapter on the hub is found as `find_model` finds a model."""
    return _find(name_or_path, revision, _ADAPTER)


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads, by its own environment variables."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return as_path(os.path.expandvars(folder))


def _find(given: StrPath, revision: str | None, kind: _Kind) -> Path:
    path = as_path(given)
    if os.path.exists(path):  # noqa: PTH110  (Path's version raises for a name that is too long)
        if kind is not _ADAPTER and not path.is_dir():
            raise InvalidArgumentError(f"{path} is a file; name the model's folder, which holds config.json")
        if revision is not None:
            raise InvalidArgumentError(f"{path} is on disk, and only a hub {kind.noun} has revisions")
        return path

    name, _, suffix = os.fspath(given).partition("@")
    # Only a few early models have no owner, so an adapter without one is a mistyped folder.
    if not isinstance(given, str) or not _NAME.fullmatch(name) or (kind is _ADAPTER and "/" not in name):
        hint = "; name it as owner/name, without the address" if "://" in name else ""
        raise NotFoundError(f"{given} does not exist, and is not the name of a hub {kind.noun}{hint}")
    if suffix and revision not in (None, suffix):
        raise InvalidArgumentError(f"{given} names another revision than {revision!r}")
    revision = revision or suffix or "main"
    if not _REVISION.fullmatch(revision):
        raise InvalidArgumentError(f"{revision!r} is not a branch, tag or commit")

    repository = cache_folder() / f"models--{name.replace('/', '--')}"
    snapshot = _cached_snapshot(repository, revision, kind)
    if snapshot and _is_complete(snapshot, kind):
        return snapshot
    try:
        return _download(name, revision, repository, kind)
    except DownloadError:
        if snapshot:  # it has the weights, and whoever needs a missing file will say so
            return snapshot
        raise


def _cached_snapshot(repository: Path, revision: str, kind: _Kind) -> Path | None:
    """The revision's folder, if it has the config and all of the weights."""
    try:
        commit = revision if _COMMIT.fullmatch(revision) else (repository / "refs" / revision).read_text()
        snapshot = repository / "snapshots" / commit.strip()
        present = _files_in(snapshot)
        weights = _weight_files(present, kind)
        if kind.config in present and (weights or not kind.weights):
            shards = [shard for file in weights for shard in _shards(snapshot / file)]
            return snapshot if present.issuperset(shards) else None
    except (OSError, UnicodeError):
        pass
    return None


def _is_complete(snapshot: Path, kind: _Kind) -> bool:
    """Whether a snapshot has its small files too. Another program may have fetched the weights alone."""
    present = _files_in(snapshot)
    try:
        # Recent versions of the library leave the repository's list of files here.
        listed = read_json_object(snapshot.parents[1] / "trees" / f"{snapshot.name}.json")["files"]
        return present.issuperset(_small_files(listed, kind))
    except (BudwoodError, OSError, KeyError, TypeError):
        return not kind.tokenizers or any(map(present.issuperset, kind.tokenizers))


def _files_in(folder: Path) -> set[str]:
    # A link to a deleted blob is no file.
    return {item.relative_to(folder).as_posix() for item in folder.rglob("*") if item.is_file()}


def _weight_files(listed: Collection[str], kind: _Kind) -> list[str]:
    """The file of weights or their index, if the kind needs one and there is one."""
    chosen = choose_weights(listed, kind.weights) if kind.weights else None
    return [chosen] if chosen else []


def _shards(weights: Path) -> list[str]:
    return sorted(set(read_index(weights).values())) if weights.name.endswith(INDEX_SUFFIX) else []


def _small_files(listed: Collection[str], kind: _Kind) -> list[str]:
    tokenizer = next((names for names in kind.tokenizers if all(name in listed for name in names)), ())
    return [
        name
        for pattern in (kind.config, *kind.extras, *tokenizer)
        for name in fnmatch.filter(listed, pattern)
    ]


def _download(name: str, revision: str, repository: Path, kind: _Kind) -> Path:
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    if offline.upper() in ("1", "ON", "YES", "TRUE"):
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        raise DownloadError(
            f"{name} is not a folder, its revision {revision} is not fully cached, and {variable} forbids "
            "downloading; unset that variable"
        )

    import huggingface_hub

    def fetch(file: str) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(name, file, revision=revision, cache_dir=repository.parent)
        )

    try:
        info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=30)
        listed = {sibling.rfilename for sibling in info.siblings or ()}
        weights = _weight_files(listed, kind)
        if kind.config not in listed or (kind.weights and not weights):
            raise _unusable(name, listed, kind)
        snapshot = fetch(kind.config).parent
        revision = snapshot.name  # the commit, so that the files belong together even if the branch moves
        # Weights go last, so a snapshot that has them is never the remains of an interrupted download.
        for file in _small_files(listed, kind):
            fetch(file)
        for file in weights:
            for shard in _shards(fetch(file)):
                fetch(shard)
    except BudwoodError:
        raise
    except Exception as error:  # the HTTP client's errors differ between versions, and share no other base
        raise _explain(error, name, revision, kind) from error
    return snapshot


def _unusable(name: str, listed: set[str], kind: _Kind) -> NotFoundError:
    if kind is _MODEL and _ADAPTER.config in listed:
        return NotFoundError(f"{name} is an adapter, not a model; name its base model, and it as the adapter")
    if kind is _MODEL and any(file.endswith(".gguf") for file in listed):
        return NotFoundError(f"{name} has only GGUF weights; use the model's safetensors release")
    lacking = kind.config if kind.config not in listed else kind.weights[0]
    return NotFoundError(
        f"{name} is on the hub, but is no {kind.noun} that Budwood reads: it has no {lacking}"
    )


def _explain(error: Exception, name: str, revision: str, kind: _Kind) -> BudwoodError:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the library's wrapper for any request that failed
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(f"{name} is gated: ask for access at {constants.ENDPOINT}/{name}, then {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFoundError(f"{name} has no branch, tag or commit {revision!r}")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        bad_token = "Invalid credentials" in error.response.headers.get("X-Error-Message", "")
        # The hub answers 401 for an absent repository, so as not to reveal which private ones exist.
        if status in (401, 404) and not bad_token:
            at = "" if revision == "main" else f" at revision {revision!r}"
            return NotFoundError(
                f"{name} is neither a folder nor a hub {kind.noun}{at}; check the spelling, "
                f"or if it is private, {log_in}"
            )
        hint = "try again later" if status == 429 or status >= 500 else f"check the name, and {log_in}"
        if status == 401:
            hint = f"the token is wrong or has expired; {log_in}"
        return DownloadError(f"{name} is not a folder, and the hub answered HTTP {status} for it; {hint}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return WriteError(
            f"cannot store {name} in {cache_folder()}: {error.strerror}; set HF_HOME to use another folder"
        )
    cause = str(error).partition("\n")[0][:150] or type(error).__name__
    return DownloadError(
        f"{name} is not a folder, and could not be downloaded from {constants.ENDPOINT} ({cause}); check the "
        "connection and try again, which keeps the files already fetched"
    )
