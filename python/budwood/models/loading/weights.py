"""Filling a model with a checkpoint's tensors, with one resident copy of each."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from budwood import _core, nn
from budwood.errors import FormatError, UnsupportedError
from budwood.io.checkpoint import Checkpoint
from budwood.io.dtypes import ELEMENTS
from budwood.io.paths import excerpt
from budwood.models.base import PreTrainedModel
from budwood.models.layers import Router
from budwood.models.loading.layouts import in_model_layout
from budwood.nn.parameter import PackedFormat, Weight
from budwood.tensors import Tensor
from budwood.wording import some

WeightFormat = Literal["auto", "f32", "int8", "int4"]
_Pieces = Iterator[tuple[int, Tensor]]

HEAD = "lm_head.weight"
_PIECE_BYTES = 8 << 20
_ROW_MULTIPLE = 32  # where `PackedWeight.fill` may start
_AS_STORED: dict[str, PackedFormat] = {"F64": "f32", "F32": "f32", "BF16": "bf16", "F16": "f16"}
# Causal masks and RoPE frequencies, which older versions of transformers saved beside the weights.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


class Slot(NamedTuple):
    """The place of one weight in a model."""

    module: nn.Module
    attribute: str
    transposed: bool  # in checkpoints

    @property
    def value(self) -> Weight:
        """What is there now."""
        value: Weight = getattr(self.module, self.attribute)
        return value

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Its shape in checkpoints."""
        return self.value.shape[:: -1 if self.transposed else 1]


def find_slots(model: PreTrainedModel) -> dict[str, Slot]:
    """Every weight and bias, by the name that transformers gives it.

    A module lists any further ones in `other_weights`, or in `fixed_weights` if they are never trained.
    """
    return {
        f"{path}.{attribute}": Slot(
            module, attribute, attribute == "weight" and model.stores_transposed(path)
        )
        for path, module in model.named_modules()
        for attribute in (
            "weight",
            "bias",
            *_listed(module, "other_weights"),
            *_listed(module, "fixed_weights"),
        )
        if getattr(module, attribute, None) is not None
    }


def _listed(module: nn.Module, kind: str) -> tuple[str, ...]:
    return getattr(type(module), kind, ())


def listing(names: Sequence[str]) -> str:
    """The first few names, for an error message."""
    return some(names, spell=excerpt)


def load_weights(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    weights: WeightFormat,
    trainable: bool,
    on_packing: Callable[[], None] | None = None,
) -> None:
    """Replace each of the model's placeholders, after checking the whole checkpoint against them.

    `on_packing` is called just before the long stretch that needs no GIL.
    """
    slots, checkpoint = find_slots(model), in_model_layout(model, checkpoint)
    sources = _match(model, slots, checkpoint)
    loaded: dict[str, Weight] = {}
    unfilled: list[tuple[_core.PackedWeight, _Pieces]] = []
    # What reading a tensor costs in memory is best paid early, when little else is resident.
    for name in sorted(slots, key=lambda name: -checkpoint.entries[sources[name]].nbytes):
        slot, source = slots[name], sources[name]
        if source not in loaded:
            pieces = _pieces(checkpoint, source, slot.transposed)
            if trainable or len(slot.value.shape) != 2:
                trains = trainable and slot.attribute not in _listed(slot.module, "fixed_weights")
                loaded[source] = nn.Parameter(
                    _copied(checkpoint, pieces, slot.value.shape), requires_grad=trains
                )
            else:
                format = _format(weights, checkpoint.entries[source].dtype, name, slot)
                if not (packed := checkpoint.packed(source, None if weights == "auto" else format)):
                    packed = _core.PackedWeight.empty((slot.value.shape[0], slot.value.shape[1]), format)
                    unfilled.append((packed, pieces))
                loaded[source] = packed
        setattr(slot.module, slot.attribute, loaded[source])
    for place, batch in enumerate(_batches(unfilled)):
        if on_packing and not place:
            on_packing()
        _core.PackedWeight.fill(batch)
        checkpoint.release()
        batch.clear()


def _batches(
    unfilled: list[tuple[_core.PackedWeight, _Pieces]],
) -> Iterator[list[tuple[_core.PackedWeight, int, Tensor]]]:
    """Pieces to pack in one launch. Their sources take no more memory than the weights still to come will."""
    to_come: float = sum(packed.nbytes for packed, _ in unfilled)
    batch, size = [], 0
    for packed, pieces in unfilled:
        for start, piece in pieces:
            batch.append((packed, start, piece))
            size += piece.numel() * piece.element_size()
            to_come -= packed.nbytes * len(piece) / packed.shape[0]
            if size >= max(to_come, _PIECE_BYTES):
                yield batch
                batch, size = [], 0
    yield batch


