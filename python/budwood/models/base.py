"""What every model has, whatever its head: a config, and a body that gives hidden states."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

from budwood import nn
from budwood.models.config import Config
from budwood.models.heads import Dense, PooledHead
from budwood.models.layers import ForwardContext
from budwood.models.pooling import Pooling, TextBatch
from budwood.tensors import Tensor


class PreTrainedModel(nn.Module):
    """A body, with the module paths that transformers gives it. `CausalLM` or `set_head` adds a head.

    Attributes:
        config: config.json, over the architecture's defaults.
        folder: Where the model was loaded from.
        num_layers: How many layers the body has.
        context_length: The most tokens that a sequence may have.
        checkpointing: Keep only each layer's input for the backward pass, and compute the rest again.
        pooled_head: What `set_head` gave it.
    """

    model_type: ClassVar[str]
    defaults: ClassVar[Config]
    is_decoder: ClassVar[bool] = False
    # The paths of the body, which is everything but the head, and of its token embedding.
    body_name: str
    embedding_path: str
    pooled_head: PooledHead | None = None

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
        model = architecture(config, self.folder)
        if self.pooled_head:
            model.set_head(self.pooled_head)
        return model

    @property
    def width(self) -> int:
        """The length of a hidden state."""
        table = self.get_submodule(self.embedding_path)
        assert isinstance(table, nn.Embedding)
        return table.embedding_dim

    def set_head(self, head: PooledHead | None) -> None:
        """Put a pooled head, or none, in place of the present one. Its weights are still to be loaded."""
        paths = [step.path for step in self.pooled_head.steps] if self.pooled_head else []
        for parent, _, name in (path.rpartition(".") for path in (*paths, "lm_head")):
            vars(self.get_submodule(parent)).pop(name, None)
        self.pooled_head = head
        if head:
            head.add_layers(self)

    def classifier_head(self, labels: tuple[str, ...]) -> PooledHead:
        """The head of transformers' classifier for this architecture. A decoder's reads the last token."""
        pooling = Pooling(("lasttoken",), self.config.get("pad_token_id"))
        return PooledHead(pooling, (Dense("score", self.width, len(labels), bias=False),), labels=labels)

    def pooled(self, batch: TextBatch) -> Tensor:
        """The pooled head's row for each text."""
        assert self.pooled_head
        return self.pooled_head(self, self.hidden(batch), batch)

    def hidden(self, batch: nn.Batch, cache: nn.KVCache | None = None) -> Tensor:
        """The body's output for `batch.logit_rows`, as [rows, width]."""
        body = self.get_submodule(self.body_name)
        hidden: Tensor = body(ForwardContext(batch, cache, self.num_layers, self.checkpointing))
        return hidden

    def adaptable(self) -> dict[str, nn.Linear | nn.Embedding]:
        """Every layer that an adapter can change, by path, in the order of the forward pass."""
        return {path: m for path, m in self.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}

    @property
    def ties_embeddings(self) -> bool:
        """Whether the head's weight is the embedding's, unless the checkpoint holds two."""
        return self.config.flag("tie_word_embeddings")

    def own_name(self, name: str) -> str | None:
        """The model's name for a checkpoint's tensor or an adapter's layer; None if it has no use for it."""
        return name

    def stores_transposed(self, path: str) -> bool:
        """Whether checkpoints hold this layer's weight as [in, out]. In memory it is always [out, in]."""
        return False
