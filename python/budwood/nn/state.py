"""What a model's layers keep of each sequence, and the paged cache that holds it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from budwood import _core
from budwood._core import DType
from budwood.errors import InvalidArgumentError

_CACHE_DTYPES = {"f16": DType.float16, "f32": DType.float32, "int8": DType.int8}


@dataclass(frozen=True)
class KVState:
    """A key and a value for each head and token; with a `window`, for only the latest tokens."""

    kv_heads: int
    head_dim: int
    window: int = 0


@dataclass(frozen=True)
class SharedKV:
    """The layer stores nothing, and attends to the keys and values of the earlier layer `source`."""

    source: int


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size: a short convolution's latest inputs, and a delta rule's matrices.

    Attributes:
        conv_floats: (taps - 1) * channels.
        matrix_rows: heads * key_dim.
        matrix_columns: value_dim.
    """

    conv_floats: int = 0
    matrix_rows: int = 0
    matrix_columns: int = 0


LayerState: TypeAlias = KVState | SharedKV | RecurrentState | None


@dataclass(frozen=True)
class KVSpec:
    """What a model keeps of a sequence: in each layer, a key and a value for each head and token.

    For layers that differ, make it with `of`. `kv_heads` and `head_dim` are then the greatest of any layer.
    """

    layers: int
    kv_heads: int
    head_dim: int
    by_layer: tuple[LayerState, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if min(self.layers, self.kv_heads, self.head_dim) < 1:
            raise InvalidArgumentError(f"every size must be positive in {self}")

    @classmethod
    def of(cls, states: Iterable[LayerState]) -> Self:
        """From each layer's own state. None stands for a layer that keeps nothing."""
        states = tuple(states)
        if strange := [state for state in states if not isinstance(state, LayerState)]:
            raise InvalidArgumentError(
                f"a layer's state is a KVState, a SharedKV, a RecurrentState or None, not {strange[0]!r}"
            )
        keyed = [state for state in states if isinstance(state, KVState)] or [KVState(1, 1)]
        kv_heads, head_dim = max(s.kv_heads for s in keyed), max(s.head_dim for s in keyed)
        is_uniform = set(states) == {KVState(kv_heads, head_dim)}
        return cls(len(states), kv_heads, head_dim, by_layer=None if is_uniform else states)

    @property
    def states(self) -> tuple[LayerState, ...]:
        """Each layer's state."""
        return self.by_layer or (KVState(self.kv_heads, self.head_dim),) * self.layers

    @property
    def window(self) -> int:
        """The longest window of any layer, or 0."""
        return max((state.window for state in self.by_layer or () if isinstance(state, KVState)), default=0)

    def layout(self, dtype: Literal["f16", "f32", "int8"] = "f16") -> _core.CacheLayout:
        """How the core would lay out a cache. It reserves no memory."""
        if dtype not in _CACHE_DTYPES:
            raise InvalidArgumentError(f"a KV cache holds 'f16', 'f32' or 'int8', not {dtype!r}")
        states = [_core.LayerState(**(vars(state) if state else {})) for state in self.states]
        return _core.CacheLayout(states, _CACHE_DTYPES[dtype])

    def page_bytes(self, dtype: Literal["f16", "f32", "int8"] = "f16") -> int:
        """The memory of one page: 32 tokens in every layer that has keys."""
        return self.layout(dtype).page_bytes


class KVCache(_core.KVCache):
    """Paged state for many sequences. `max_bytes` is a limit: pages take memory when first used."""

    def __init__(
        self, spec: KVSpec, max_bytes: int = 1 << 30, dtype: Literal["f16", "f32", "int8"] = "f16"
    ) -> None:
        self.layout = spec.layout(dtype)
        super().__init__(self.layout, max_bytes)
        self.spec = spec
