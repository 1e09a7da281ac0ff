"""A model as a policy: a number for each target token, taken without holding a whole table of logits."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood import _core
from budwood.errors import InvalidArgumentError
from budwood.io.hub import find_model, find_model_and_adapter
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.models import CausalLM, Tokenizer, load_model
from budwood.models.adapters import adapter_tokenizer, bind_adapter, load_for_model
from budwood.models.loading.weights import WeightFormat
from budwood.nn import Batch
from budwood.nn.functional import cross_entropy
from budwood.tensors import Tensor, cat, from_numpy
from budwood.tensors.autograd import checkpoint, grad
from budwood.tensors.random import keyed
from budwood.training.data.batching import MicroBatch

LOGIT_CHUNK_BYTES = 16 << 20


class Scores(NamedTuple):
    """For each target token: a value that has a gradient, and figures that have none."""

    values: Tensor
    figures: dict[str, NDArray[np.float32]]


Score: TypeAlias = Callable[[Tensor, slice], Scores]
"""Takes the logits of a slice of the targets. Each row's scores must depend on that row alone."""


@dataclasses.dataclass(frozen=True)
class Policy:
    """A model, and the frozen adapter that it runs with, if any."""

    model: CausalLM
    adapter: _core.Adapter | None = None

    def hidden(self, part: MicroBatch) -> Tensor:
        """The hidden state that predicts each target."""
        return self.model.hidden(part.batch(self.adapter))

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of any of those rows."""
        rows = None if self.adapter is None else Batch([[0] * len(hidden)], adapters=[self.adapter])
        return self.model.logits(hidden, rows)

    def log_probs(self, part: MicroBatch) -> Tensor:
        """Each target's log-probability."""
        targets = part.targets
        return self.scores(
            part, lambda logits, rows: Scores(token_log_probs(logits, targets[rows]), {})
        ).values

    def scores(self, part: MicroBatch, score: Score, key: tuple[int, ...] = (0,)) -> Scores:
        """`score` over the targets, a chunk of logits at a time. `key` decides the dropout."""
        batch, row_keys = part.batch(self.adapter), part.row_keys
        with keyed(*key, row_keys=row_keys):
            hidden = self.model.hidden(batch)
        row_keys = row_keys.index_select(0, batch.logit_rows)

        def head(chunk: Tensor, rows: slice) -> Scores:
            with keyed(*key, 1, row_keys=row_keys[rows]):
                return score(self.logits(chunk), rows)

        trained = any(parameter.requires_grad for parameter in self.model.lm_head.parameters())
        take = checkpoint if trained else _linearized
        count = -(-len(hidden) * self.model.vocab_size * 4 // LOGIT_CHUNK_BYTES)
        height = -(-len(hidden) // count)
        slices = [slice(first, first + height) for first in range(0, len(hidden), height)]
        values, figures = zip(*(take(head, hidden[rows], rows) for rows in slices), strict=True)
        return Scores(cat(values), {name: np.concatenate([f[name] for f in figures]) for name in figures[0]})


def token_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's log-probability of its target, by the sampler's own arithmetic."""
    rows, table = list(range(len(logits))), logits.detach()
    exact = table.numpy()[rows, targets.numpy()] - np.array(_core.log_normalizers(table, rows))
    values = from_numpy(exact.astype(np.float32))
    if not logits.requires_grad:
        return values
    return _with_gradient_of(-cross_entropy(logits, targets, reduction="none"), values)


def entropies(logits: Tensor) -> NDArray[np.float32]:
    """Each row's entropy, in nats."""
    table = logits.detach()
    means = np.einsum("ij,ij->i", table.softmax(-1).numpy(), table.numpy())
    normalizers = np.array(_core.log_normalizers(table, list(range(len(table)))), np.float32)
    found: NDArray[np.float32] = normalizers - means
    return found


def _with_gradient_of(surrogate: Tensor, values: Tensor) -> Tensor:
    return values.detach() + (surrogate - surrogate.detach())


def _linearized(head: Score, hidden: Tensor, rows: slice) -> Scores:
    """A frozen head's scores. Each row's gradient is taken while its logits exist."""
    if not hidden.requires_grad:
        return head(hidden, rows)
    leaf = hidden.detach().requires_grad_()
    values, figures = head(leaf, rows)
    slopes = grad(values.sum(), leaf)[0]
    return Scores(_with_gradient_of((hidden * slopes).sum(-1), values), figures)


def find_parts(
    model: StrPath, adapter: StrPath | None = None, *, whole: bool = False
) -> tuple[str, Path, Adapter | None, Tokenizer]:
    """A base's name and folder, its adapter and its tokenizer. Unless `whole`, `model` may be an adapter."""
    base, named = find_model_and_adapter(model)
    if named and (adapter or whole):
        raise InvalidArgumentError(f"{model} is an adapter already; name its base, {base}, as the model")
    folder = find_model(base)
    loaded = load_for_model(path, folder) if (path := named or adapter) else None
    own = Tokenizer(folder)
    return os.fspath(base), folder, loaded, adapter_tokenizer(loaded, own) if loaded else own


class SecondModel:
    """A teacher or a reference, which reads the tokens of the model that is trained. It may be an adapter.

    Making one checks it, and reads no weights.
    """

    def __init__(self, role: str, name: StrPath, tokenizer: Tokenizer) -> None:
        self.role = role
        _, self.folder, self.adapter, self.tokenizer = find_parts(name)
        if self.tokenizer.fingerprint != tokenizer.fingerprint:
            raise InvalidArgumentError(
                f"the {role} {os.fspath(name)} has another tokenizer than the model "
                f"({self.tokenizer.vocab_size:,} tokens and {tokenizer.vocab_size:,}), so their "
                f"probabilities cannot be compared; choose a {role} of the model's own family"
            )

    def load(self, weights: WeightFormat, compute: Literal["precise", "fast"], length: int) -> Policy:
        """Read the weights, for sequences of up to so many tokens."""
        model = load_model(self.folder, weights, compute=compute)
        if model.context_length < length:
            raise InvalidArgumentError(
                f"the {self.role} reads at most {model.context_length:,} tokens; lower --max-length to that"
            )
        return Policy(*bind_adapter(model, self.adapter)) if self.adapter else Policy(model)
