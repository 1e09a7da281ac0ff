"""Fitting a low-rank adapter to a model, for use in a `Batch`."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from budwood import _core, nn
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.models.causal_lm import CausalLM
from budwood.models.loading.weights import listing
from budwood.nn.parameter import dense
from budwood.tensors import Tensor, no_grad

_Floats = NDArray[np.float32]
_OTHER_BASE = "use the base model that the adapter was trained on"


class LowRankChange(Protocol):
    """One layer's change, scale * up @ down. An embedding's inputs are its rows."""

    @property
    def down(self) -> _Floats:
        """[rank, inputs]."""

    @property
    def up(self) -> _Floats:
        """[outputs, rank]."""

    @property
    def scale(self) -> float:
        """Usually alpha / rank."""

    @property
    def magnitude(self) -> _Floats | None:
        """For DoRA, the length that each output's weights have after the change."""


def build_adapter(model: CausalLM, changes: Mapping[str, LowRankChange]) -> _core.Adapter:
    """Check `changes`, which are keyed by module path, and put them in the kernels' form.

    The result fits only this model object, and DoRA only its present weights.
    """
    check_adapter(model, changes)
    layers, sites = model.adaptable(), []
    with no_grad():
        for path, change in changes.items():
            down, up = _tensor(change.down), _tensor(change.up * np.float32(change.scale))
            gain = None if change.magnitude is None else _gain(layers[path], down, up, change.magnitude)
            sites.append((layers[path].site, down, up, gain))
    return _core.Adapter(sites)


def check_adapter(model: CausalLM, changes: Mapping[str, LowRankChange]) -> None:
    """Raise unless each change has a layer in the model, fits its shape and is finite."""
    if not changes:
        raise InvalidArgumentError("the adapter changes no module")
    layers = model.adaptable()
    if unmatched := [path for path in changes if path not in layers]:
        raise InvalidArgumentError(
            f"{len(changes) - len(unmatched)} of {len(changes)} adapter modules matched this model, which "
            f"has no {listing(unmatched)}; {_advice(unmatched, layers)}"
        )
    for path, change in changes.items():
        outputs, inputs = layers[path].weight.shape[:: -1 if isinstance(layers[path], nn.Embedding) else 1]
        factors = [change.down, change.up] + ([] if change.magnitude is None else [change.magnitude])
        shapes = [list(factor.shape) for factor in factors]
        rank = len(change.down)
        if rank == 0 or shapes != [[rank, inputs], [outputs, rank], [outputs]][: len(shapes)]:
            raise ShapeError(
                f"the adapter's {path} has factors of shapes {', '.join(map(str, shapes))}, but that layer "
                f"has {inputs} inputs and {outputs} outputs; {_OTHER_BASE}"
            )
        if not (np.isfinite(change.scale) and all(np.isfinite(factor).all() for factor in factors)):
            raise InvalidArgumentError(f"the adapter's {path} holds NaN or infinity; its training diverged")


def _tensor(values: _Floats) -> Tensor:
    return _core.from_buffer(np.ascontiguousarray(values, np.float32), _core.DType.float32)


def _gain(layer: nn.Linear | nn.Embedding, down: Tensor, up: Tensor, magnitude: _Floats) -> Tensor:
    """DoRA's factor for each output. The core does the sums, so they do not depend on the thread count."""
    weight = dense(layer.weight)
    changed = up @ down + (weight.T if isinstance(layer, nn.Embedding) else weight)
    lengths = np.sqrt((changed * changed).sum(1).numpy())
    return _tensor(np.divide(magnitude, lengths, out=np.zeros_like(lengths), where=lengths > 0))


def _advice(unmatched: Collection[str], paths: Collection[str]) -> str:
    """Look for one change of prefix that gives every unmatched name a layer."""
    prefixes: dict[str, list[str]] = {}
    for path in paths:
        for prefix, rest in _splits(path):
            prefixes.setdefault(rest, []).append(prefix)
    votes = Counter(
        (old, new) for name in unmatched for old, rest in _splits(name) for new in prefixes.get(rest, ())
    )
    # A change of layer number is no change of prefix: that adapter is for a deeper model.
    fitting = [pair for pair, n in votes.items() if n == len(unmatched) and not any(map(_has_index, pair))]
    if not fitting:
        return _OTHER_BASE
    old, new = min(fitting, key=lambda pair: len(pair[0]))
    if old and new:
        return f"they would fit with the prefix {new!r} in place of {old!r}"
    return f"they would fit with the prefix {new!r}" if new else f"they would fit without the prefix {old!r}"


def _splits(path: str) -> list[tuple[str, str]]:
    cuts = [0] + [index + 1 for index, character in enumerate(path) if character == "."]
    return [(path[:cut], path[cut:]) for cut in cuts]


def _has_index(prefix: str) -> bool:
    return any(part.isdigit() for part in prefix.split("."))
