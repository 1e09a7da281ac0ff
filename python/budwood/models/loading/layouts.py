"""Showing a checkpoint's tensors as the model has them, however its publisher laid them out."""

from budwood.errors import FormatError
from budwood.io.checkpoint import Checkpoint
from budwood.models.base import PreTrainedModel
from budwood.models.layers import SparseMLP

# A stack's name, and the expert and the rows within it.
_Part = tuple[str, tuple[int, slice]]


def in_model_layout(model: PreTrainedModel, checkpoint: Checkpoint) -> Checkpoint:
    """The tensors that concern the model, under its own names, with experts one by one."""
    names: dict[str, str] = {}
    for name in checkpoint:
        if (own := model.own_name(name)) is not None and names.setdefault(own, name) != name:
            raise FormatError(f"{checkpoint.path} holds one weight twice, as {names[own]} and as {name}")
    checkpoint = checkpoint.renamed(names)
    parts: dict[str, _Part] = {}
    for path, module in model.named_modules():
        if isinstance(module, SparseMLP):
            parts |= _stacked_parts(f"{path}.experts", module, checkpoint)
    return checkpoint.unstacked(parts)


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
