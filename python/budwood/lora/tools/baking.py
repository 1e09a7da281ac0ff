"""`bake`: a copy of a checkpoint with an adapter added in, written one tensor at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from budwood.errors import InvalidArgumentError, UnsupportedError
from budwood.io.atomic import copy_file, write_json
from budwood.io.checkpoint import INDEX_SUFFIX, Checkpoint
from budwood.io.companions import GENERATION_FILE, SENTENCE_FILES, copy_companions
from budwood.io.converted import ConvertedFile
from budwood.io.dtypes import ELEMENTS, is_float
from budwood.io.paths import StrPath
from budwood.io.reader import TensorFile
from budwood.io.safetensors.writer import stream_tensors
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Array, frobenius
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.measures import relative_error
from budwood.lora.formats.output import DType, check_output, output_folder, rounded, stored_dtype
from budwood.lora.formats.reading import load
from budwood.lora.names import FILE_SUFFIXES
from budwood.lora.targets.base import HEAD, Base, Match, Placement, open_base, require_float
from budwood.lora.targets.classifier import CLASSIFIER, architecture, with_labels
from budwood.lora.targets.prefixes import with_prefix
from budwood.lora.targets.vocabulary import resized
from budwood.lora.text import percent, table, with_notes, wrapped
from budwood.progress import ProgressCallback
from budwood.wording import counted, some

# Other copies of the weights, which would be stale beside the baked ones.
_WEIGHT_SUFFIXES = (*FILE_SUFFIXES, ".h5", ".msgpack", ".onnx", ".ot", ".tflite")
_NOTABLE_LOSS = 0.05
_WORST_SHOWN = 5
_HALF_TYPES: tuple[DType, ...] = ("bf16", "f16")
_KEPT_LOSS = 0.02  # the most that `--dtype smallest` lets rounding lose


class Rounding(NamedTuple):
    """The norm of one tensor's change, and of the part that its stored type could not hold."""

    key: str
    dtype: str
    norm: float
    lost: float
    changed: int  # elements that should have moved
    unmoved: int  # those of them that rounded back to where they were

    @property
    def error(self) -> float:
        """What was lost, relative to the change."""
        return relative_error(self)


@dataclass(frozen=True)
class Baked:
    """A checkpoint that has been written with an adapter in it."""

    path: Path
    tensors: Sequence[Rounding]
    notes: Sequence[str]

    @property
    def rounding_error(self) -> float:
        """The norm of what rounding lost, relative to that of the whole change."""
        return relative_error(*self.tensors)

    @property
    def unmoved(self) -> float:
        """The share of the changed elements that rounding put back where they were."""
        return sum(t.unmoved for t in self.tensors) / max(sum(t.changed for t in self.tensors), 1)

    def __str__(self) -> str:
        dtypes = ", ".join(sorted({tensor.dtype for tensor in self.tensors}))
        lines = wrapped(f"Wrote {self.path}: {counted(len(self.tensors), 'tensor')} changed")
        lines += wrapped(
            f"Rounding to {dtypes} lost {percent(self.rounding_error)} of the change (by norm); "
            f"{percent(self.unmoved)} of the changed values did not move."
        )
        if self.rounding_error > _NOTABLE_LOSS:
            worst = sorted(self.tensors, key=lambda tensor: -tensor.error)[:_WORST_SHOWN]
            lines += ["", *table(("Largest losses", "Lost"), [(t.key, percent(t.error)) for t in worst]), ""]
            lines += wrapped(
                "pass --dtype smallest for the smallest type that keeps the change, or --dtype f32", "note: "
            )
        return with_notes(lines, self.notes)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {
            "output": str(self.path),
            "rounding_error": self.rounding_error,
            "unmoved": self.unmoved,
            "tensors": [
                {"name": t.key, "dtype": t.dtype, "norm": t.norm, "rounding_error": t.error}
                for t in self.tensors
            ],
            "notes": list(self.notes),
        }


