"""Finding an adapter's files, and opening them as named tensors whatever the container."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from budwood.errors import FormatError, NotFoundError
from budwood.io.gguf.reader import GGUFFile, is_gguf
from budwood.io.reader import open_tensors
from budwood.lora.algebra.lazy import LazyTensor, lazy_tensors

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
    if is_gguf(path):
        file = GGUFFile(path)
        metadata = {
            key: f"{len(value)} values" if isinstance(value, list) and len(value) > 100 else str(value)
            for key, value in file.fields.items()
        }
        return Container("gguf", lazy_tensors(file), metadata)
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
