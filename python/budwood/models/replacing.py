"""An adapter's replaced weights and biases, as a copy of the model that shares all its other weights."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from budwood import _core, nn
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.targets.vocabulary import Vocabulary, resized
from budwood.models.base import PreTrainedModel
from budwood.models.layers.placeholders import frozen
from budwood.models.loading.weights import HEAD, Slot, find_slots
from budwood.nn.parameter import Weight, dense, pack_like

M = TypeVar("M", bound=PreTrainedModel)

OTHER_BASE = "use the base model that the adapter was trained on"


def replaces_weights(module: Module) -> bool:
    """Whether a module does anything that a low-rank change cannot."""
    return not module.is_product or module.changes_bias or "base" in module.tensors


def share_weights(model: M) -> M:
    """A second model on the same weights. Each may be given a head or an adapter of its own."""
    twin, slots = model.with_config(model.config), find_slots(model)
    for name, slot in find_slots(twin).items():
        if name in slots:  # a body alone has no head
            setattr(slot.module, slot.attribute, slots[name].value)
    return twin.eval()


def with_replacements(model: M, adapter: Adapter) -> tuple[M, Adapter]:
    """The model with the adapter's whole weights for its own, and the low-rank changes that remain."""
    if not any(map(replaces_weights, adapter.modules.values())):
        return model, adapter
    slots, config, new = find_slots(model), model.config, {}
    if HEAD in slots:
        tables = {path: slots[f"{path}.weight"].value for path in (model.embedding_path, "lm_head")}
        lazy = {path: LazyTensor("F32", tuple(w.shape), partial(_values, w)) for path, w in tables.items()}
        vocabulary = Vocabulary(lazy, tied=len(set(map(id, tables.values()))) == 1)
        if (size := vocabulary.size_for(adapter)) != config.count("vocab_size"):
            config |= {"vocab_size": size}
            new = {f"{path}.weight": resized(table, size).read() for path, table in lazy.items()}
        adapter = vocabulary.resolve(adapter)
    adapter.require_usable("run")
    layers = model.adaptable()
    unbiased = {path for path, layer in layers.items() if isinstance(layer, nn.Linear) and layer.bias is None}
    for module in adapter.modules.values():
        new |= _replacements(module.without("up_bias") if module.name in unbiased else module, slots)
    copy = model.with_config(config)
    for name, slot in find_slots(copy).items():
        old = slots[name].value
        setattr(slot.module, slot.attribute, _like(new[name], old, name, slot) if name in new else old)
    for path in unbiased & adapter.modules.keys():  # LoRA's own bias needs none in the layer
        if (bias := adapter.modules[path].bias_delta()) is not None:
            layer = copy.adaptable()[path]
            if bias.shape != tuple(layer.weight.shape[:1]):
                raise ShapeError(f"the adapter's bias for {path} is {list(bias.shape)}; {OTHER_BASE}")
            layer.bias = frozen(bias)
    remaining = (
        module.without("base").without("up_bias") for module in adapter.modules.values() if module.is_product
    )
    return copy.eval(), adapter.with_modules(module.without("set_bias") for module in remaining)


def _replacements(module: Module, slots: Mapping[str, Slot]) -> dict[str, Array]:
    def slot(attribute: str) -> Slot:
        if (name := f"{module.name}.{attribute}") not in slots:
            raise InvalidArgumentError(f"the adapter replaces {name}, which this model lacks; {OTHER_BASE}")
        return slots[name]

    new = {}
    if weight := module.tensors.get("set_weight") or module.tensors.get("base"):
        turns = slot("weight").transposed and not module.turned
        new[f"{module.name}.weight"] = weight.read().T if turns else weight.read()
    if module.changes_bias:
        bias = _values(slot("bias").value)
        bias = module.tensors["set_bias"].read() if "set_bias" in module.tensors else bias
        added = module.without("set_bias").bias_delta()
        new[f"{module.name}.bias"] = bias if added is None else bias + added
    return new


def _values(weight: Weight) -> Array:
    values: Array = dense(weight).numpy()
    return values


def _like(values: Array, old: Weight, name: str, slot: Slot) -> Weight:
    """New values, held as the old ones were unless that would round them to 16 bits."""
    if values.shape != tuple(slot.value.shape):
        raise ShapeError(
            f"the adapter's {name} is {list(values.shape)}, not {list(slot.value.shape)}; {OTHER_BASE}"
        )
    if isinstance(old, _core.PackedWeight):
        return pack_like(frozen(values), old.format if old.format in ("int8", "int4") else "f32", old)
    return frozen(values)
