"""A base checkpoint, and where in it each of an adapter's modules lands."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from budwood.errors import InvalidArgumentError, UnsupportedError
from budwood.io.checkpoint import Checkpoint, choose_weights, open_checkpoint
from budwood.io.dtypes import is_float
from budwood.io.gguf.reader import is_gguf
from budwood.io.hub import find_model
from budwood.io.paths import StrPath, as_path
from budwood.io.text import read_json_object
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.kinds import Shape, matrix_shape
from budwood.lora.algebra.lazy import LazyTensor, lazy_tensors
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import with_shape
from budwood.lora.names import Target, local_if_file, parse_target, text_model_name
from budwood.lora.targets.classifier import Head
from budwood.lora.targets.layouts import diffusers_parts
from budwood.lora.targets.prefixes import Prefix, find_prefix, with_prefix
from budwood.lora.targets.vocabulary import Vocabulary, resized
from budwood.lora.text import dimensions

HEAD = "lm_head"

_PIPELINE_FOLDERS = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")
_PIPELINE_WEIGHTS = tuple(
    stem + suffix
    for suffix in (".safetensors", ".safetensors.index.json", ".fp16.safetensors", ".bin")
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
)

# Where single-file checkpoints keep their text encoders.
_ENCODER_PREFIXES = {
    "cond_stage_model.transformer.": "text_encoder",
    "cond_stage_model.model.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "conditioner.embedders.1.model.": "text_encoder_2",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_3",
}
# A checkpoint saved without its head lacks the prefix that transformers adds on loading it.
_BARE_MODELS = {"wte.weight": "transformer.", "embed_tokens.weight": "model."}
_WEIGHT_KEY = re.compile(r"(.+)(?:\.weight|\.scale|(?<=in_proj)_weight)", re.DOTALL)
_CONV1D = (".c_attn", ".q_attn", ".c_proj", ".c_fc")
_INPUT_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte|word_embeddings)$")


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight of the base. `weight` lies `[out, in]`, even where the file has it `transposed`."""

    target: Target
    checkpoint: Checkpoint
    key: str
    weight: LazyTensor
    bias: LazyTensor | None = None
    transposed: bool = False

    @property
    def bias_key(self) -> str:
        """The key that its bias has, or would have."""
        return re.sub("(weight|scale)$", "bias", self.key)

    @property
    def is_quantised(self) -> bool:
        """Whether its stored numbers are codes, or need a scale that is kept beside them."""
        stem = self.key.removesuffix(".weight")
        scales = (f"{stem}.{name}" for name in ("weight_scale", "weight_scale_inv", "scale_weight"))
        return not is_float(self.weight.dtype) or any(key in self.checkpoint for key in scales)


class Placement(NamedTuple):
    """Some rows of a module's change, and the rows of a layer that they go to; None means all."""

    layer: Layer
    layer_rows: np.ndarray | None = None
    module_rows: np.ndarray | None = None


@dataclass(frozen=True)
class Match:
    """Where a module lands: nowhere, on one layer, or across several. `misfit` says why it cannot."""

    module: Module
    placements: Sequence[Placement] = ()
    misfit: str | None = None

    @property
    def fits(self) -> bool:
        """Whether the module can be applied."""
        return bool(self.placements) and not self.misfit

    def weight(self) -> Array:
        """The weight that the module changes, in the module's own order of rows."""
        return self._gather([place.layer.weight for place in self.placements])

    def bias(self) -> Array | None:
        """The bias that goes with `weight`, if there is one."""
        biases = [place.layer.bias for place in self.placements if place.layer.bias]
        return self._gather(biases) if len(biases) == len(self.placements) else None

    def _gather(self, tensors: list[LazyTensor]) -> Array:
        pieces = [
            tensor.read() if place.layer_rows is None else tensor.read()[place.layer_rows]
            for place, tensor in zip(self.placements, tensors, strict=True)
        ]
        if self.placements[0].module_rows is None:
            return pieces[0]
        order = np.argsort(np.concatenate([np.asarray(place.module_rows) for place in self.placements]))
        return np.concatenate(pieces)[order]


