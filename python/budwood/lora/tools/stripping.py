"""`strip`: a copy of an adapter without the metadata that can say who trained it, where and on what."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from budwood.errors import UnsupportedError
from budwood.io.paths import StrPath
from budwood.io.reader import open_tensors
from budwood.io.safetensors.writer import replace_metadata, stream_tensors
from budwood.io.text import parse_json
from budwood.lora.adapter import Adapter
from budwood.lora.formats.config import is_mlx
from budwood.lora.formats.containers import CONFIG_FILE, WEIGHT_FILES
from budwood.lora.formats.keys import EMBEDDED_CONFIG_KEY, PATHS_KEY
from budwood.lora.formats.output import check_output, output_folder
from budwood.lora.formats.peft import write_config
from budwood.lora.formats.reading import load
from budwood.lora.text import with_notes, wrapped
from budwood.wording import counted, some

# Trainers invent keys all the time, so it is the harmless ones that are listed: those that loaders read.
_NEEDED = (
    *("format", EMBEDDED_CONFIG_KEY, PATHS_KEY, "sshs_model_hash"),
    *(
        "ss_network_module",
        "ss_network_dim",
        "ss_network_alpha",
        "ss_base_model_version",
        "ss_v2",
        "ss_clip_skip",
    ),
    *("modelspec.sai_model_spec", "modelspec.architecture", "modelspec.implementation", "modelspec.license"),
    *("modelspec.prediction_type", "modelspec.resolution"),
    *("unet", "text_encoder", "*:rank", "<*>"),  # cloneofsimo's index of its layers and tokens
)
_MLX_FIELDS = ("fine_tune_type", "num_layers", "lora_layers", "lora_parameters", "model")
_PUBLIC_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Stripped:
    """An adapter that has been copied without its private metadata."""

    path: Path
    removed: Sequence[str]
    kept: Sequence[str]
    notes: Sequence[str]

    def __str__(self) -> str:
        lines = wrapped(
            f"Wrote {self.path}: removed {counted(len(self.removed), 'field')}; tensors are untouched"
        )
        for label, keys in (("removed: ", self.removed), ("kept: ", self.kept)):
            lines += wrapped(", ".join(keys), label) if keys else []
        return with_notes(lines, self.notes)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        lists = {"removed": self.removed, "kept": self.kept, "notes": self.notes}
        return {"output": str(self.path), **{name: list(values) for name, values in lists.items()}}


def strip(
    adapter: Adapter | StrPath, output: StrPath, *, keep: str | Sequence[str] = (), overwrite: bool = False
) -> Stripped:
    """Copy an adapter with only the metadata that loaders need, and any that a `keep` wildcard matches.

    The tensors' bytes are copied as they are, so the AutoV3 hash stays. A folder becomes a folder that
    holds only the weights and the config, with local paths taken out of it.
    """
    source = load(adapter)
    path = check_output(output, [source.path], overwrite)
    if source.container == "gguf":
        raise UnsupportedError(
            "cannot strip a GGUF file; `budwood lora convert --to gguf` writes one with no metadata"
        )
    keep = [keep] if isinstance(keep, str) else keep  # letter by letter, a `*` in it would keep everything
    wanted = (*_NEEDED, *keep)
    metadata = {
        k: v for k, v in source.metadata.items() if any(fnmatchcase(k, pattern) for pattern in wanted)
    }
    removed = sorted(source.metadata.keys() - metadata.keys())
    if EMBEDDED_CONFIG_KEY in metadata:
        embedded = parse_json(metadata[EMBEDDED_CONFIG_KEY], EMBEDDED_CONFIG_KEY)
        if private := _private_fields(embedded, keep):
            metadata[EMBEDDED_CONFIG_KEY] = json.dumps(
                {k: v for k, v in embedded.items() if k not in private}
            )
            removed += [f"{EMBEDDED_CONFIG_KEY}:{field}" for field in private]
    notes = [] if source.container == "safetensors" else ["the PyTorch pickle was rewritten as safetensors"]
    if not source.config or path.suffix == ".safetensors":
        notes += [f"its scale is in {CONFIG_FILE}, which was not copied"] if source.config else []
        _copy_tensors(source, path, metadata)
        return Stripped(path, removed, sorted(metadata), notes)

    private = _private_fields(source.config, keep)
    weights = WEIGHT_FILES[2] if source.convention == "mlx" else WEIGHT_FILES[0]
    with output_folder(path, CONFIG_FILE, overwrite) as folder:
        _copy_tensors(source, folder / weights, metadata)
        write_config(folder, {field: value for field, value in source.config.items() if field not in private})
    copied = (source.path.name, CONFIG_FILE)
    if others := sorted(item.name for item in source.path.parent.iterdir() if item.name not in copied):
        notes.append(f"did not copy {some(others, 10)}")
    return Stripped(path, removed + [f"{CONFIG_FILE}:{field}" for field in private], sorted(metadata), notes)


def _private_fields(config: Mapping[str, Any], keep: Sequence[str]) -> list[str]:
    """A base that is named by a local path, and what MLX records of the training run."""

    def is_private(field: str, value: Any) -> bool:
        if field == "model" or field.endswith("base_model_name_or_path"):
            return isinstance(value, str) and not _PUBLIC_NAME.fullmatch(value)
        return is_mlx(config) and field not in _MLX_FIELDS

    return [
        f for f, value in config.items() if is_private(f, value) and not any(fnmatchcase(f, k) for k in keep)
    ]


def _copy_tensors(source: Adapter, path: Path, metadata: Mapping[str, str]) -> None:
    if source.container == "safetensors":
        replace_metadata(source.path, path, metadata)
        return
    file = open_tensors(source.path)
    with stream_tensors(path, file.entries, metadata) as writer:
        for key in file:
            writer.write(key, file.raw(key))
            file.release()
