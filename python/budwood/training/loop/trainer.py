"""One step of training: gradients summed over passes and ranks, then one update."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from budwood import _core, nn, optim
from budwood.models import CausalLM
from budwood.mpi import Ranks
from budwood.tensors import from_numpy, no_grad
from budwood.tensors.random import keyed
from budwood.training.artifacts.checkpoint import Arrays
from budwood.training.config import FinetuneConfig
from budwood.training.data.batching import Step
from budwood.training.loop.signals import StopRequests

_BUCKET_VALUES = 1 << 22  # gradients travel together, in messages of about 16 MB


class Totals(NamedTuple):
    """A step's sums over all ranks."""

    loss: float
    tokens: int
    targets: int
    skipped: int
    signal: int  # if any rank was asked to stop, the step was abandoned

    @classmethod
    def over(cls, ranks: Ranks, mine: "Totals") -> "Totals":
        """Add up each rank's own."""
        loss, tokens, targets, skipped, signals = zip(*ranks.all_gather(mine), strict=True)
        return cls(sum(loss), sum(tokens), sum(targets), sum(skipped), max(signals))


class Trainer:
    """AdamW on those of a model's parameters that need gradients. Only `update` changes any state."""

    def __init__(self, model: CausalLM, config: FinetuneConfig, ranks: Ranks, stop: StopRequests) -> None:
        self._model = model
        self._config = config
        self._ranks = ranks
        self._stop = stop
        self._named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._parameters = list(self._named.values())
        matrices = [value for value in self._parameters if value.ndim > 1]
        vectors = [value for value in self._parameters if value.ndim <= 1]  # norms, biases and magnitudes
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": vectors},
        ]
        self._optimizer = optim.AdamW([group for group in groups if group["params"]], weight_decay=0.0)

    @property
    def parameter_count(self) -> int:
        """How many values are trained."""
        return sum(value.numel() for value in self._parameters)

    def accumulate(self, step: Step, number: int) -> Totals:
        """Run this rank's passes, leaving the gradient of their summed loss."""
        self._model.train()
        self._optimizer.zero_grad()
        total = 0.0
        for batch, targets, row_keys in step.passes:
            if self._stop.received:
                break
            with keyed(self._config.seed, number, row_keys=row_keys):
                loss = self._model.loss(batch, targets)
            loss.backward()
            total += loss.item()
        return Totals.over(
            self._ranks, Totals(total, step.tokens, step.targets, step.skipped, self._stop.received)
        )

    def normalize(self, targets: int) -> float:
        """Turn the ranks' sums into the mean loss's clipped gradient; returns its unclipped norm."""
        if self._ranks.size > 1:
            self._sum_gradients()
        norm = _core.grad_norm(self._parameters) / targets
        clipping = min(1.0, self._config.clip / (norm + 1e-6)) if self._config.clip else 1.0
        if math.isfinite(norm):
            _core.scale_grads(self._parameters, clipping / targets)
        return norm

    def update(self, lr: float) -> None:
        """Apply the gradient, and free it."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

    def gives_finite_loss(self, step: Step) -> bool:
        """Try the weights on each rank's first pass of a step."""
        self._model.eval()
        with no_grad():
            loss = sum(self._model.loss(part.batch, part.targets).item() for part in step.passes[:1])
        return math.isfinite(sum(self._ranks.all_gather(loss)))

    def is_finite(self) -> bool:
        """Whether every parameter is."""
        return all(np.isfinite(value.detach().numpy()).all() for value in self._parameters)

    def arrays(self, updates: int) -> Arrays:
        """Views of the parameters and their moments after so many updates. Filling them restores a run."""
        arrays = {}
        for name, value in self._named.items():
            state = self._optimizer.state[value]
            if not state:
                moments = {
                    key: from_numpy(np.zeros(value.shape, np.float32)) for key in ("exp_avg", "exp_avg_sq")
                }
                state.update(moments, step=updates)
            arrays[f"parameter.{name}"] = value.detach().numpy()
            arrays[f"exp_avg.{name}"] = state["exp_avg"].numpy()
            arrays[f"exp_avg_sq.{name}"] = state["exp_avg_sq"].numpy()
        return arrays

    def _sum_gradients(self) -> None:
        for bucket in self._buckets():
            ends = np.cumsum([value.numel() for value in bucket])
            flat = np.empty(ends[-1], np.float32)
            for value, part in zip(bucket, np.split(flat, ends[:-1]), strict=True):
                view = part.reshape(value.shape)
                view[...] = 0 if value.grad is None else value.grad.numpy()  # a rank may have had no row
                value.grad = from_numpy(view)
            self._ranks.sum_array(flat)

    def _buckets(self) -> Iterator[list[nn.Parameter]]:
        bucket, size = [], 0
        for value in self._parameters:
            bucket.append(value)
            size += value.numel()
            if size >= _BUCKET_VALUES or value is self._parameters[-1]:
                yield bucket
                bucket, size = [], 0