class Base:
    """A model's weights by name: a transformers or diffusers folder, or a single file.

    Attributes:
        path: The folder or file.
        config: Its config.json, or nothing.
        checkpoints: Its weights; a diffusers pipeline has a set for each component.
        layers: Every weight, by its own name.
        tied: The embedding that also serves as the head, if one does.
        resized: The tables that `accommodate` gave another number of tokens.
        head: The classifier's head that `accommodate` took from an adapter.
        body_prefix: What a bare body's keys gain under that head.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        has_config = (path / "config.json").is_file()
        self.config: dict[str, Any] = read_json_object(path / "config.json") if has_config else {}
        components = _open_components(path)
        self.checkpoints = list(components.values())
        self.layers: dict[str, Layer] = {}
        self._by_name: dict[tuple[str, str], Layer] = {}
        self._by_part: dict[tuple[str, str], Placement] = {}
        for component, checkpoint in components.items():
            self._index(component, checkpoint)
        self.tied = self._tie_head()
        self.resized: list[Layer] = []
        self.head: Head | None = None
        self.body_prefix = ""

    def accommodate(self, adapter: Adapter) -> Adapter:
        """Take on the adapter's head and number of tokens, and spell out its changes to their tables."""
        if adapter.config.get("task_type") in ("SEQ_CLS", "FEATURE_EXTRACTION"):
            adapter = self._take_head(adapter)
        embedding = next((name for name in self.layers if _INPUT_EMBEDDING.search(name)), None)
        if not embedding or HEAD not in self.layers or adapter.convention != "peft":
            return adapter
        tables = {name: self.layers[name].weight for name in (embedding, HEAD)}
        vocabulary = Vocabulary(tables, self.tied is not None)
        for name, table in tables.items():
            if (size := vocabulary.size_for(adapter)) != table.shape[0]:
                self.resized.append(layer := replace(self.layers[name], weight=resized(table, size)))
                self.layers[name] = self._by_name[layer.target.flat] = layer
        self.tied = self.tied and self.layers[embedding]
        return vocabulary.resolve(adapter)

    def _take_head(self, adapter: Adapter) -> Adapter:
        """A body's names have a prefix under a head and none without, so the base's may differ in that."""
        self.head, adapter = Head.split(adapter, self.config)
        body, _, rest = next(iter(adapter.modules), "").partition(".")
        if self.head and f"{rest}.weight" in self.checkpoints[0]:
            self.body_prefix = f"{body}."
        prefix = self.fitting_prefix([self.match(module) for module in adapter.modules.values()])
        return with_prefix(adapter, prefix and f"{prefix.old}={prefix.new}")

    def match(self, module: Module) -> Match:
        """Find a module's layer by its name, or else by what diffusers calls both."""
        target = module.target
        layer = self._by_name.get(target.flat) or self._by_name.get(Target("", module.name).flat)
        if layer:
            placements = [Placement(layer)]
            if layer.transposed and "set_weight" in module.tensors and not module.turned:
                weight = module.tensors["set_weight"].transposed()
                module = replace(module.with_tensors(set_weight=weight), shape=weight.shape, turned=True)
        else:
            parts = diffusers_parts(target.path, module.rows)
            found = [self._by_part.get(target._replace(path=part.path).flat) for part in parts]
            placements = [
                place._replace(module_rows=part.rows)
                for part, place in zip(parts, found, strict=True)
                if place
            ]
            if len(placements) < len(parts):
                return Match(module)
        return Match(module, placements, next(filter(None, (_misfit(module, p) for p in placements)), None))

    def match_all(self, modules: Iterable[Module], action: str) -> list[Match]:
        """Every module's match, or an error that says which do not fit and what would."""
        matches = [self.match(module) for module in modules]
        if problems := self.problems(matches):
            raise InvalidArgumentError(f"cannot {action} with {self.path}: {'; '.join(map(str, problems))}")
        return matches

    def problems(self, matches: Sequence[Match]) -> list[Problem]:
        """What keeps modules from being applied to this base."""
        problems = []
        count = f"{sum(match.fits for match in matches)} of {len(matches)} matched"
        if unmatched := [match.module.name for match in matches if not match.placements]:
            problems.append(
                Problem("error", "unmatched", f"{count}; the base has no such layer", (*unmatched,))
            )
            if prefix := self.fitting_prefix(matches):
                problems.append(Problem("error", "prefix", prefix.advice()))
        if misfits := [match for match in matches if match.misfit]:
            message = (
                f"{count}; {misfits[0].module.name} {misfits[0].misfit}. Is it for another model? Misshapen"
            )
            problems.append(Problem("error", "base-shape", message, tuple(m.module.name for m in misfits)))
        return problems

    def locate(self, modules: Iterable[Module]) -> list[Module]:
        """The modules with what only the base knows: their dots, their kernels, and which are embeddings."""
        located = []
        for module in modules:
            match = self.match(module)
            if match.fits and len(match.placements) == 1:
                layer = match.placements[0].layer
                if not module.target.dotted and layer.target.flat == module.target.flat:
                    module = replace(module, target=layer.target, embedding=layer.target.is_embedding)
                module = with_shape(module, (module.rows, *layer.weight.shape[1:]))
            located.append(module)
        return located

    def fitting_prefix(self, matches: Sequence[Match]) -> Prefix | None:
        """The change of prefix under which most of the modules would match, if there is one."""
        return find_prefix([match.module for match in matches], self.layers, lambda m: self.match(m).fits)

    def _index(self, component: str, checkpoint: Checkpoint) -> None:
        tensors = {key: tensor for file in checkpoint.files for key, tensor in lazy_tensors(file).items()}
        prefix = next((prefix for key, prefix in _BARE_MODELS.items() if key in tensors), "")
        # GPT-2's Conv1D layers are [in, out]; their namesakes in GPT-BigCode are not.
        attention = next((t.shape for key, t in tensors.items() if key.endswith(".c_attn.weight")), ())
        conv1d = len(attention) == 2 and attention[1] == 3 * attention[0]
        for key, tensor in tensors.items():
            if not (parsed := _WEIGHT_KEY.fullmatch(key)):
                continue
            name = parsed[1] if parsed[1] == HEAD else prefix + parsed[1]
            target = Target(component, name) if component or self.config else _single_file_target(name)
            transposed = conv1d and name.endswith(_CONV1D)
            layer = Layer(
                target, checkpoint, key, tensor.transposed() if transposed else tensor, None, transposed
            )
            self._add(replace(layer, bias=tensors.get(layer.bias_key)), Target(component, parsed[1]))

    def _add(self, layer: Layer, stored_as: Target) -> None:
        self.layers[layer.target.name] = layer
        self._by_name[layer.target.flat] = layer
        self._by_name.setdefault(stored_as.flat, layer)
        for path in _other_paths(layer.target.path, self.config or {}):
            self._by_name.setdefault(Target("", path).flat, layer)
        for path, rows in diffusers_parts(layer.target.path, matrix_shape(layer.weight.shape)[0]):
            self._by_part[layer.target._replace(path=path).flat] = Placement(layer, rows)

    def _tie_head(self) -> Layer | None:
        embedding = next(
            (layer for name, layer in self.layers.items() if _INPUT_EMBEDDING.search(name)), None
        )
        has_head = any(name.rpartition(".")[2] == HEAD for name in self.layers)
        if not embedding or not self.config or not self.config.get("tie_word_embeddings", not has_head):
            return None
        if not has_head:
            self._add(
                Layer(Target("", HEAD), embedding.checkpoint, f"{HEAD}.weight", embedding.weight),
                Target("", HEAD),
            )
        return embedding


