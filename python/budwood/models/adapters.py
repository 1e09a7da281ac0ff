"""Running an adapter on a model: what can be run, and its form for the kernels."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from budwood import _core, nn
from budwood.errors import FormatError, InvalidArgumentError, ShapeError, UnsupportedError
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.formats.config import contradictions
from budwood.lora.formats.reading import load
from budwood.lora.names import Target
from budwood.lora.targets.base import open_base
from budwood.lora.targets.prefixes import find_prefix
from budwood.models.base import PreTrainedModel
from budwood.models.layers.placeholders import frozen
from budwood.models.loading.weights import listing
from budwood.models.replacing import OTHER_BASE, M, with_replacements
from budwood.models.tokenizer import Tokenizer
from budwood.nn.parameter import dense
from budwood.tensors import Tensor, no_grad

_ROUTED = re.compile(r"\.(?:mlp|feed_forward)\.(?:gate$|experts\b)")
_TABLE_OPTIONS = ("modules_to_save", "trainable_token_indices")
_BAKE = "bake it into the model with `budwood lora bake`"


def load_for_model(path: Adapter | StrPath, base: StrPath | None = None) -> Adapter:
    """An adapter in memory, with its modules under transformers' paths.

    Whatever a model could not reproduce is refused by name. PEFT saves a copy of an adapted embedding or
    head; given `base`, the model's folder, a copy that equals the model's is left out.
    """
    adapter = load(path, base=base)
    _without_token_rows(adapter).require_usable("run")
    for reason in _reasons_to_refuse(adapter):
        raise UnsupportedError(f"cannot run {adapter.path}: {reason}")
    if adapter.convention == "peft":
        for problem in contradictions(adapter.config, list(adapter.modules.values())):
            if problem.severity == "error":
                raise FormatError(f"cannot run {adapter.path}: {problem}")
    modules, unchanged = [], _unchanged_copies(adapter, base) if base else set()
    for module in adapter.modules.values():
        module = module.without("base") if module.name in unchanged else module
        arrays = {role: tensor.read() for role, tensor in module.tensors.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FormatError(f"cannot run {adapter.path}: {module.name} holds NaN or infinite values")
        tensors = {role: LazyTensor.of(array) for role, array in arrays.items()}
        modules.append(replace(module.renamed(module.target), tensors=tensors))
    return adapter.with_modules(modules)


def bind_adapter(model: M, adapter: Adapter) -> tuple[M, _core.Adapter]:
    """The model, or a copy with the weights that the adapter replaces, and the low-rank changes."""
    if adapter.config.get("task_type") == "SEQ_CLS" and not model.pooled_head:
        raise UnsupportedError(f"{adapter.path} is a classifier, which writes no text; use budwood.Encoder")
    adapted, rest = with_replacements(model, in_own_names(model, adapter))
    return adapted, build_adapter(adapted, rest) if rest.modules or adapted is model else _core.Adapter([])


def in_own_names(model: PreTrainedModel, adapter: Adapter) -> Adapter:
    """The adapter with the model's module paths. What it changes in a vision or audio tower is left out."""
    paths = {path: model.own_name(path) for path in adapter.modules}
    if all(own == path for path, own in paths.items()):
        return adapter
    return adapter.with_modules(
        module.renamed(Target("", own)) for path, module in adapter.modules.items() if (own := paths[path])
    )


def adapter_tokenizer(adapter: Adapter, base: Tokenizer) -> Tokenizer:
    """The tokenizer and the prompt format in an adapter's folder, or else the base's."""
    return Tokenizer(adapter.folder, base) if adapter.folder else base


def build_adapter(model: PreTrainedModel, adapter: Adapter) -> _core.Adapter:
    """Check an adapter, and put it in the kernels' form.

    The result fits only this model object, and DoRA only its present weights.
    """
    check_adapter(model, adapter := in_own_names(model, adapter))
    layers, sites = model.adaptable(), []
    with no_grad():
        for path, module in adapter.modules.items():
            (a, b), magnitude = module.factors(), module.magnitude()
            down, up = frozen(a), frozen(b * np.float32(module.scale or 0))
            gain = None if magnitude is None else _gain(layers[path], down, up, magnitude)
            sites.append((layers[path].site, down, up, gain))
    return _core.Adapter(sites)


