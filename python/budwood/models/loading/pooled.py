"""Models under a pooled head: which head a folder has, its weights, its adapters, and saving it.

transformers saves an embedding model as a bare body, whose names lack the body's prefix. In memory every
model has that prefix.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.atomic import write_json
from budwood.io.checkpoint import Checkpoint, open_checkpoint
from budwood.io.companions import LABELS_FILE, copy_companions
from budwood.io.safetensors.writer import write_tensors
from budwood.io.text import read_text
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.names import Target
from budwood.lora.targets.classifier import CLASSIFIER, architecture, with_labels
from budwood.models.base import PreTrainedModel
from budwood.models.heads import PooledHead
from budwood.models.layers.placeholders import frozen
from budwood.models.loading.sentence_files import (
    DENSE_PREFIX,
    copy_text_settings,
    read_sentence_head,
    write_sentence_files,
)
from budwood.models.loading.weights import Slot, find_slots, listing
from budwood.models.pooling import Pooling
from budwood.nn.parameter import dense

_MAX_LABELS = 1 << 20
# The heads of every task, and buffers that older versions of transformers saved.
_NOT_BODY = re.compile(
    r"(cls|lm_head|head|decoder|(pre_)?classifier|score|qa_outputs|vocab_\w+|(\w+\.)?pooler)\..*"
    r"|.*\.(position|token_type)_ids"
)


def body_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint without its heads, and with today's names for the first BERTs' gamma and beta."""
    return checkpoint.renamed(
        {
            re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name)): name
            for name in checkpoint
            if not _NOT_BODY.fullmatch(name)
        }
    )


def find_head(model: PreTrainedModel, adapter: Adapter | None = None) -> PooledHead:
    """The head that an adapter brings, or else the model's folder: a classifier, or an embedding."""
    if adapter and (labels := _adapter_labels(model, adapter)):
        return model.classifier_head(labels)
    if adapter and adapter.config.get("task_type") == "FEATURE_EXTRACTION":
        return embedding_head(model, adapter)
    labels = None if read_sentence_head(model.folder, model.width) else _model_labels(model)
    return model.classifier_head(labels) if labels else embedding_head(model, adapter)


def embedding_head(model: PreTrainedModel, adapter: Adapter | None = None) -> PooledHead:
    """What sentence-transformers makes of a folder. Unless told, it pools a language model's last token."""
    head = read_sentence_head(sentence_folder(model, adapter), model.width)
    causal = model.is_decoder and not model.config.flag("use_bidirectional_attention")
    generates = causal and architecture(model.config).endswith("ForCausalLM")
    return head or PooledHead(Pooling(("lasttoken",) if generates else ("mean",)))


def sentence_folder(model: PreTrainedModel, adapter: Adapter | None) -> Path:
    """Where the files of sentence-transformers are: with the adapter, or else with the model."""
    own = adapter and adapter.folder
    return own if own and (own / "modules.json").is_file() else model.folder


def head_slots(model: PreTrainedModel) -> dict[str, Slot]:
    """The weights and biases of a model's pooled head."""
    paths = {step.path for step in model.pooled_head.steps} if model.pooled_head else set()
    return {name: slot for name, slot in find_slots(model).items() if name.rpartition(".")[0] in paths}


def load_head(model: PreTrainedModel, adapter: Adapter | None = None) -> None:
    """Fill the head's placeholders, from an adapter where it has them. A head is small, and stays f32."""
    stored, missing = open_checkpoint(model.folder), []
    for name, slot in head_slots(model).items():
        values = _head_tensor(name, model, stored, adapter)
        if values is None:
            missing.append(name)
        elif values.shape != slot.stored_shape:
            raise FormatError(
                f"{name.removeprefix(DENSE_PREFIX)} of {adapter.path if adapter else model.folder} is "
                f"{list(values.shape)}, but its labels and config call for {list(slot.stored_shape)}"
            )
        else:
            set_values(slot, values)
    if missing:
        raise FormatError(f"{model.folder} lacks weights of its head: {listing(missing)}")


def set_values(slot: Slot, values: NDArray[Any]) -> None:
    """Put a frozen f32 copy in a weight's place."""
    setattr(slot.module, slot.attribute, frozen(values))


def in_model_paths(model: PreTrainedModel, adapter: Adapter) -> Adapter:
    """An adapter's modules under the model's paths, without the head's weights, which `load_head` takes."""
    assert model.pooled_head
    head, prefix = {step.path for step in model.pooled_head.steps}, f"{model.body_name}."
    bare = not any(path.startswith(prefix) for path in adapter.modules)
    modules = []
    for path, module in adapter.modules.items():
        path = prefix + path if bare and path not in head else path
        # A target such as "dense" also reaches a pooler that an embedding never passes through.
        unused = path not in head and path.startswith(f"{prefix}pooler.")
        if not unused and (path not in head or module.is_product):
            modules.append(module.renamed(Target("", path)))
    return adapter.with_modules(modules)


def stored_name(model: PreTrainedModel, name: str) -> str:
    """What transformers and PEFT call a weight or a layer of the model."""
    is_bare = model.pooled_head and not model.pooled_head.labels
    return name.removeprefix(f"{model.body_name}.") if is_bare else name


