"""One step of training: gradients summed over micro-batches and ranks, then one update."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from budwood import _core, nn, optim
from budwood.tensors import from_numpy, no_grad
from budwood.training.artifacts.checkpoint import Arrays
from budwood.training.data.steps import Shard
from budwood.training.loop.signals import StopRequests
from budwood.training.loop.totals import Totals
from budwood.training.objectives import Objective

_BUCKET_VALUES = 1 << 22  # gradients travel together, in messages of about 16 MB


class Trainer:
    """AdamW on those of a model's parameters that need gradients. Only `update` changes any state."""

    def __init__(self, objective: Objective[Any], stop: StopRequests) -> None:
        model, config = objective.model, objective.config
        self._objective = objective
        self._config = config
        self._ranks = objective.ranks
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

    def accumulate(self, shard: Shard[Any], step: int) -> Totals:
        """Run this rank's micro-batches, leaving the gradient of their summed loss."""
        self._objective.model.train()
        self._optimizer.zero_grad()
        totals = Totals()
        totals.add(self._objective, shard, step, self._stop)
        return totals.over(self._ranks)

    def normalize(self, count: int) -> float:
        """Turn the ranks' sums into the mean loss's clipped gradient; returns its unclipped norm."""
        if self._ranks.size > 1:
            self._sum_gradients()
        for value in self._parameters:
            if value.grad is None:  # AdamW would leave it out, and its step count would fall behind the run's
                value.grad = from_numpy(np.zeros(value.shape, np.float32))
        norm = _core.grad_norm(self._parameters) / count
        clipping = min(1.0, self._config.clip / (norm + 1e-6)) if self._config.clip else 1.0
        if math.isfinite(norm):
            _core.scale_grads(self._parameters, clipping / count)
        return norm

    def update(self, lr: float) -> None:
        """Apply the gradient, and free it."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

    def gives_finite_loss(self, shard: Shard[Any]) -> bool:
        """Try the weights on each rank's first micro-batch of a step."""
        self._objective.model.eval()
        with no_grad():
            loss = sum(first.total.item() for first in itertools.islice(self._objective.losses(shard, 0), 1))
        return math.isfinite(sum(self._ranks.all_gather(loss)))

    def is_finite(self) -> bool:
        """Whether every parameter is."""
        return all(np.isfinite(value.detach().numpy()).all() for value in self._parameters)

    def arrays(self, updates: int) -> Arrays:
        """Views of the parameters and their moments after so many updates. Filling them restores a run."""
        arrays = {}
        for name, value in self._named.items():
            state = self._optimizer.state[value]
            state.setdefault("step", updates)
            arrays[f"parameter.{name}"] = value.detach().numpy()
            for moment in ("exp_avg", "exp_avg_sq"):
                if moment not in state:
                    state[moment] = from_numpy(np.zeros(value.shape, np.float32))
                arrays[f"{moment}.{name}"] = state[moment].numpy()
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