def bake(
    adapter: Adapter | StrPath,
    base: StrPath,
    output: StrPath,
    *,
    strength: float = 1.0,
    dtype: DType | Literal["smallest"] | None = None,
    prefix: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> Baked:
    """Write `base` with `strength` times the adapter's change added: a folder for a folder, else a file.

    Sums are made in f32 and rounded once, to `dtype` or else to each tensor's own type; "smallest"
    chooses the narrowest that loses under 2% of the change. Every module must match. A tied head is untied if
    the adapter changes it or the embedding. A classifier's head is written whole, whatever the strength.
    """
    if not math.isfinite(strength):
        raise InvalidArgumentError(f"the strength must be finite, not {strength}")
    source, model = with_prefix(load(adapter, base=base), prefix), open_base(base)
    if any(isinstance(layer.checkpoint.files[0], ConvertedFile) for layer in model.layers.values()):
        raise UnsupportedError(
            f"{base} is a converted model; use `budwood export --adapter` or `quantize --adapter`"
        )
    source = model.accommodate(source)
    path = check_output(output, [source.path, model.path], overwrite)
    if path.suffix.lower() == ".gguf":
        raise InvalidArgumentError(
            f"bake writes safetensors; for {path.name}, use `budwood export --adapter`"
        )
    source.require_usable("bake")
    if source.convention == "cloneofsimo":
        raise UnsupportedError(
            f"cannot bake {source.path}: cloneofsimo numbers its layers and does not name them"
        )
    matches = model.match_all(source.modules.values(), "bake")
    if dtype == "smallest":
        dtype = next(
            (t for t in _HALF_TYPES if _Baker(model, matches, strength, t.upper()).keeps_change()), "f32"
        )
    baker = _Baker(model, matches, strength, stored_dtype(dtype), progress)
    notes = [str(problem) for problem in source.problems]
    if baker.untied:
        notes.append("the head was tied to the embedding, and now has its own weight")
    if model.path.is_dir():
        marker = "config.json" if model.config else "model_index.json"
        with output_folder(path, marker, overwrite) as folder:
            notes += baker.write_folder(folder, path)
            if source.folder:
                copy_companions(source.folder, folder, *SENTENCE_FILES, GENERATION_FILE)
    elif len(model.checkpoints[0].files) > 1:
        raise InvalidArgumentError(f"{model.path} is an index of shards; name its folder")
    else:
        baker.write_file(model.checkpoints[0], model.checkpoints[0].files[0], path)
    return Baked(path, baker.roundings, notes)


class _Baker:
    """Copies a base's files, changing the tensors that modules land on."""

    def __init__(
        self,
        base: Base,
        matches: list[Match],
        strength: float,
        dtype: str | None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._base, self._strength, self._dtype, self._progress = base, strength, dtype, progress
        self._work: dict[tuple[Checkpoint, str], list[tuple[Match, Placement]]] = defaultdict(list)
        for match in matches:
            for place in match.placements:
                require_float(place.layer)
                if match.module.shape is not None:
                    self._work[place.layer.checkpoint, place.layer.key].append((match, place))
                if match.module.changes_bias:
                    self._work[place.layer.checkpoint, place.layer.bias_key].append((match, place))
        touched = {place.layer for match in matches for place in match.placements}
        self._head = next((layer for name, layer in base.layers.items() if name.endswith(HEAD)), None)
        self.untied = base.tied is not None and not touched.isdisjoint((base.tied, self._head))
        self.roundings: list[Rounding] = []
        self._shapes = {layer.key: layer.weight.shape for layer in base.resized}
        self._done, self._total = 0, sum(len(checkpoint.entries) for checkpoint in base.checkpoints)

    def keeps_change(self) -> bool:
        """Whether its type holds the changed weights closely enough. Nothing is written."""
        try:
            for (checkpoint, key), work in self._work.items():
                source = key if key in checkpoint or not self._base.tied else self._base.tied.key
                self._changed(
                    key, self._stored(checkpoint.file_of(source), key, source), work, self._dtype or ""
                )
                checkpoint.release()
        except InvalidArgumentError:  # too large for it
            return False
        return relative_error(*self.roundings) <= _KEPT_LOSS

    def write_folder(self, folder: Path, destination: Path) -> list[str]:
        """Write every set of weights, copy the files around them, and return notes on any left behind."""
        base = self._base
        skipped = self._copy_companions(folder, destination)
        for checkpoint in base.checkpoints:
            home = folder / checkpoint.path.parent.relative_to(base.path)
            weight_map: dict[str, str] = {}
            size = 0
            for file in checkpoint.files:
                name = _safetensors_name(file.path.name)
                sizes = self.write_file(checkpoint, file, home / name)
                weight_map |= dict.fromkeys(sizes, name)
                size += sum(sizes.values())
            if checkpoint.path.name.endswith(INDEX_SUFFIX):
                name = _safetensors_name(checkpoint.path.name.removesuffix(INDEX_SUFFIX)) + INDEX_SUFFIX
                write_json(home / name, {"metadata": {"total_size": size}, "weight_map": weight_map})
        if base.config and (self.untied or self._dtype or base.resized or base.head):
            config = with_labels(base.config, base.head.labels) if base.head else base.config
            write_json(folder / "config.json", self._updated(config))
        if base.head and not architecture(base.config).endswith(CLASSIFIER):  # it embeds no longer
            for path in [path for pattern in SENTENCE_FILES for path in folder.glob(pattern)]:
                path.unlink()
        return [f"did not copy other forms of the weights: {some(skipped)}"] if skipped else []

    def write_file(self, checkpoint: Checkpoint, file: TensorFile, path: Path) -> dict[str, int]:
        """Write one file, and return the bytes of each of its tensors."""
        prefix, added = self._base.body_prefix, self._base.head.tensors if self._base.head else {}
        sources = {key: key for key in file.entries if prefix + key not in added}
        added = added if file is checkpoint.files[-1] else {}
        tied, head = self._base.tied, self._head
        if self.untied and tied and head and tied.key in file and head.key not in checkpoint:
            sources[head.key] = tied.key
        entries = {}
        for key, source in sources.items():
            own, shape, _ = file.entries[source]
            shape = self._shapes.get(key, shape)
            entries[prefix + key] = (self._dtype if self._dtype and is_float(own) else own, shape)
        entries |= {key: (self._dtype or "F32", tensor.shape) for key, tensor in added.items()}
        metadata = file.metadata if file.format == "safetensors" else {}
        metadata = {"format": "pt"} | {k: v for k, v in metadata.items() if k != "modelspec.hash_sha256"}
        with stream_tensors(path, entries, metadata) as writer:
            for key, source in sources.items():
                dtype, shape = entries[name := prefix + key]
                if work := self._work.get((checkpoint, key)):
                    writer.write(name, self._changed(key, self._stored(file, key, source), work, dtype))
                elif (dtype, shape) == file.entries[source][:2]:
                    writer.write(name, file.raw(source))
                else:
                    writer.write(name, rounded(self._stored(file, key, source), dtype, key))
                file.release()
                self._done += key == source
                if self._progress:
                    self._progress("Baking", self._done, self._total)
            for key, tensor in added.items():
                writer.write(key, rounded(tensor.read(), entries[key][0], key))
        return {key: math.prod(shape) * ELEMENTS[dtype].bits // 8 for key, (dtype, shape) in entries.items()}

    def _stored(self, file: TensorFile, key: str, source: str) -> Array:
        values = file.float32(source)
        return resized(LazyTensor.of(values), self._shapes[key][0]).read() if key in self._shapes else values

    def _changed(self, key: str, stored: Array, work: list[tuple[Match, Placement]], dtype: str) -> Array:
        change = np.zeros_like(stored)
        for match, (layer, layer_rows, module_rows) in work:
            delta = (
                _weight_change(match)
                if key == layer.key
                else np.asarray(match.module.bias_delta(match.bias()))
            )
            view = change.T if layer.transposed and key == layer.key else change
            delta = delta if module_rows is None else delta[module_rows]
            view[... if layer_rows is None else layer_rows] += delta.reshape(-1, *view.shape[1:])
        change *= np.float32(self._strength)
        result = rounded(stored + change, dtype, key)
        moved = np.subtract(result, stored, out=stored)
        changed, unmoved = np.count_nonzero(change), np.count_nonzero((moved == 0) & (change != 0))
        lost = np.subtract(moved, change, out=moved)
        self.roundings.append(
            Rounding(key, dtype, frobenius(change), frobenius(lost), int(changed), int(unmoved))
        )
        return result

    def _updated(self, config: dict[str, Any]) -> dict[str, Any]:
        config = dict(config)
        if self.untied:
            config["tie_word_embeddings"] = False
        if self._base.resized:
            config["vocab_size"] = self._base.resized[0].weight.shape[0]
        if self._dtype:
            config |= {
                name: ELEMENTS[self._dtype].name for name in ("dtype", "torch_dtype") if name in config
            }
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = self._updated(config["text_config"])
        return config

    def _copy_companions(self, folder: Path, destination: Path) -> list[str]:
        root = self._base.path
        homes = {checkpoint.path.parent for checkpoint in self._base.checkpoints}
        rewritten = {path for c in self._base.checkpoints for path in (c.path, *(f.path for f in c.files))}
        outputs = {folder.resolve(), destination.resolve()}  # either may lie inside the base's folder
        skipped = []
        for item in sorted(root.rglob("*")):
            relative = item.relative_to(root)
            hidden = any(part.startswith(".") for part in relative.parts)
            is_output = any(map(item.parent.resolve().is_relative_to, outputs))
            if hidden or is_output or item in rewritten or not item.is_file():
                continue
            is_weights = item.name.removesuffix(INDEX_SUFFIX).endswith(_WEIGHT_SUFFIXES)
            if is_weights and (item.parent in homes or root in homes or item.parent == root):
                skipped.append(str(relative))
            else:
                copy_file(item, folder / relative)
        return skipped


def _weight_change(match: Match) -> Array:
    module = match.module
    if "base" in module.tensors and module.fits(module.tensors["base"].shape):
        saved = module.tensors["base"].read()  # PEFT loads this in place of the model's own
        return saved - match.weight() + module.delta(saved)
    return module.delta(match.weight() if module.needs_base else None)


def _safetensors_name(name: str) -> str:
    if name.endswith(".safetensors"):
        return name
    return re.sub("^pytorch_model", "model", Path(name).stem) + ".safetensors"
