"""`merge`: the weighted sum of several adapters' weight changes, with no approximation."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

import numpy as np

from budwood.errors import InvalidArgumentError, ShapeError, UnsupportedError
from budwood.io.companions import PROMPT_FILE
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Array, Product
from budwood.lora.algebra.kinds import matrix_shape
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import can_factor, factored_rank, with_product
from budwood.lora.formats.writing import Options, open_inputs, write_adapter
from budwood.lora.targets.base import Match, open_base
from budwood.lora.targets.renaming import denoiser_of, with_diffusers_names
from budwood.lora.text import dimensions
from budwood.lora.tools.resizing import Resized, Truncation, check_limits, truncate
from budwood.wording import some


class _Term(NamedTuple):
    module: Module
    weight: float


def merge(
    adapters: Sequence[Adapter | StrPath],
    output: StrPath,
    *,
    weights: Sequence[float] | None = None,
    rank: int | None = None,
    energy: float | None = None,
    **options: Unpack[Options],
) -> Resized:
    """Write one adapter whose change is the weighted sum of the adapters' changes. Weights default to 1.

    Factors are joined along the rank axis, so ranks add up; `rank` or `energy` cuts the sum as `resize` does.
    DoRA and replaced weights become full differences, which takes `base`.
    """
    if isinstance(adapters, str | os.PathLike | Adapter) or not adapters:
        raise InvalidArgumentError("merge needs a list of at least one adapter")
    weights = [1.0] * len(adapters) if weights is None else weights
    if len(weights) != len(adapters) or not all(map(math.isfinite, weights)):
        raise InvalidArgumentError(f"merge needs one finite weight for each of its {len(adapters)} adapters")
    check_limits(rank, energy)
    sources, path = open_inputs(adapters, output, "merge", options)
    for source in sources:
        if source.unrecognised and not options.get("drop_unrecognised"):
            raise UnsupportedError(
                f"{source.path} has keys that no module takes, which cannot be merged: "
                f"{some(source.unrecognised)}; pass --drop-unrecognised to leave them out"
            )

    terms: dict[tuple[str, str], list[_Term]] = defaultdict(list)
    for modules, weight in zip(aligned(sources, options.get("base"), "merge"), weights, strict=True):
        for module in modules:
            terms[module.target.flat].append(_Term(module, weight))
    merged = _combined(sources, [_sum(group) for group in terms.values()])
    truncations: list[Truncation] = []
    if rank or energy:
        merged, truncations = truncate(merged, rank, energy, options)
    written = write_adapter(merged, path, options, expand=True)
    notes = [f"left out of {s.path}: {some(s.unrecognised, 20)}" for s in sources if s.unrecognised]
    if copies := [
        g[0].module.name for g in terms.values() if len(g) > 1 and any("base" in t.module.tensors for t in g)
    ]:
        notes.append(f"left out PEFT's copy of the base weight of {some(copies)}")
    if not _prompted_alike(sources):
        notes.append("the adapters were tuned with different prompts, so the result remembers none")
    if len(sources) > 1 and all(len(group) == 1 for group in terms.values()):
        notes.append("the adapters have no module in common; are they for the same model?")
    return Resized(written.with_notes(notes), truncations)


def aligned(adapters: Sequence[Adapter], base: StrPath | None, action: str) -> list[list[Module]]:
    """Each adapter's modules under names that agree, and with changes that no longer depend on the base."""
    if len({adapter.convention == "cloneofsimo" for adapter in adapters}) > 1:
        raise UnsupportedError(f"cannot {action}: cloneofsimo numbers its layers and does not name them")
    model = None if base is None else open_base(base)
    lists = []
    for adapter in adapters:
        modules = list(adapter.modules.values())
        dependent = [m for m in modules if m.needs_base or "set_bias" in m.tensors]
        if model:
            plain = {m.module.name: _as_difference(m) for m in model.match_all(dependent, action)}
            modules = model.locate(plain.get(module.name, module) for module in modules)
        elif dependent:
            kind = "DoRA" if dependent[0].is_dora else "a replaced weight or bias"
            raise InvalidArgumentError(
                f"cannot {action} {adapter.path} without --base: the change made by {kind} depends on the "
                f"base weights ({some([module.name for module in dependent])})"
            )
        lists.append(modules)
    if len({denoiser_of(modules)[1] for modules in lists}) > 1:
        return [with_diffusers_names(modules) for modules in lists]
    return lists


