"""The head that a classifier's adapter brings, and what transformers must be told of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from budwood.errors import FormatError
from budwood.io.companions import LABELS_FILE
from budwood.io.text import read_text
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.lazy import LazyTensor

CLASSIFIER = "ForSequenceClassification"
_OUTPUTS = ("classifier.out_proj", "classifier", "score")  # what transformers calls a head's last layer


class Head(NamedTuple):
    """A classifier's whole tensors, by their keys in its checkpoint, and its labels."""

    tensors: dict[str, LazyTensor]
    labels: Sequence[str]

    @classmethod
    def split(cls, adapter: Adapter, config: Mapping[str, Any]) -> tuple[Self | None, Adapter]:
        """An adapter's head, if it has one, and the rest. The base's `config` may name the labels."""
        whole = {n: m for n, m in adapter.modules.items() if m.algorithm == "replacement" and not m.embedding}
        output = next((whole[name] for name in _OUTPUTS if name in whole), None)
        if not output or adapter.config.get("task_type") != "SEQ_CLS":
            return None, adapter
        tensors = {
            f"{name}.{part}": module.tensors[f"set_{part}"]
            for name, module in whole.items()
            for part in ("weight", "bias")
            if f"set_{part}" in module.tensors
        }
        known = config.get("id2label")
        known = known if isinstance(known, dict) and len(known) == output.rows else {}
        labels = [str(known.get(str(index), f"LABEL_{index}")) for index in range(output.rows)]
        if adapter.folder and (file := adapter.folder / LABELS_FILE).is_file():
            labels = read_text(file).splitlines()
            if len(labels) != output.rows:
                raise FormatError(f"{file} has {len(labels):,} labels, but the head has {output.rows:,}")
        body = (module for name, module in adapter.modules.items() if name not in whole)
        return cls(tensors, labels), adapter.with_modules(body)


def architecture(config: Mapping[str, Any]) -> str:
    """The class that a config names, if any."""
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def with_labels(config: Mapping[str, Any], labels: Sequence[str], family: str = "") -> dict[str, Any]:
    """The config of a classifier, or with no labels of a bare body. `family` serves if it names no class."""
    updated = {name: x for name, x in config.items() if name not in ("id2label", "label2id", "num_labels")}
    if family := re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", architecture(config)) or family:
        updated["architectures"] = [family + (CLASSIFIER if labels else "Model")]
    if labels:
        updated |= {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
    return updated
