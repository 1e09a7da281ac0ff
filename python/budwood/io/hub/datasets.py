"""Data sets on the hub."""

from collections.abc import Collection
from functools import cached_property
from pathlib import PurePosixPath
from typing import Self

from budwood.errors import BudwoodError
from budwood.io.hub.repository import DATA_SET, NAME, Repository, listing_path, note_listing
from budwood.io.paths import StrPath, exists
from budwood.io.text import read_json_object


class HubDataset(Repository):
    """A data set's files. `part` is the file or folder within it that was named, if any."""

    def __init__(self, name: str, revision: str, part: str) -> None:
        super().__init__(name, revision, DATA_SET)
        self.part = part

    @classmethod
    def named(cls, given: StrPath, suffixes: Collection[str]) -> Self | None:
        """The data set at owner/name[@revision][/part], unless that looks more like a path on disk."""
        if not isinstance(given, str):
            return None
        text = given.removeprefix("hf://datasets/")
        owner, name, part = (*text.split("/", 2), "", "")[:3]
        name, _, revision = name.partition("@")
        is_local = exists(owner) or PurePosixPath(name).suffix.lower() in suffixes
        if not (name and NAME.fullmatch(f"{owner}/{name}")) or (text == given and is_local):
            return None
        return cls(f"{owner}/{name}", revision, part.strip("/"))

    @cached_property
    def files(self) -> list[str]:
        """The path of each file. Like a model, a data set stays at the commit that was first seen."""
        key = f"{self.folder.name}--{self.revision.replace('/', '--')}"
        try:
            known = read_json_object(listing_path(key))
            self.commit, files = str(known["commit"]), list(known["files"])
        except (BudwoodError, OSError, KeyError, TypeError):
            self.commit, files = self.list_files()
            note_listing(key, self.commit, files)
        return files

    @property
    def files_in_part(self) -> list[str]:
        """Those within the folder that was named."""
        return [file for file in self.files if file.startswith(self.part and f"{self.part}/")]
