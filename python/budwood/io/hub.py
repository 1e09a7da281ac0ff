"""Finding a model, an adapter or a data set: in a folder, then in the Hugging Face cache, then on the hub.

huggingface_hub is slow to import and may connect even when told to use local files only. So the cache is
read here, by its documented layout, and the library is imported only to download.
"""

import contextlib
import fnmatch
import os
import re
import warnings
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, Self

from budwood.errors import BudwoodError, DownloadError, InvalidArgumentError, NotFoundError, WriteError
from budwood.io.atomic import write_json
from budwood.io.checkpoint import INDEX_SUFFIX, WEIGHT_FILES, choose_weights, read_index
from budwood.io.companions import SENTENCE_FILES
from budwood.io.gguf.reader import MARKER, is_gguf, models_among, part_names
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

_NAME = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+/-]{0,200}")
_TAGGED = re.compile(r"([^:/]+/[^:/]+):([\w.-]+)", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")


class _Kind(NamedTuple):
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
_MODEL = _Kind("model", "config.json", WEIGHT_FILES, _EXTRAS, _TOKENIZERS)
_CONFIG = _Kind("model", "config.json", weights=())
_ADAPTER = _Kind(
    "adapter",
    "adapter_config.json",
    ("adapter_model.safetensors", "adapter_model.bin"),
    _EXTRAS,
    _TOKENIZERS[:1],
)


_DATASET = _Kind("data set", "", ())


class _IsAdapterError(NotFoundError):
    """A hub name that was taken for a model's is an adapter's."""


def find_model(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's folder. Of a hub model, only the config, the tokenizer and one set of weights are fetched.

    `revision`, or a name's `@revision`, is a branch, tag or commit. A cached model is used as it is, with
    no network call, even if its branch has moved on since.

    A GGUF model is named by its file, or on the hub as `owner/name:Q4_K_M`. It is given a folder in the
    cache.
    """
    return _find(name_or_folder, revision, _MODEL)


def find_config(name_or_folder: StrPath, revision: str | None = None) -> Path:
    """A model's config.json, found as `find_model` finds a model. Nothing else is fetched."""
    return _find(name_or_folder, revision, _CONFIG) / _CONFIG.config


def find_adapter(name_or_path: StrPath, revision: str | None = None) -> Path:
    """An adapter's file or folder. A PEFT adapter on the hub is found as `find_model` finds a model."""
    return _find(name_or_path, revision, _ADAPTER)


def find_model_and_adapter(name_or_folder: StrPath) -> tuple[StrPath, Path | None]:
    """A model's name as it is, or for an adapter's, the base that its config names and its own folder."""
    adapter = _as_adapter(name_or_folder)
    if adapter is None:
        return name_or_folder, None
    config = read_json_object(adapter / _ADAPTER.config)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(base, str) or not base:
        raise NotFoundError(
            f"{name_or_folder} holds an adapter, not a model, and does not name its base; "
            "name the base model, and it as the adapter"
        )
    # A relative path was written from somewhere above the adapter.
    for folder in (Path(), *adapter.absolute().parents):
        if os.path.exists(found := folder / base):  # noqa: PTH110
            return found, adapter
    return f"{base}@{revision}" if revision and "@" not in base else base, adapter


def _as_adapter(given: StrPath) -> Path | None:
    path = as_path(given)
    if os.path.exists(path):  # noqa: PTH110
        is_model = (path / _MODEL.config).exists() and any((path / name).exists() for name in WEIGHT_FILES)
        return path if not is_model and (path / _ADAPTER.config).is_file() else None
    name, _, revision = os.fspath(given).partition("@")
    if not (_NAME.fullmatch(name) and _cached_snapshot(_repository(name), revision or "main", _ADAPTER)):
        try:
            find_model(given)
        except _IsAdapterError:
            return find_adapter(given)
        return None
    return None if _cached_snapshot(_repository(name), revision or "main", _MODEL) else find_adapter(given)


class HubDataset:
    """A data set's files on the hub. `part` is the file or folder within it that was named, if any."""

    def __init__(self, name: str, revision: str, part: str) -> None:
        self.name, self.revision, self.part = name, revision, part
        self._repository = _repository(name, "datasets")

    @classmethod
    def named(cls, given: StrPath, suffixes: Collection[str]) -> Self | None:
        """The data set at owner/name[@revision][/part], unless that looks more like a path on disk."""
        if not isinstance(given, str):
            return None
        text = given.removeprefix("hf://datasets/")
        owner, name, part = (*text.split("/", 2), "", "")[:3]
        name, _, revision = name.partition("@")
        is_local = os.path.exists(owner) or PurePosixPath(name).suffix.lower() in suffixes  # noqa: PTH110
        if not (name and _NAME.fullmatch(f"{owner}/{name}")) or (text == given and is_local):
            return None
        return cls(f"{owner}/{name}", _checked_revision(revision or "main"), part.strip("/"))

    @property
    def files(self) -> list[str]:
        """The path of each file."""
        return self._listing[1]

    @property
    def files_in_part(self) -> list[str]:
        """Those within the folder that was named."""
        return [file for file in self.files if file.startswith(self.part and f"{self.part}/")]

    def fetch(self, file: str) -> Path:
        """One file, from the cache if it is there."""
        commit = self._listing[0]
        if (cached := self._repository / "snapshots" / commit / file).is_file():
            return cached
        with _online(self.name, self.revision, _DATASET):
            import huggingface_hub

            options = {"repo_type": "dataset", "revision": commit, "cache_dir": self._repository.parent}
            return Path(huggingface_hub.hf_hub_download(self.name, file, **options))  # type: ignore[call-overload]

    @cached_property
    def _listing(self) -> tuple[str, list[str]]:
        """The commit and its files. Like a model, a data set stays at the commit that was first seen."""
        note = _listing_path(Path(f"{self._repository.name}--{self.revision.replace('/', '--')}"))
        with contextlib.suppress(BudwoodError, OSError, KeyError):
            known = read_json_object(note)
            return known["commit"], known["files"]
        with _online(self.name, self.revision, _DATASET):
            import huggingface_hub

            info = huggingface_hub.HfApi().dataset_info(self.name, revision=self.revision, timeout=30)
        commit, files = str(info.sha), sorted(sibling.rfilename for sibling in info.siblings or ())
        _note(note, {"commit": commit, "files": files})
        return commit, files


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads, by its own environment variables."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return as_path(os.path.expandvars(folder))


def _find(given: StrPath, revision: str | None, kind: _Kind) -> Path:
    path = as_path(given)
    if os.path.exists(path):  # noqa: PTH110  (Path's version raises for a name that is too long)
        if revision is not None:
            raise InvalidArgumentError(f"{path} is on disk, and only a hub {kind.noun} has revisions")
        return path if kind is _ADAPTER else _local_model(path)

    name, _, suffix = os.fspath(given).partition("@")
    name, tag = (
        tagged.groups() if kind is not _ADAPTER and (tagged := _TAGGED.fullmatch(name)) else (name, None)
    )
    if name.endswith(".gguf") and not tag:
        raise NotFoundError(f"{given} does not exist; a GGUF file on the hub is named as owner/name:Q4_K_M")
    # Only a few early models have no owner, so an adapter without one is a mistyped folder.
    if not isinstance(given, str) or not _NAME.fullmatch(name) or (kind is _ADAPTER and "/" not in name):
        hint = "; name it as owner/name, without the address" if "://" in name else ""
        raise NotFoundError(f"{given} does not exist, and is not the name of a hub {kind.noun}{hint}")
    if suffix and revision not in (None, suffix):
        raise InvalidArgumentError(f"{given} names another revision than {revision!r}")
    revision, repository = _checked_revision(revision or suffix or "main"), _repository(name)
    if tag:
        return _local_model(_cached_gguf(repository, revision, tag) or _download_gguf(name, revision, tag))
    snapshot = _cached_snapshot(repository, revision, kind)
    if not snapshot:
        return _download(name, revision, repository, kind)
    if lacking := _lacking(snapshot, kind):
        try:
            _download(name, snapshot.name, repository, kind)
        except (DownloadError, NotFoundError, WriteError) as error:
            warnings.warn(f"{name} is used as it is cached, without {lacking}: {error}", stacklevel=3)
    return snapshot


def _local_model(path: Path) -> Path:
    """A model's folder as it is, or the one that stands for a GGUF file, or for a folder's only one."""
    if path.is_dir():
        names = [item.name for item in path.iterdir()]
        if (
            MARKER in names
            or choose_weights(names)
            or _ADAPTER.config in names
            or not (models := models_among(names))
        ):
            return path
        if len(models) > 1:
            raise InvalidArgumentError(
                f"{path} holds {len(models)} GGUF models; name one, such as {path / models[0]}"
            )
        path = path / models[0]
    elif not (path.is_file() and (path.suffix == ".gguf" or is_gguf(path))):
        raise InvalidArgumentError(
            f"{path} is a file, and not GGUF; name the model's folder, which holds config.json"
        )
    from budwood.io.gguf.folder import folder_for

    return folder_for(path, _assets() / "gguf")


def _tagged(listed: Collection[str], tag: str) -> list[str]:
    """The files of the GGUF model that a tag names: its type of quantisation, or its whole name."""
    pattern = re.compile(
        rf"(^|[-./]|(?<![A-Z]\d)_){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE
    )
    matches = [name for name in models_among(listed) if pattern.search(name)]
    return part_names(min(matches, key=len)) if matches else []


def _cached_gguf(repository: Path, revision: str, tag: str) -> Path | None:
    with contextlib.suppress(OSError, UnicodeError):
        snapshot = _snapshot(repository, revision)
        present = _files_in(snapshot)
        if (parts := _tagged(present, tag)) and present.issuperset(parts):
            return snapshot / parts[0]
    return None


def _download_gguf(name: str, revision: str, tag: str) -> Path:
    with _online(name, revision, _MODEL):
        import huggingface_hub

        info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=30)
        listed = {sibling.rfilename for sibling in info.siblings or ()}
        if not (parts := _tagged(listed, tag)):
            raise NotFoundError(f"{name} has no GGUF file for {tag}{_gguf_choices(name, listed)}")
        first = Path(
            huggingface_hub.hf_hub_download(name, parts[0], revision=revision, cache_dir=cache_folder())
        )
        commit = first.parents[parts[0].count("/")].name
        for part in parts[1:]:
            huggingface_hub.hf_hub_download(name, part, revision=commit, cache_dir=cache_folder())
    return first


def _gguf_choices(name: str, listed: Collection[str]) -> str:
    """Advice on naming one of a repository's GGUF models, if it has any."""
    stems = (re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file) for file in models_among(listed))
    tags = sorted({re.split("[-./]", stem)[-1] for stem in stems})
    return f"; name one of {', '.join(tags)}, as in {name}:{tags[0]}" if tags else ""