def open_base(name_or_path: StrPath) -> Base:
    """Open a checkpoint file, a model's folder or a hub model, reading only headers."""
    path = as_path(name_or_path)
    return Base(path if path.is_file() and not is_gguf(path) else find_model(local_if_file(name_or_path)))


def require_float(layer: Layer) -> None:
    """Raise if a layer's stored numbers are not its weights."""
    if layer.is_quantised:
        raise UnsupportedError(f"{layer.key} is quantised ({layer.weight.dtype}); use the unquantised model")


def _open_components(path: Path) -> dict[str, Checkpoint]:
    if not (path / "model_index.json").is_file():
        return {"": open_checkpoint(path)}
    components = {}
    for folder in (path / name for name in _PIPELINE_FOLDERS if (path / name).is_dir()):
        chosen = choose_weights([item.name for item in folder.iterdir()], _PIPELINE_WEIGHTS)
        component = folder.name if folder.name.startswith("text_encoder") else ""
        components[component] = open_checkpoint(folder / (chosen or ""))
    return components


def _single_file_target(name: str) -> Target:
    for prefix, component in _ENCODER_PREFIXES.items():
        if name.startswith(prefix):
            return Target(component, name.removeprefix(prefix))
    return parse_target(name)


def _misfit(module: Module, place: Placement) -> str | None:
    layer = place.layer
    shape: Shape = layer.weight.shape
    if place.layer_rows is not None:
        shape = (len(place.layer_rows), *shape[1:])
    if place.module_rows is not None and shape[:1] == (len(place.module_rows),):
        shape = (module.rows, *shape[1:])
    if not module.fits(shape) or (module.is_computed and matrix_shape(shape)[0] != module.rows):
        own = dimensions(module.shape or (module.rows,))
        return f"is {own}, but the base's {layer.key} is {dimensions(layer.weight.shape)}"
    if module.changes_bias and layer.bias is None:
        return f"changes a bias, but the base has no {layer.bias_key}"
    return None


def _other_paths(path: str, config: Mapping[str, Any]) -> list[str]:
    """What else an adapter may call a stored layer. A multimodal model's text layers have three names."""
    text = text_model_name(path, config.get("model_type"))
    if text is None or text == path:
        return []
    if "text_config" in config:
        return [text, f"language_model.{text}", re.sub(r"^model\.", "model.language_model.", text)]
    return [] if "language_model." in path else [text]
