"""Writing a model as a folder that transformers loads."""

from collections.abc import Iterable
from pathlib import Path

from budwood import _core
from budwood.errors import StateError
from budwood.io.atomic import atomic_folder, write_json
from budwood.io.companions import GENERATION_FILE, copy_companions
from budwood.io.safetensors.writer import stream_tensors
from budwood.lora.names import text_model_name
from budwood.models.base import PreTrainedModel
from budwood.models.config import WRAPPER
from budwood.models.loading.weights import HEAD, Slot, find_slots
from budwood.nn.parameter import dense

# By packed format: the element type, and its name in safetensors.
_HALF_TYPES = {"bf16": (_core.DType.bfloat16, "BF16"), "f16": (_core.DType.float16, "F16")}


def save_model(model: PreTrainedModel, folder: Path) -> None:
    """Write the weights as they are now, a tensor at a time, with the config and the tokenizer's files."""
    if adapted := [path for path, layer in model.adaptable().items() if layer.lora is not None]:
        raise StateError(
            f"{adapted[0]} has a trainable adapter, which a model's folder cannot hold; "
            "fold it in with merge_lora() on each adapted layer, or save it as an adapter"
        )
    slots = find_slots(model)
    tied = slots[HEAD].value is slots[f"{model.embedding_path}.weight"].value
    if tied:
        del slots[HEAD]
    # Of a multimodal model, only the text model is here.
    slots = {text_model_name(name) or name: slot for name, slot in slots.items()}
    dtype, stored_as = _narrowest_type(slots.values())
    # transformers 4 reads the first of these names, and 5 the second.
    config = {**model.config, "torch_dtype": dtype.name, "dtype": dtype.name, "tie_word_embeddings": tied}
    config.pop(WRAPPER, None)
    config.pop("tie_embedding", None)
    entries = {name: (stored_as, slot.stored_shape) for name, slot in slots.items()}
    with atomic_folder(folder) as staging:
        write_json(staging / "config.json", config, sort_keys=True)
        with stream_tensors(staging / "model.safetensors", entries, {"format": "pt"}) as writer:
            for name, slot in slots.items():
                values = dense(slot.value)
                writer.write(name, values.T if slot.transposed else values)
        copy_companions(model.folder, staging, GENERATION_FILE)


def _narrowest_type(slots: Iterable[Slot]) -> tuple[_core.DType, str]:
    """The 16-bit type that the weights are held in, if it loses nothing; otherwise f32."""
    values = [slot.value for slot in slots]
    formats = {value.format for value in values if isinstance(value, _core.PackedWeight)}
    if len(formats) == 1 and (half := _HALF_TYPES.get(formats.pop())):
        plain = (_core.detach(value) for value in values if not isinstance(value, _core.PackedWeight))
        if all((_core.cast(_core.cast(x, half[0]), x.dtype).numpy() == x.numpy()).all() for x in plain):
            return half
    return _core.DType.float32, "F32"
