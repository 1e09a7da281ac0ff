"""The model that is converted: a base and perhaps an adapter, added together one weight at a time."""

from pathlib import Path

import numpy as np

from budwood import nn
from budwood.errors import InvalidArgumentError
from budwood.io.hub import find_model, find_model_and_adapter
from budwood.io.paths import StrPath
from budwood.lora.algebra.changes import Array
from budwood.lora.algebra.module import Module
from budwood.models.adapters import adapter_tokenizer, check_adapter, in_own_names, load_for_model
from budwood.models.loading.weights import HEAD, find_slots
from budwood.models.pretrained import load_model
from budwood.models.replacing import with_replacements
from budwood.models.tokenizer import Tokenizer
from budwood.nn.parameter import dense


class Source:
    """A model as it is stored, and an adapter's changes to it. They meet in f32, so nothing is rounded twice.

    Attributes:
        model: The base, with any weights that the adapter replaces. It lacks the low-rank changes.
        tokenizer: The adapter's or else the base's, with the prompts that it was tuned with.
        slots: The place of each of the model's weights.
        tied: Whether the head still equals the embedding.
        inputs: The files and folders that are read.
    """

    def __init__(self, model: StrPath, adapter: StrPath | None) -> None:
        base, named = find_model_and_adapter(model)
        if named and adapter is not None:
            raise InvalidArgumentError(f"{model} is an adapter already; name its base, {base}, as the model")
        folder = find_model(base)
        self.tokenizer = Tokenizer(folder)
        self.inputs: list[Path] = list(folder.iterdir())
        self.adapter = None if (path := named or adapter) is None else load_for_model(path, folder)
        self.model = load_model(folder)
        self.changes: dict[str, Module] = {}
        if self.adapter:
            self.tokenizer = adapter_tokenizer(self.adapter, self.tokenizer)
            self.inputs += self.adapter.folder.iterdir() if self.adapter.folder else [self.adapter.path]
            self.model, self.adapter = with_replacements(self.model, in_own_names(self.model, self.adapter))
            if self.adapter.modules:
                check_adapter(self.model, self.adapter)
            self.changes = {f"{path}.weight": module for path, module in self.adapter.modules.items()}
        self.slots = find_slots(self.model)
        embedding = f"{self.model.embedding_path}.weight"
        self.tied = self.slots[HEAD].value is self.slots[embedding].value and self.changes.keys().isdisjoint(
            (HEAD, embedding)
        )

    def values(self, name: str) -> Array:
        """A weight with the adapter's change. A layer's is [outputs, inputs]."""
        values: Array = dense(self.slots[name].value).numpy()
        if (module := self.changes.get(name)) is None:
            return values
        (down, up), magnitude = module.factors(), module.magnitude()
        is_table = isinstance(self.slots[name].module, nn.Embedding)
        changed = (values.T if is_table else values) + np.float32(module.scale or 0) * up @ down
        if magnitude is not None:
            lengths = np.linalg.norm(changed, axis=1)
            changed *= np.divide(magnitude, lengths, out=np.zeros_like(lengths), where=lengths > 0)[:, None]
        return np.ascontiguousarray(changed.T if is_table else changed)