def _pieces(checkpoint: Checkpoint, name: str, transposed: bool) -> _Pieces:
    """Runs of a tensor's rows in the model, each with its first row."""
    stored = checkpoint.raw(name)
    step = (
        len(stored) if transposed else _ROW_MULTIPLE * max(1, _PIECE_BYTES // stored[:_ROW_MULTIPLE].nbytes)
    )
    dtype = _core.DType[ELEMENTS[checkpoint.entries[name].dtype].name]
    for start in range(0, len(stored), step):
        if stored.flags.aligned:
            piece = _core.slice(checkpoint.tensor(name), 0, start, min(start + step, len(stored)), 1)
        else:  # GPT-2's header has an odd length, so the core must copy what it reads
            piece = _core.from_buffer(stored[start : start + step], dtype)
        yield start, piece.T if transposed else piece


def _format(weights: WeightFormat, stored_as: str, name: str, slot: Slot) -> PackedFormat:
    if weights == "auto" or (weights != "f32" and isinstance(slot.module, Router)):
        return _AS_STORED[stored_as]
    # The errors of embeddings and the head reach the logits with nothing to average them out.
    return (
        "int8" if weights == "int4" and (name == HEAD or isinstance(slot.module, nn.Embedding)) else weights
    )


def _copied(checkpoint: Checkpoint, pieces: _Pieces, shape: tuple[int, ...]) -> Tensor:
    values = _core.empty(shape, _core.DType.float32)
    for start, piece in pieces:
        _core.assign(_core.slice(values, 0, start, start + len(piece), 1), piece)
        checkpoint.release()
    return values


def _match(model: PreTrainedModel, slots: dict[str, Slot], checkpoint: Checkpoint) -> dict[str, str]:
    """The checkpoint's name for each slot. Tied weights have the same one."""
    entries, body = checkpoint.entries, f"{model.body_name}."
    for name, entry in entries.items():
        if entry.dtype not in _AS_STORED and not _BUFFERS.fullmatch(name):
            raise UnsupportedError(
                f"{model.folder} looks quantised: {excerpt(name)} is stored as {entry.dtype}, which Budwood "
                "cannot read; load the original model with weights int8 or int4"
            )
    # A model that was saved without its head, as GPT-2 was, has no prefix on its names.
    has_prefix = any(name.startswith(body) for name in entries)
    sources = {name: name if has_prefix else name.removeprefix(body) for name in slots}
    known = set(sources.values())
    if model.ties_embeddings and HEAD in slots:
        _tie(sources, f"{model.embedding_path}.weight", checkpoint)

    problems = []
    if missing := [source for source in dict.fromkeys(sources.values()) if source not in entries]:
        problems.append(f"missing: {listing(missing)}")
    if extra := [name for name in entries if name not in known and not _BUFFERS.fullmatch(name)]:
        problems.append(f"not part of a {model.model_type} model: {listing(extra)}")
    misshapen = {
        source: f"{source} is {list(entries[source].shape)}, not {list(slots[name].stored_shape)}"
        for name, source in sources.items()
        if source in entries and tuple(entries[source].shape) != slots[name].stored_shape
    }
    if misshapen:
        first, *others = misshapen.values()
        problems.append(first + (f" ({len(others)} more are misshapen)" if others else ""))
    if problems:
        raise FormatError(
            f"the weights in {model.folder} do not fit its config.json ({'; '.join(problems)}); "
            "check that both come from the same model"
        )
    return sources


def _tie(sources: dict[str, str], embedding: str, checkpoint: Checkpoint) -> None:
    """Savers keep either of two tied tensors, or both. Two that differ stay apart, as in transformers."""
    table = sources[embedding]
    if HEAD not in checkpoint.entries:
        sources[HEAD] = table
    elif table not in checkpoint.entries:
        sources[embedding] = HEAD
    elif _same_values(checkpoint, table, HEAD):
        sources[HEAD] = table


def _same_values(checkpoint: Checkpoint, first: str, second: str) -> bool:
    if checkpoint.entries[first] != checkpoint.entries[second] or len(checkpoint.entries[first].shape) != 2:
        return False
    a, b, rows = checkpoint.raw(first), checkpoint.raw(second), 4096
    for start in range(0, len(a), rows):
        same = np.array_equal(a[start : start + rows], b[start : start + rows])
        checkpoint.release()
        if not same:
            return False
    return True
