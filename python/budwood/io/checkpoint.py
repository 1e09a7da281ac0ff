"""A model folder's weights, in one file or in shards, read as if they were one file."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, NotFoundError
from budwood.io import quantized
from budwood.io.dtypes import decode
from budwood.io.gguf.reader import MARKER
from budwood.io.layout import TensorEntry
from budwood.io.paths import StrPath, as_path, excerpt
from budwood.io.reader import MissingTensorError, TensorFile, open_tensors
from budwood.io.text import read_json_object

if TYPE_CHECKING:
    from budwood._core import PackedWeight
    from budwood.tensors import Tensor

INDEX_SUFFIX = ".index.json"
# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _Place(NamedTuple):
    """A tensor of a file, or the part of it at `index`."""

    file: TensorFile
    name: str
    index: Any = ...

    @property
    def entry(self) -> TensorEntry:
        entry = self.file.entries[self.name]
        if self.index is ...:
            return entry
        part = self.file.raw(self.name)[self.index]
        return TensorEntry(entry.dtype, part.shape, part.nbytes)


class Checkpoint:
    """Tensors by name across a model's files, with the methods of `TensorFile`.

    Attributes:
        path: The index, or the only file.
        files: Every file, in the order of their names.
        format: The first file's.
        metadata: Every file's, merged.
        entries: Each tensor's dtype, shape and bytes, by name.
    """

    def __init__(self, path: Path, files: list[TensorFile], places: dict[str, _Place]) -> None:
        self._places = places
        self.path = path
        self.files = files
        self.format = files[0].format
        self.metadata = {key: value for file in files for key, value in file.metadata.items()}
        self.entries = {name: place.entry for name, place in places.items()}

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {len(self.entries)} tensors in {len(self.files)} files>"

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """Some of the tensors. `names` maps the name that each is to have to its present one."""
        return Checkpoint(self.path, self.files, {new: self._place(old) for new, old in names.items()})

    def unstacked(self, parts: Mapping[str, tuple[str, Any]]) -> "Checkpoint":
        """With views of some tensors in their place. `parts` gives each view's tensor and its index there."""
        stacks = {stack for stack, _ in parts.values()}
        places = {name: place for name, place in self._places.items() if name not in stacks}
        places |= {name: self._place(stack)._replace(index=index) for name, (stack, index) in parts.items()}
        return Checkpoint(self.path, self.files, places)

    def file_of(self, name: str) -> TensorFile:
        """The file that holds a tensor."""
        return self._place(name).file

    def raw(self, name: str) -> NDArray[Any]:
        """A read-only view of the stored elements, with bf16 and f8 as unsigned integers."""
        file, stored, index = self._place(name)
        view: NDArray[Any] = file.raw(stored)[index]
        return view

    def float32(self, name: str) -> NDArray[np.float32]:
        """The values, in a new C-ordered f32 array."""
        return decode(self.raw(name), self.entries[name].dtype)

    def tensor(self, name: str) -> "Tensor":
        """A tensor over the mapped bytes, copied only if misaligned. Changes never reach the file."""
        file, stored, index = self._place(name)
        return file.tensor(stored) if index is ... else file.tensor(stored)[index]

    def packed(self, name: str, format: str | None = None) -> "PackedWeight | None":
        """A matrix that is stored quantised, with no detour through floats; in `format`, if given."""
        file, stored, _ = self._place(name)
        return file.packed(stored, format)

    def release(self, name: str | None = None) -> None:
        """Give back the memory of a tensor, or of them all. Views stay valid, but may lose changes."""
        for file in self.files if name is None else [self.file_of(name)]:
            file.release(name and self._place(name).name)

    def _place(self, name: str) -> _Place:
        if name not in self._places:
            raise MissingTensorError(f"{self.path} has no tensor {excerpt(name)}")
        return self._places[name]


def open_checkpoint(path: StrPath, *, unwrap: bool = True) -> Checkpoint:
    """Open a model's folder, a shard index or a single file, reading only headers."""
    path = as_path(path)
    if (path / MARKER).is_file():
        return _whole(_open_gguf(path))
    if path.is_dir():
        path = _find_weights(path)
    if not path.name.endswith(INDEX_SUFFIX):
        file = open_tensors(path, unwrap=unwrap)
        return _whole(quantized.QuantizedFile(file) if quantized.KEY in file.metadata else file)

    weight_map = read_index(path)
    shards = sorted(set(weight_map.values()))
    if missing := [shard for shard in shards if not (path.parent / shard).is_file()]:
        raise NotFoundError(
            f"{path.parent} lacks {len(missing)} of its {len(shards)} shards, among them "
            f"{excerpt(missing[0])}; download or copy the model again"
        )
    files = {shard: open_tensors(path.parent / shard, unwrap=unwrap) for shard in shards}
    # As in transformers, a tensor that the index omits still counts.
    places = {name: _Place(file, name) for file in files.values() for name in file.entries}
    for name, shard in weight_map.items():
        if name not in files[shard]:
            raise FormatError(
                f"{path} places {excerpt(name)} in {excerpt(shard)}, which lacks it; "
                "are the files from different versions of the model?"
            )
        places[name] = _Place(files[shard], name)
    return Checkpoint(path, list(files.values()), places)


def _whole(file: TensorFile) -> Checkpoint:
    return Checkpoint(file.path, [file], {name: _Place(file, name) for name in file})


def _open_gguf(folder: Path) -> TensorFile:
    from budwood.io.gguf.model import GGUFModel

    return GGUFModel(Path(read_json_object(folder / MARKER)["path"]))


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard, which is the name of a file beside the index."""
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise FormatError(f'{path} has no "weight_map" from tensors to files')
    shards = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard.isprintable() or len(shard.encode()) > 255:
            raise FormatError(f"{path} gives no file name for {excerpt(name)}")
        # Only the name is judged: in the hub's cache, every shard is a link that leaves the folder.
        shards[name] = PurePosixPath(shard).name
        if shards[name] in ("", "..") or shard.removeprefix("./") != shards[name] or "\\" in shard:
            raise FormatError(f"{path} names the shard {excerpt(shard)}, which is outside its folder")
    return shards


def choose_weights(names: Collection[str], preferred: tuple[str, ...] = WEIGHT_FILES) -> str | None:
    """Which of a folder's or repository's files holds the weights, or indexes them."""
    if standard := next((name for name in preferred if name in names), None):
        return standard
    # macOS leaves a `._` twin beside each file on a foreign disk.
    visible = [name for name in names if "/" not in name and not name.startswith((".", "adapter"))]
    for suffix in (f".safetensors{INDEX_SUFFIX}", ".safetensors"):
        candidates = [name for name in visible if name.endswith(suffix)]
        if len(candidates) == 1 and "-of-" not in candidates[0]:
            return candidates[0]
    return None


def _find_weights(folder: Path) -> Path:
    names = [item.name for item in folder.iterdir()]
    if chosen := choose_weights(names):
        return folder / chosen
    if "adapter_config.json" in names:
        raise NotFoundError(
            f"{folder} holds an adapter, not a model; name its base model, and it as the adapter"
        )
    if any("-of-" in name for name in names):
        raise NotFoundError(f"{folder} has shards but no {WEIGHT_FILES[1]}; download or copy that too")
    if any(name.endswith(".gguf") for name in names):
        raise NotFoundError(f"{folder} has only GGUF weights, which are read as a model, not as tensors")
    raise NotFoundError(
        f"{folder} has no weights: expected {WEIGHT_FILES[0]}, {WEIGHT_FILES[2]} or their index"
    )