def _checked_revision(revision: str) -> str:
    if not _REVISION.fullmatch(revision):
        raise InvalidArgumentError(f"{revision!r} is not a branch, tag or commit")
    return revision


def _repository(name: str, kind: str = "models") -> Path:
    return cache_folder() / f"{kind}--{name.replace('/', '--')}"


def _snapshot(repository: Path, revision: str) -> Path:
    commit = revision if _COMMIT.fullmatch(revision) else (repository / "refs" / revision).read_text()
    return repository / "snapshots" / commit.strip()


def _cached_snapshot(repository: Path, revision: str, kind: _Kind) -> Path | None:
    """The revision's folder, if it has the config and all of the weights."""
    try:
        snapshot = _snapshot(repository, revision)
        present = _files_in(snapshot)
        weights = _weight_files(present, kind)
        if kind.config in present and (weights or not kind.weights):
            shards = [shard for file in weights for shard in _shards(snapshot / file)]
            return snapshot if present.issuperset(shards) else None
    except (OSError, UnicodeError):
        pass
    return None


def _lacking(snapshot: Path, kind: _Kind) -> str | None:
    """A small file that the hub may have and the snapshot lacks, if another program made it."""
    present = _files_in(snapshot)
    # Recent versions of the library keep a commit's list of files, but only after fetching a whole snapshot.
    for listing in (snapshot.parents[1] / "trees" / f"{snapshot.name}.json", _listing_path(snapshot)):
        with contextlib.suppress(BudwoodError, OSError, KeyError, TypeError):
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


