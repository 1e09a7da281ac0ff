"""Counter-based random numbers: each call takes one key, and its values depend on that key alone."""

from __future__ import annotations

import hashlib
import itertools
import operator
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Self, Unpack

from budwood import _core
from budwood.errors import DTypeError, InvalidArgumentError, ShapeError
from budwood.tensors import dtypes
from budwood.tensors.arguments import Sizes, either_way, integers
from budwood.tensors.creation import Options, as_tensor, dtype_from, finish, like

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor


def derive_key(*parts: int) -> int:
    """A 64-bit key that depends on every part and on their order."""
    text = ",".join(map(str, map(operator.index, parts)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class Generator:
    """A stream of keys, given by a seed and the number of calls so far. Threads may share one."""

    def __init__(self, device: object = None) -> None:
        dtypes.check_device(device)
        self.manual_seed(int.from_bytes(os.urandom(7), "little"))

    def manual_seed(self, seed: int) -> Self:
        """Start the stream of this seed."""
        self.set_state((seed, 0))
        return self

    def initial_seed(self) -> int:
        """The seed of the stream."""
        return self._seed

    def get_state(self) -> tuple[int, int]:
        """The seed and the number of calls so far."""
        return self._seed, self._calls

    def set_state(self, state: tuple[int, int]) -> None:
        """Go back to a state from `get_state`."""
        self._seed, self._calls = integers("seed", state)

    def next_key(self) -> int:
        """The key of one random call."""
        with _counter_lock:
            call = self._calls
            self._calls = call + 1
        return derive_key(self._seed, call)


class KeySource:
    """While entered, supplies the keys of this thread's random calls, and dropout's row keys."""

    __slots__ = ("_outer", "next_key", "row_keys")

    def __init__(self, next_key: Callable[[], int], row_keys: Tensor | None) -> None:
        self.next_key = next_key
        self.row_keys = row_keys

    def __enter__(self) -> None:
        self._outer, _thread.source = _thread.source, self

    def __exit__(self, *exception: object) -> None:
        _thread.source = self._outer


_counter_lock = threading.Lock()
_default = Generator()


class _Thread(threading.local):
    source = KeySource(_default.next_key, None)


_thread = _Thread()


def current_source() -> KeySource:
    """Where this thread's random calls get their keys."""
    return _thread.source


def next_key(generator: Generator | None = None) -> int:
    """The key of one random call."""
    return (generator or _thread.source).next_key()


def keyed(*parts: int, row_keys: Tensor | None = None) -> KeySource:
    """A context in which this thread's n-th random call is keyed by `parts` and n, and by nothing else.

    `row_keys` holds an int64 for each row, which dropout uses in place of the row's index. A row then gets
    the same mask wherever it stands in a batch.
    """
    calls = itertools.count()
    rows = None if row_keys is None else as_tensor(row_keys)
    return KeySource(lambda: derive_key(*parts, next(calls)), rows)


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, which initialisers, dropout and shuffling draw from."""
    return _default.manual_seed(seed)


def get_rng_state() -> tuple[int, int]:
    """The state of the default generator."""
    return _default.get_state()


def set_rng_state(state: tuple[int, int]) -> None:
    """Restore the default generator."""
    _default.set_state(state)


def _floats(
    distribution: Literal["uniform", "normal"], size: list[int], generator: Generator | None, options: Options
) -> Tensor:
    dtype = dtype_from(options, dtypes.float32)
    if not dtype.is_floating_point:
        raise DTypeError(f"{distribution} random values are floats, not {dtype.name}; use randint")
    values = _core.random(size, next_key(generator), distribution)
    if distribution == "uniform" and dtype.itemsize < 4:
        values = values.clamp(max=1 - dtypes.finfo(dtype).eps / 2)  # or rounding would reach 1
    return finish(values, options, dtype)


def rand(
    *sizes: Sizes, size: Sizes | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Uniform values in [0, 1)."""
    return _floats("uniform", either_way("rand", sizes, size), generator, options)


def randn(
    *sizes: Sizes, size: Sizes | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Standard normal values."""
    return _floats("normal", either_way("randn", sizes, size), generator, options)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Uniform values in [0, 1), of `input`'s shape and type."""
    return rand(input.shape, generator=generator, **like(input, options))


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Standard normal values of `input`'s shape and type."""
    return randn(input.shape, generator=generator, **like(input, options))


def normal(
    mean: Tensor | float,
    std: Tensor | float,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Normal values. Without `size`, they have the shape that `mean` and `std` broadcast to."""
    shape = (as_tensor(mean) + std).shape if size is None else size
    return (randn(shape, generator=generator) * std + mean).detach()


def randint(
    low: int = 0,
    high: Sizes | None = None,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high), as `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, (tuple, list)):
        raise DTypeError("randint: the size must be a tuple, as in randint(0, 10, (3,))")
    low, high = integers("randint", (low, high))
    if not 0 < high - low < 2**63:
        raise InvalidArgumentError(f"randint: [{low}, {high}) must hold between 1 and 2**63 - 1 integers")
    bits = _core.random(integers("randint", size), next_key(generator), "bits")
    return finish(bits % (high - low) + low, options, dtypes.int64)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n` in random order."""
    bits = _core.random((n,), next_key(generator), "bits")
    return finish(_core.argsort(bits, 0, False), options, dtypes.int64)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Ones with the probabilities in `input`, else zeros."""
    if not ((input >= 0) & (input <= 1)).all():
        raise InvalidArgumentError("bernoulli: probabilities must lie between 0 and 1")
    return (rand(input.shape, generator=generator) < input).to(input.dtype)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in a vector, or in each row of a matrix."""
    if input.ndim not in (1, 2) or input.shape[-1] == 0:
        raise ShapeError(f"multinomial: expected a vector or matrix of weights, got shape {input.shape}")
    weights = input.detach().float()
    if not (weights.isfinite() & (weights >= 0)).all():
        raise InvalidArgumentError("multinomial: the weights hold a NaN, an infinity or a negative value")
    needed = 1 if replacement else num_samples
    if num_samples < 1 or ((weights > 0).sum(-1) < needed).any():
        raise InvalidArgumentError(f"multinomial: cannot draw {num_samples} from so few positive weights")
    if not replacement:
        # Each index runs a race with an exponential time; the first to arrive are a weighted sample.
        times = -(-rand(weights.shape, generator=generator)).log1p()
        scaled = weights / weights.amax(-1, keepdim=True)
        ranks = (times.log() - scaled.log()).masked_fill(weights == 0, float("inf"))
        return ranks.topk(num_samples, largest=False).indices
    rows = weights.reshape(-1, weights.shape[-1]).numpy()
    bits = _core.random((len(rows), num_samples), next_key(generator), "bits").numpy()
    draws = (bits % 2**53) / 2**53
    bounds = rows.cumsum(1, dtype="float64")
    chosen = [row.searchsorted(draw * row[-1], side="right") for row, draw in zip(bounds, draws, strict=True)]
    return as_tensor(chosen, dtypes.int64).reshape(*weights.shape[:-1], num_samples)
