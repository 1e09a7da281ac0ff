"""What every model has, whatever its head: a config, and a body that gives hidden states."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

from budwood import nn
from budwood.models.config import Config
from budwood.models.layers import ForwardContext
from budwood.tensors import Tensor


class PreTrainedModel(nn.Module):
    """A body, with the module paths that transformers gives it. A subclass adds a head.

    Attributes:
        config: config.json, over the architecture's defaults.
        folder: Where the model was loaded from.
        num_layers: How many layers the body has.
        context_length: The most tokens that a sequence may have.
        checkpointing: Keep only each layer's input for the backward pass, and compute the rest again.
    """

    model_type: ClassVar[str]
    defaults: ClassVar[Config]
    # The paths of the body, which is everything but the head, and of its token embedding.
    body_name: str
    embedding_path: str

    def __init__(self, config: Config, folder: Path, num_layers: int, context_length: int) -> None:
        super().__init__()
        self.config = config
        self.folder = folder
        self.num_layers = num_layers
        self.context_length = context_length
        self.checkpointing = False

    def with_config(self, config: Config) -> Self:
        """A model of this architecture, with placeholders for its weights."""
        architecture: Callable[..., Self] = type(self)
        return architecture(config, self.folder)

    def hidden(self, batch: nn.Batch, cache: nn.KVCache | None = None) -> Tensor:
        """The body's output for `batch.logit_rows`, as [rows, width]."""
        body = self.get_submodule(self.body_name)
        hidden: Tensor = body(ForwardContext(batch, cache, self.num_layers, self.checkpointing))
        return hidden

    def adaptable(self) -> dict[str, nn.Linear | nn.Embedding]:
        """Every layer that an adapter can change, by path, in the order of the forward pass."""
        return {path: m for path, m in self.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}

    def stores_transposed(self, path: str) -> bool:
        """Whether checkpoints hold this layer's weight as [in, out]. In memory it is always [out, in]."""
        return False