def check_adapter(model: PreTrainedModel, adapter: Adapter) -> None:
    """Raise unless each module has a layer in the model, fits its shape and is finite."""
    modules, layers = list(adapter.modules.values()), model.adaptable()
    if not modules:
        raise InvalidArgumentError("the adapter changes no module")
    if unmatched := [path for path in adapter.modules if path not in layers]:
        if routed := [path for path in unmatched if _ROUTED.search(path)]:
            raise UnsupportedError(
                f"the adapter changes experts or their router ({listing(routed)}); {_BAKE}"
            )
        prefix = find_prefix(modules, layers, lambda module: module.name in layers)
        hint = (
            f"they would fit {prefix.change()}" if prefix and prefix.matched == len(modules) else OTHER_BASE
        )
        raise InvalidArgumentError(
            f"{len(modules) - len(unmatched)} of {len(modules)} adapter modules matched this model, which "
            f"has no {listing(unmatched)}; {hint}"
        )
    for path, module in adapter.modules.items():
        outputs, inputs = layers[path].weight.shape[:: -1 if isinstance(layers[path], nn.Embedding) else 1]
        arrays = _arrays(module)
        shapes, rank = [list(array.shape) for array in arrays], module.rank
        if not rank or shapes != [[rank, inputs], [outputs, rank], [outputs]][: len(shapes)]:
            raise ShapeError(
                f"the adapter's {path} has factors of shapes {', '.join(map(str, shapes))}, but that layer "
                f"has {inputs} inputs and {outputs} outputs; {OTHER_BASE}"
            )
        if not (np.isfinite(module.scale or 0) and all(np.isfinite(array).all() for array in arrays)):
            raise InvalidArgumentError(f"the adapter's {path} holds NaN or infinity; its training diverged")


def adapter_digest(adapter: Adapter) -> str:
    """A hash of all that an adapter does, whatever its file is called."""
    digest = hashlib.sha256(repr([adapter.config.get(name) for name in _TABLE_OPTIONS]).encode())
    for path, module in sorted(adapter.modules.items()):
        for role, tensor in sorted(module.tensors.items()):
            digest.update(repr((path, module.scale, role, tensor.shape)).encode() + tensor.read().tobytes())
    return digest.hexdigest()


def _arrays(module: Module) -> list[Array]:
    return [array for array in (*module.factors(), module.magnitude()) if array is not None]


def _gain(layer: nn.Linear | nn.Embedding, down: Tensor, up: Tensor, magnitude: Array) -> Tensor:
    """DoRA's factor for each output. The core does the sums, so they do not depend on the thread count."""
    weight = dense(layer.weight)
    changed = up @ down + (weight.T if isinstance(layer, nn.Embedding) else weight)
    lengths = np.sqrt((changed * changed).sum(1).numpy())
    return frozen(np.divide(magnitude, lengths, out=np.zeros_like(lengths), where=lengths > 0))


def _reasons_to_refuse(adapter: Adapter) -> Iterator[str]:
    yield from (str(p) for p in adapter.problems if p.code in ("no-config", "unrecognised-keys"))
    for module in _without_token_rows(adapter).modules.values():
        if module.algorithm not in ("lora", "replacement"):
            hint = "rewrite it with `budwood lora convert --to peft --expand`"
            yield f"{module.name} is of kind {module.kind}, not a linear layer's LoRA; {hint}"
        elif module.is_dora and module.magnitude_axis != module.embedding:
            yield f"the DoRA magnitude of {module.name} runs along the inputs; {_BAKE}"
        elif not module.target.dotted:
            hint = "restore them with `budwood lora convert --to peft --base MODEL`"
            yield f"the name {module.name} has lost its dots; {hint}"


def _without_token_rows(adapter: Adapter) -> Adapter:
    """Single rows of a table can be judged only beside a model."""
    modules = (module for module in adapter.modules.values() if module.algorithm != "trainable-tokens")
    obstacles = tuple(obstacle for obstacle in adapter.obstacles if "trainable_token_indices" not in obstacle)
    return replace(adapter.with_modules(modules), obstacles=obstacles)


def _unchanged_copies(adapter: Adapter, base: StrPath) -> set[str]:
    if not (copies := [module for module in adapter.modules.values() if "base" in module.tensors]):
        return set()
    unchanged = set()
    for match in map(open_base(base).match, copies):
        if match.placements:
            saved, weight = match.module.tensors["base"].read(), match.weight()
            # The copy may have been rounded to bf16 on its way through training.
            if saved.shape == weight.shape and np.allclose(saved, weight, rtol=2**-7, atol=1e-6):
                unchanged.add(match.module.name)
    return unchanged
