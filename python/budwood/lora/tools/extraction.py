"""`extract`: the adapter that best turns one checkpoint into another."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from budwood.errors import InvalidArgumentError, ShapeError
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.formats.output import check_output
from budwood.lora.formats.writing import Options, choose_convention, write_adapter
from budwood.lora.names import natural_order
from budwood.lora.targets.base import HEAD, Base, Layer, open_base, require_float
from budwood.lora.text import dimensions
from budwood.lora.tools.resizing import Resized, check_limits, truncate
from budwood.progress import tracked
from budwood.wording import counted, some


def extract(
    original: StrPath,
    tuned: StrPath,
    output: StrPath,
    *,
    rank: int | None = None,
    energy: float | None = None,
    **options: Unpack[Options],
) -> Resized:
    """Write the best approximation of `tuned` minus `original`, layer by layer, to a rank or an energy.

    Layers that did not change get no module. kohya's convention also takes the changes of norms and
    biases; for the others, which cannot hold them, they are listed in the notes.
    """
    check_limits(rank, energy, needed_by="extract")
    before, after = open_base(original), open_base(tuned)
    path = check_output(output, [before.path, after.path], options.get("overwrite", False))
    blank = Adapter.of([], {"base_model_name_or_path": str(original)})
    takes_vectors = choose_convention(blank, path, options.get("to")) == "kohya"

    shared = sorted(before.layers.keys() & after.layers.keys(), key=natural_order)
    if not shared:
        raise InvalidArgumentError(f"{before.path} and {after.path} have no weight's name in common")
    modules, left_out = {}, []
    for name in tracked(shared, "Comparing", options.get("progress")):
        old, new = before.layers[name], after.layers[name]
        tensors = _differences(old, new)
        if not takes_vectors:
            for role in [role for role, tensor in tensors.items() if len(tensor.shape) < 2]:
                left_out.append(old.bias_key if role == "diff_b" else old.key)
                del tensors[role]
        if tensors:
            shape = old.weight.shape if "diff" in tensors else None
            modules[name] = Module(
                name, old.target, "full", tensors, shape, embedding=old.target.is_embedding
            )
    if not modules:
        changed = (
            f"only {some(left_out)} differ, which needs --to kohya" if left_out else "their weights are equal"
        )
        raise InvalidArgumentError(
            f"there is nothing to extract from {before.path} and {after.path}: {changed}"
        )

    adapter, truncations = truncate(replace(blank, modules=modules), rank, energy, options)
    written = write_adapter(adapter, path, {**options, "base": original}, expand=False)
    notes = _unreached(before, after, shared)
    if left_out:
        notes.append(
            f"left out the changes of {counted(len(left_out), 'norm or bias vector')}: {some(left_out)}"
        )
    if before.tied and HEAD in modules and before.tied.target.name in modules:
        notes.append("the head is tied to the embedding, and each has a module; PEFT must not merge both")
    return Resized(written.with_notes(notes), truncations)


def _differences(old: Layer, new: Layer) -> dict[str, LazyTensor]:
    tensors = {}
    for role, first, second in (("diff", old.weight, new.weight), ("diff_b", old.bias, new.bias)):
        if first is None or second is None:
            continue
        if first.shape != second.shape:
            shapes = (
                f"{dimensions(first.shape)} in one checkpoint and {dimensions(second.shape)} in the other"
            )
            raise ShapeError(f"cannot extract: {old.key} is {shapes}")
        if not np.array_equal(first.read(), second.read()):
            require_float(old)
            require_float(new)
            tensors[role] = _difference(first, second)
    return tensors


def _difference(old: LazyTensor, new: LazyTensor) -> LazyTensor:
    return LazyTensor("F32", old.shape, lambda: new.read() - old.read())


def _unreached(before: Base, after: Base, shared: list[str]) -> list[str]:
    """Notes on the tensors that are not layers of both: those of one side only, and those that differ."""
    others = []
    for base in (before, after):
        compared = {key for name in shared for key in (base.layers[name].key, base.layers[name].bias_key)}
        others.append({key: files for files in base.checkpoints for key in files if key not in compared})
    old, new = others
    lone = sorted(old.keys() ^ new.keys())
    changed = [key for key in old if key in new and not np.array_equal(old[key].raw(key), new[key].raw(key))]
    return [
        f"{counted(len(keys), 'tensor')} {what}: {some(keys)}"
        for keys, what in (
            (lone, "in one checkpoint only"),
            (changed, "that no adapter can reach changed too"),
        )
        if keys
    ]