def _as_difference(match: Match) -> Module:
    module = match.module
    tensors = {}
    if module.shape is not None:
        shape = module.shape
        tensors["diff"] = LazyTensor("F32", shape, lambda: module.delta(match.weight()).reshape(shape))
    if module.changes_bias:
        tensors["diff_b"] = LazyTensor(
            "F32", (module.rows,), lambda: np.asarray(module.bias_delta(match.bias()))
        )
    return Module(module.name, module.target, "full", tensors, module.shape, embedding=module.embedding)


def _sum(terms: list[_Term]) -> Module:
    """The terms as joined factors, or as a full difference if that is smaller."""
    first = next((term.module for term in terms if term.module.target.dotted), terms[0].module)
    shaped = [term for term in terms if term.module.shape is not None]
    shape = max((term.module.shape or () for term in shaped), key=len, default=None)
    if shape is not None and not all(term.module.fits(shape) for term in shaped):
        found = " and ".join(dict.fromkeys(dimensions(term.module.shape) for term in shaped))
        raise ShapeError(f"cannot merge: {first.name} is {found}; the adapters are for different models")

    tensors = {}
    if biased := [term for term in terms if term.module.changes_bias]:
        tensors["diff_b"] = LazyTensor(
            "F32",
            (first.rows,),
            lambda: _total([(np.asarray(t.module.bias_delta()), t.weight) for t in biased]),
        )
    embedding = any(term.module.embedding for term in terms)
    total = Module(first.name, first.target, "full", tensors, shape, embedding=embedding)
    if shape is None:
        return total
    if len(terms) == 1 and first.algorithm != "full":  # it keeps its kind, and its tensors as they are
        return first.without("up_bias").with_tensors(**tensors).scaled(terms[0].weight)

    if all(can_factor(term.module) for term in shaped):
        rank = sum(factored_rank(term.module) for term in shaped)
        rows, columns = matrix_shape(shape)
        if all(term.module.is_product for term in shaped) or rank * (rows + columns) < rows * columns:
            return with_product(total, rank, lambda: _joined(shaped))

    def dense() -> Array:
        return _total([(term.module.delta().reshape(shape), term.weight) for term in shaped])

    return total.with_tensors(diff=LazyTensor("F32", shape, dense))


def _total(arrays: list[tuple[Array, float]]) -> Array:
    total: Array = np.sum([array * np.float32(weight) for array, weight in arrays], axis=0)
    return total


def _joined(terms: list[_Term]) -> Product:
    """Adding the factors would create cross terms; laying them side by side does not."""
    products = [(term.module.stored_change().factored(), term.weight) for term in terms]
    up = np.hstack([product.up * np.float32(product.scale * weight) for product, weight in products])
    return Product(up, np.vstack([product.down for product, _ in products]))


def _combined(sources: list[Adapter], modules: list[Module]) -> Adapter:
    """The merged adapter. No input's training record is true of it, so only its base's name is kept."""
    first = sources[0]
    kept = ("ss_base_model_version", "ss_v2", "modelspec.architecture")
    metadata = {key: first.metadata[key] for key in kept if key in first.metadata}
    if first.convention == "cloneofsimo":  # its loader finds the layers through the metadata
        metadata = {key: value for key, value in first.metadata.items() if key in ("unet", "text_encoder")}
    config = next((source.config for source in sources if source.config), {})
    merged = replace(Adapter.of(modules, config, metadata), path=first.path, convention=first.convention)
    # With the first's container it has its folder too, whose tokenizer and prompts are then copied.
    return replace(merged, container=first.container) if first.folder and _prompted_alike(sources) else merged


def _prompted_alike(sources: list[Adapter]) -> bool:
    files = (source.folder and source.folder / PROMPT_FILE for source in sources)
    return len({file.read_bytes() if file and file.is_file() else None for file in files}) == 1