def _assets() -> Path:
    """Budwood's part of huggingface_hub's folder for other programs."""
    return as_path(os.environ.get("HF_ASSETS_CACHE") or cache_folder().parent / "assets") / "budwood"


def _listing_path(snapshot: Path) -> Path:
    """Where Budwood notes a commit's files."""
    return _assets() / "listings" / f"{snapshot.name}.json"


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
    patterns = [kind.config, *kind.extras, *tokenizer]
    if kind.extras and not fnmatch.filter(listed, "[0-9]_Dense/model.safetensors"):
        patterns.append("[0-9]_Dense/pytorch_model.bin")
    return [name for pattern in patterns for name in fnmatch.filter(listed, pattern)]


@contextlib.contextmanager
def _online(name: str, revision: str, kind: _Kind) -> Iterator[None]:
    """Refuse to connect where that is forbidden, and explain whatever goes wrong in the block."""
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    if offline.upper() in ("1", "ON", "YES", "TRUE"):
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        raise DownloadError(
            f"{name} is not a folder, its revision {revision} is not fully cached, and {variable} forbids "
            "downloading; unset that variable"
        )
    try:
        yield
    except BudwoodError:
        raise
    except Exception as error:  # the HTTP client's errors differ between versions, and share no other base
        raise _explain(error, name, revision, kind) from error


