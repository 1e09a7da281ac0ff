"""Finding an adapter's files, and opening them as named tensors whatever the container."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from budwood.errors import FormatError, NotFoundError
from budwood.io.paths import StrPath, as_path, open_input
from budwood.io.reader import TensorFile, open_tensors
from budwood.lora.adapter import LazyTensor
from budwood.lora.algebra.changes import Array

FILE_SUFFIXES = (".safetensors", ".sft", ".pt", ".pth", ".ckpt", ".bin", ".gguf")
CHECKPOINT_FORMAT = "budwood-checkpoint"
CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


@dataclass(frozen=True)
class Container:
    """A file's tensors and metadata. `remarks` say what the file holds beyond them."""

    format: str
    tensors: dict[str, LazyTensor]
    metadata: Mapping[str, str]
    remarks: list[str] = field(default_factory=list)


def is_adapter_folder(path: Path) -> bool:
    """Whether a folder is one adapter, as PEFT and MLX save them, and not a collection."""
    return any((path / name).exists() for name in (CONFIG_FILE, *WEIGHT_FILES))


def find_weights(path: Path) -> Path:
    """The file that holds an adapter's tensors."""
    if not path.is_dir():
        return path
    for name in WEIGHT_FILES:
        if (path / name).exists() or (path / name).is_symlink():
            return path / name
    if (path / CONFIG_FILE).exists():
        raise NotFoundError(f"{path} has {CONFIG_FILE} but no {WEIGHT_FILES[0]}; download or copy that too")
    raise NotFoundError(f"{path} holds no adapter: it has no {CONFIG_FILE}; name an adapter's file or folder")


def open_container(path: Path) -> Container:
    """Read a file's header, telling its format by its content."""
    if path.is_file():
        with open_input(path) as file:
            if file.read(4) == b"GGUF":
                from budwood.lora.formats.gguf_reading import open_gguf

                return open_gguf(path)
    tensors = open_tensors(path)
    if tensors.metadata.get("format") == CHECKPOINT_FORMAT:  # its keys would pass for an adapter's
        raise FormatError(
            f"{path}: it is a training checkpoint, not an adapter; name its folder once the run has ended"
        )
    remarks = []
    if tensors.ignored_globals:
        remarks.append(f"the pickle names code, which was not run: {', '.join(tensors.ignored_globals)}")
    if tensors.left_out:
        remarks.append(f"tensors outside its weights were not read: {', '.join(tensors.left_out[:20])}")
    return Container(tensors.format, _numbered(lazy_tensors(tensors)), tensors.metadata, remarks)


def _numbered(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """cloneofsimo's pickles are a bare list, up and down by turns; give them the keys of its safetensors."""
    if len(tensors) % 2 or list(tensors) != [str(index) for index in range(len(tensors))]:
        return tensors
    return {f"unet:{i // 2}:{'down' if i % 2 else 'up'}": tensor for i, tensor in enumerate(tensors.values())}


def local_if_file(name: StrPath) -> StrPath:
    """A name with a tensor file's suffix as a path, so that a mistyped one is not looked for on the hub."""
    return as_path(name) if as_path(name).suffix.lower() in FILE_SUFFIXES else name


def lazy_tensors(file: TensorFile) -> dict[str, LazyTensor]:
    """A file's tensors, none of which stays in memory once it has been read."""
    return {
        key: LazyTensor(entry.dtype, entry.shape, partial(_read, file, key))
        for key, entry in file.entries.items()
    }


def _read(file: TensorFile, key: str) -> Array:
    values = file.float32(key)
    file.release()
    return values
