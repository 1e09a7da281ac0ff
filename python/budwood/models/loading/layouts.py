"""Showing a checkpoint's tensors as the model has them, however its publisher laid them out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError
from budwood.io.checkpoint import Checkpoint
from budwood.io.layout import TensorEntry
from budwood.io.reader import TensorFile
from budwood.models.base import PreTrainedModel
from budwood.models.layers import SparseMLP
from budwood.tensors import Tensor

# A stack's name, and the expert and the rows within it.
_Part = tuple[str, tuple[int, slice]]


def in_model_layout(model: PreTrainedModel, checkpoint: Checkpoint) -> Checkpoint:
    """The tensors that concern the model, under its own names, with experts one by one."""
    names: dict[str, str] = {}
    for name in checkpoint:
        if (own := model.own_name(name)) is not None and names.setdefault(own, name) != name:
            raise FormatError(f"{checkpoint.path} holds one weight twice, as {names[own]} and as {name}")
    if names != {name: name for name in checkpoint}:
        checkpoint = checkpoint.renamed(names)
    parts: dict[str, _Part] = {}
    for path, module in model.named_modules():
        if isinstance(module, SparseMLP):
            parts |= _stacked_parts(f"{path}.experts", module, checkpoint)
    return _Unstacked(checkpoint, parts) if parts else checkpoint


def _stacked_parts(path: str, mlp: SparseMLP, checkpoint: Checkpoint) -> dict[str, _Part]:
    """Where each expert's weights lie, if they are stacked: the gate above the up projection."""
    count, inner, width = mlp.spec.count, mlp.spec.width, mlp.gate.weight.shape[1]
    gate, up, down = (name for name, _ in mlp.experts[0].named_children())
    stacks = {
        f"{path}.gate_up_proj": ((count, 2 * inner, width), {gate: slice(inner), up: slice(inner, None)}),
        f"{path}.down_proj": ((count, width, inner), {down: slice(None)}),
    }
    parts: dict[str, _Part] = {}
    for stack, (shape, members) in stacks.items():
        if stack not in checkpoint:
            continue
        if (stored := checkpoint.entries[stack].shape) != shape:
            raise FormatError(
                f"{checkpoint.path} does not fit its config: {stack} is {list(stored)}, not {list(shape)}"
            )
        for name, rows in members.items():
            parts |= {f"{path}.{expert}.{name}.weight": (stack, (expert, rows)) for expert in range(count)}
    return parts


class _Unstacked(Checkpoint):
    """A checkpoint with views of its stacks' parts in place of the stacks."""

    def __init__(self, whole: Checkpoint, parts: dict[str, _Part]) -> None:
        vars(self).update(vars(whole))
        self._whole, self._parts = whole, parts
        stacks = {stack for stack, _ in parts.values()}
        self.entries = {name: entry for name, entry in whole.entries.items() if name not in stacks}
        for name, (stack, _) in parts.items():
            view = self.raw(name)
            self.entries[name] = TensorEntry(whole.entries[stack].dtype, view.shape, view.nbytes)

    def file_of(self, name: str) -> TensorFile:
        return self._whole.file_of(self._locate(name)[0])

    def raw(self, name: str) -> NDArray[Any]:
        stack, index = self._locate(name)
        view: NDArray[Any] = self._whole.raw(stack)[index]
        return view

    def tensor(self, name: str) -> Tensor:
        stack, index = self._locate(name)
        return self._whole.tensor(stack)[index]

    def float32(self, name: str) -> NDArray[np.float32]:
        return (
            np.array(self.tensor(name).float().numpy()) if name in self._parts else self._whole.float32(name)
        )

    def _locate(self, name: str) -> tuple[str, Any]:
        return self._parts.get(name, (name, ...))