def _note(path: Path, listing: dict[str, object]) -> None:
    with contextlib.suppress(OSError):  # without the note, the hub is only asked again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, listing)


def _download(name: str, revision: str, repository: Path, kind: _Kind) -> Path:

    def fetch(file: str) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(name, file, revision=revision, cache_dir=repository.parent)
        )

    with _online(name, revision, kind):
        import huggingface_hub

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
    _note(_listing_path(snapshot), {"files": sorted(listed)})
    return snapshot


def _unusable(name: str, listed: set[str], kind: _Kind) -> NotFoundError:
    if kind is _MODEL and _ADAPTER.config in listed:
        return _IsAdapterError(
            f"{name} is an adapter, not a model; name its base model, and it as the adapter"
        )
    if kind is _MODEL and any(file.endswith(".gguf") for file in listed):
        return NotFoundError(f"{name} has only GGUF weights{_gguf_choices(name, listed)}")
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
        reason = _reason(error)
        bad_token = "Invalid credentials" in reason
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
        answer = f"HTTP {status} ({reason})" if reason else f"HTTP {status}"
        return DownloadError(f"{name} is not a folder, and the hub answered {answer} for it; {hint}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return WriteError(
            f"cannot store {name} in {cache_folder()}: {error.strerror}; set HF_HOME to use another folder"
        )
    cause = str(error).partition("\n")[0][:150] or type(error).__name__
    return DownloadError(
        f"{name} is not a folder, and could not be downloaded from {constants.ENDPOINT} ({cause}); check the "
        "connection and try again, which keeps the files already fetched"
    )


def _reason(error: "HfHubHTTPError") -> str:
    """What the server said of its refusal, in a header or in a body that is no web page."""
    reason = error.response.headers.get("X-Error-Message") or error.server_message or ""
    return "" if reason.lstrip().startswith("<") else " ".join(reason.split())[:300]