def as_saved_adapter(model: PreTrainedModel, adapter: Adapter) -> Adapter:
    """A trained adapter under PEFT's paths and task, with a classifier's head as `modules_to_save`."""
    assert model.pooled_head
    modules = [each.renamed(Target("", stored_name(model, path))) for path, each in adapter.modules.items()]
    # Whole paths, since "dense" would reach the head's layers too.
    config = {**adapter.config, "target_modules": sorted(module.name for module in modules)}
    config["task_type"] = "SEQ_CLS" if model.pooled_head.labels else "FEATURE_EXTRACTION"
    if model.pooled_head.labels:
        slots, paths = head_slots(model), [step.path for step in model.pooled_head.steps]
        for path in paths:
            module = Module.replacing(path, LazyTensor.of(_values(slots[f"{path}.weight"])))
            if bias := slots.get(f"{path}.bias"):
                module = module.with_tensors(set_bias=LazyTensor.of(_values(bias)))
            modules.append(module)
        # PEFT wraps all of `classifier` whatever is listed, so a part of it must not be.
        inside = f"{model.body_name}."
        config["modules_to_save"] = sorted({p if p.startswith(inside) else p.split(".")[0] for p in paths})
    return replace(adapter.with_modules(modules), config=config)


def save_pooled(model: PreTrainedModel, folder: Path, pad_token: int | None) -> None:
    """Write the weights in f32, for transformers and, if the model embeds, for sentence-transformers."""
    assert model.pooled_head
    labels, tensors = model.pooled_head.labels, {}
    for name, slot in find_slots(model).items():
        if not name.startswith(DENSE_PREFIX):
            tensors[stored_name(model, name)] = _values(slot).T if slot.transposed else _values(slot)
    if not labels:  # the bare class has a pooler, and would warn of its absence
        source = open_checkpoint(model.folder)
        poolers = (name for name in source if stored_name(model, name).startswith("pooler."))
        tensors |= {stored_name(model, name): source.float32(name) for name in poolers}
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"}, {})

    config = with_labels(model.config, labels, type(model).__name__)
    config |= {"torch_dtype": "float32", "dtype": "float32"}
    if labels:
        config |= {"problem_type": "single_label_classification"}
        if not model.config.has("pad_token_id"):  # or transformers classifies only one text at a time
            config["pad_token_id"] = pad_token
    write_json(folder / "config.json", config)
    copy_companions(model.folder, folder)


def save_sentence_head(model: PreTrainedModel, folder: Path, source: Path) -> None:
    """Write an embedding model's pooling, dense layers and prompts, which came from `source`."""
    assert model.pooled_head
    write_sentence_files(folder, source, model.pooled_head, model.width)
    copy_text_settings(folder, source)
    files: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name, slot in head_slots(model).items():
        subfolder, key = name.removeprefix(DENSE_PREFIX).split(".", 1)
        files.setdefault(subfolder, {})[key] = _values(slot)
    for subfolder, tensors in files.items():
        write_tensors(folder / subfolder / "model.safetensors", tensors, {"format": "pt"}, {})


def _values(slot: Slot) -> NDArray[np.float32]:
    values: NDArray[np.float32] = dense(slot.value).numpy()
    return values


def _model_labels(model: PreTrainedModel) -> tuple[str, ...] | None:
    config, named = model.config, architecture(model.config)
    if not (named.endswith(CLASSIFIER) if named else config.has("id2label")):
        return None
    if not config.has("id2label"):
        return _numbered(config.count("num_labels", 2, most=_MAX_LABELS))
    names: Mapping[str, Any] = config.section("id2label")
    if not names or set(names) != set(map(str, range(len(names)))):
        config.reject("id2label", "a name for each label from 0 up")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _adapter_labels(model: PreTrainedModel, adapter: Adapter) -> tuple[str, ...] | None:
    output = adapter.modules.get(model.classifier_head(()).steps[-1].path)
    if output is None or "set_weight" not in output.tensors:
        return None
    if adapter.config.get("task_type") not in ("SEQ_CLS", None):
        raise UnsupportedError(f"{adapter.path} is for the task {adapter.config['task_type']!a:.40}")
    if adapter.folder and (file := adapter.folder / LABELS_FILE).is_file():
        if labels := tuple(read_text(file).splitlines()):
            return labels
        raise InvalidArgumentError(f"{file} is empty; it must name the labels, one on each line")
    count, own = output.tensors["set_weight"].shape[0], _model_labels(model)
    return own if own and len(own) == count else _numbered(count)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _head_tensor(
    name: str, model: PreTrainedModel, stored: Checkpoint, adapter: Adapter | None
) -> NDArray[np.float32] | None:
    if name.startswith(DENSE_PREFIX):
        subfolder, name = name.removeprefix(DENSE_PREFIX).split(".", 1)
        stored = open_checkpoint(sentence_folder(model, adapter) / subfolder)
    elif adapter:
        path, _, attribute = name.rpartition(".")
        if path in adapter.modules and (tensor := adapter.modules[path].tensors.get(f"set_{attribute}")):
            return tensor.read()
    names = (name, name.removeprefix(f"{model.body_name}."))
    return next((stored.float32(each) for each in names if each in stored), None)
