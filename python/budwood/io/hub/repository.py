"""A repository on the hub, and its copy in the cache.

huggingface_hub is slow to import and may connect even when told to use local files only. So the cache is
read here, by its documented layout, and the library is imported only to download.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from budwood.errors import InvalidArgumentError
from budwood.io.atomic import write_json
from budwood.io.hub.failures import online
from budwood.io.paths import as_path, exists

NAME = re.compile(r"(?!.*(--|\.\.))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
DATA_SET = "data set"

_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+/-]{0,200}")
_COMMIT = re.compile("[0-9a-f]{40}")


class Repository:
    """One revision of a repository. `noun` is what it should hold: a model, an adapter or a `DATA_SET`.

    The first download fixes the commit, so that the files belong together even if the branch moves.
    """

    def __init__(self, name: str, revision: str | None, noun: str) -> None:
        self.name, self.revision, self.noun = name, revision or "main", noun
        if not _REVISION.fullmatch(self.revision):
            raise InvalidArgumentError(f"{revision!r} is not a branch, tag or commit")
        self.commit = self.revision if _COMMIT.fullmatch(self.revision) else None
        self._type = "dataset" if noun == DATA_SET else "model"
        self.folder = cache_folder() / f"{self._type}s--{name.replace('/', '--')}"

    @property
    def snapshot(self) -> Path:
        """Where the cache has the files. It has none of a branch that was never fetched."""
        commit = self.commit or (self.folder / "refs" / self.revision).read_text().strip()
        return self.folder / "snapshots" / commit

    def cached_files(self) -> set[str]:
        """The paths of those that are in the cache. A link to a deleted blob is no file."""
        try:
            snapshot = self.snapshot
            return {item.relative_to(snapshot).as_posix() for item in snapshot.rglob("*") if item.is_file()}
        except (OSError, UnicodeError):
            return set()

    def list_files(self) -> tuple[str, list[str]]:
        """Ask the hub for the revision's commit, and for the paths of its files."""
        with online(self.name, self.revision, self.noun, cache_folder()):
            from huggingface_hub import HfApi

            revision = self.commit or self.revision
            info: Any = HfApi().repo_info(self.name, revision=revision, repo_type=self._type, timeout=30)
        return str(info.sha), sorted(sibling.rfilename for sibling in info.siblings or ())

    def fetch(self, file: str) -> Path:
        """One file, from the cache if it is there."""
        if self.commit and exists(cached := self.snapshot / file):
            return cached
        with online(self.name, self.revision, self.noun, cache := cache_folder()):
            from huggingface_hub import hf_hub_download

            revision = self.commit or self.revision
            path = Path(
                hf_hub_download(self.name, file, repo_type=self._type, revision=revision, cache_dir=cache)
            )
        self.commit = path.parents[file.count("/")].name
        return path


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads, by its own environment variables."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return as_path(os.path.expandvars(folder))


def assets_folder() -> Path:
    """Budwood's part of huggingface_hub's folder for other programs."""
    return as_path(os.environ.get("HF_ASSETS_CACHE") or cache_folder().parent / "assets") / "budwood"


def listing_path(key: str) -> Path:
    """Where Budwood notes what the hub listed."""
    return assets_folder() / "listings" / f"{key}.json"


def note_listing(key: str, commit: str, files: list[str]) -> None:
    """Write that note if possible. Without it, the hub is only asked again."""
    with suppress(OSError):
        write_json(listing_path(key), {"commit": commit, "files": files})
