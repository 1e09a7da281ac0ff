"""The C++ core. Private: `budwood` and its subpackages are the public surface.

Functions on tensors are differentiable unless they say otherwise, accept any strides, count negative
axes from the end, and raise `budwood.errors`. Arithmetic is f32 (16-bit floats are widened and the
result rounded back) or, for integers, int64; uint64, float64 and float8 can be stored, moved and cast only.
Large kernels release the GIL. Functions marked *replayable* may appear in a `Recording`.
"""

import builtins
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, final

from budwood.tensors import Tensor

_Operand: TypeAlias = TensorBase | float | int | bool
_Weight: TypeAlias = TensorBase | PackedWeight

# Runtime

def isa() -> str:
    """The instruction set whose kernels are in use."""

def available_isas() -> list[str]:
    """Every instruction set that this build and this CPU share, slowest first."""

def get_num_threads() -> int: ...
def set_num_threads(count: int) -> None: ...
def set_thread_limit(count: int) -> int:
    """Cap the calling thread's launches (0: no cap), and return the previous cap."""

def trace_launches(work: Callable[[], object]) -> list[tuple[int, list[float]]]:
    """Run `work` on this thread alone. For each launch: the threads it would use, and its tasks' seconds."""

def usable_cpus(root: str = "/") -> int:
    """CPUs allowed by affinity and by the cgroup quotas found under `root`."""

class PoolSettings:
    max_bytes: int  # most bytes kept cached
    max_buffers: int
    max_per_class: int
    idle_seconds: float
    collect_seconds: float

class _PoolStats(TypedDict):
    hits: int
    misses: int
    live_bytes: int  # whole size classes
    requested_bytes: int  # the part of live_bytes that tensors asked for
    peak_bytes: int
    cached_bytes: int
    live_buffers: int
    cached_buffers: int
    collections: int
    releases: int  # buffers handed back to the system
    classes: list[tuple[int, int, int, int]]  # bytes, hits, misses, cached buffers

def pool_settings() -> PoolSettings: ...
def pool_configure(settings: PoolSettings) -> None: ...
def pool_stats() -> _PoolStats: ...
def pool_reset_stats() -> None:
    """Zero the event counters, and lower the peak to what is live."""

def pool_collect() -> int:
    """Release buffers idle for longer than their lifetime; returns the bytes released."""

def pool_clear() -> int: ...

# Tensors

@final
class DType(enum.Enum):
    bool = ...
    uint8 = ...
    int8 = ...
    uint16 = ...
    int16 = ...
    uint32 = ...
    int32 = ...
    uint64 = ...
    int64 = ...
    float8_e4m3fn = ...
    float8_e5m2 = ...
    float8_e4m3fnuz = ...
    float8_e5m2fnuz = ...
    float8_e8m0fnu = ...
    float16 = ...
    bfloat16 = ...
    float32 = ...
    float64 = ...
    @property
    def itemsize(self) -> int: ...
    @property
    def is_floating_point(self) -> builtins.bool: ...

class TensorBase:
    """A handle to a C++ tensor. It exports the buffer protocol, except for bf16 and f8: `bitcast` those."""

    def __new__(cls, source: TensorBase, /, *args: Any, **kwargs: Any) -> Self:
        """Another handle to the very same tensor. Further arguments are left to `__init__`."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def is_leaf(self) -> bool: ...
    @property
    def _strides(self) -> tuple[int, ...]: ...  # in elements
    @property
    def _version(self) -> int: ...
    @property
    def _address(self) -> int: ...
    @property
    def _is_contiguous(self) -> bool: ...
    @property
    def _producer(self) -> str | None: ...  # the operation that the tape will differentiate
    requires_grad: bool
    grad: Tensor | None

def set_tensor_class(cls: type[TensorBase]) -> None:
    """Choose the subclass (with `__slots__`, ideally) that every function here returns."""

def empty(shape: Sequence[int], dtype: DType) -> Tensor: ...
def full(shape: Sequence[int], value: float | int | bool, dtype: DType) -> Tensor: ...
def random(shape: Sequence[int], key: int, distribution: Literal["uniform", "normal", "bits"]) -> Tensor:
    """Element i depends only on the 64-bit key and i: f32 in [0, 1), standard normal, or int64 >= 0."""

def from_buffer(buffer: Any, dtype: DType) -> Tensor:
    """View a buffer whose items have `dtype`'s size, and keep it alive.

    It is copied only if it is read-only or misaligned, or has negative strides.
    """

def to_dlpack(x: TensorBase, versioned: bool, copied: bool) -> Any: ...
def from_dlpack(capsule: Any) -> Tensor: ...
def item(x: TensorBase) -> float | int | bool: ...
def detach(x: TensorBase) -> Tensor:
    """A view with no history. It shares the version counter."""

def bitcast(x: TensorBase, dtype: DType) -> Tensor:
    """A detached view of the same bits as a dtype of the same size."""

def reshape(x: TensorBase, shape: Sequence[int]) -> Tensor:
    """A view where strides allow, else a copy. One size may be -1."""

def permute(x: TensorBase, axes: Sequence[int]) -> Tensor: ...
def expand(x: TensorBase, shape: Sequence[int]) -> Tensor: ...
def slice(x: TensorBase, axis: int, start: int, stop: int, step: int) -> Tensor:
    """A view; 0 <= start <= stop <= size and step >= 1. *Replayable*."""

def clone(x: TensorBase) -> Tensor:
    """A contiguous copy."""

def cast(x: TensorBase, dtype: DType) -> Tensor:
    """Shares `x`'s memory if it has that dtype already."""

def assign(target: TensorBase, value: TensorBase) -> None:
    """Overwrite `target` in place, broadcasting and casting, and bump its version.

    If either needs a gradient, `target` takes over `value`'s history, and later use of any other tensor
    that shares its memory (unless detached) is an AutogradError. So is writing to a leaf that needs a
    gradient, or to a view of one.
    """

def rebind(target: TensorBase, value: TensorBase) -> None:
    """Make a leaf view `value`'s memory, shape and dtype: PyTorch's `target.data = value`."""

@final
class Unary(enum.Enum):
    neg = ...
    abs = ...
    sign = ...
    floor = ...
    ceil = ...
    round = ...
    trunc = ...
    exp = ...
    expm1 = ...
    log = ...
    log1p = ...
    sqrt = ...
    rsqrt = ...
    sin = ...
    cos = ...
    tanh = ...
    erf = ...
    sigmoid = ...
    softplus = ...
    relu = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...

@final
class Binary(enum.Enum):
    add = ...
    sub = ...
    mul = ...
    div = ...
    floor_divide = ...
    remainder = ...
    pow = ...
    maximum = ...
    minimum = ...
    bitwise_and = ...
    bitwise_or = ...
    bitwise_xor = ...
    eq = ...
    ne = ...
    lt = ...
    le = ...
    gt = ...
    ge = ...

@final
class Reduction(enum.Enum):
    sum = ...
    prod = ...
    amax = ...
    amin = ...

def unary(op: Unary, x: TensorBase) -> Tensor:
    """*Replayable*."""

def binary(op: Binary, a: _Operand, b: _Operand) -> Tensor:
    """Broadcasts and promotes as PyTorch does. *Replayable*."""

def where(condition: TensorBase, a: _Operand, b: _Operand) -> Tensor: ...
def reduce(op: Reduction, x: TensorBase, axes: Sequence[int], keepdim: bool) -> Tensor:
    """Reduces exactly the listed axes. Integers and bools sum to int64; ties share a gradient."""

def arg_extreme(x: TensorBase, axis: int, largest: bool) -> Tensor:
    """The first index of the extreme (or of a NaN), with `axis` kept at size 1."""

def argsort(x: TensorBase, axis: int, descending: bool) -> Tensor:
    """Stable; NaN counts as the largest."""

def cumsum(x: TensorBase, axis: int) -> Tensor: ...
def softmax(x: TensorBase, axis: int, log: bool) -> Tensor:
    """*Replayable*."""

def matmul(a: TensorBase, b: TensorBase) -> Tensor:
    """NumPy's rules: vectors, matrices and broadcast batches, of floats."""

def cat(parts: Sequence[TensorBase], axis: int) -> Tensor: ...
def index_select(x: TensorBase, axis: int, index: TensorBase) -> Tensor:
    """`numpy.take`: the index's shape replaces `axis`. Indices are integers in [0, size)."""

def gather(x: TensorBase, axis: int, index: TensorBase) -> Tensor: ...
def scatter(x: TensorBase, axis: int, index: TensorBase, source: TensorBase, add: bool) -> Tensor:
    """Out of place; `source` has the index's shape."""

# Autograd

def is_grad_enabled() -> bool: ...
def set_grad_enabled(enabled: bool) -> bool:
    """For the calling thread; returns the previous mode."""

def backward(roots: Sequence[TensorBase], grads: Sequence[TensorBase | None], retain_graph: bool) -> None:
    """Accumulate into the leaves' `grad`. None stands for 1 at a one-element root. Re-entrant."""

def gradients(
    roots: Sequence[TensorBase],
    grads: Sequence[TensorBase | None],
    inputs: Sequence[TensorBase],
    retain_graph: bool,
) -> list[Tensor | None]:
    """Like `backward`, but returns the inputs' f32 gradients (None where unused) and changes no `grad`."""

def attach(
    name: str,
    inputs: Sequence[TensorBase],
    outputs: Sequence[TensorBase],
    backward: Callable[[list[Tensor | None]], Sequence[TensorBase | None]],
    always: bool = False,
) -> list[Tensor]:
    """Put a user-defined operation on the tape, and return its outputs with that history.

    `backward` maps the outputs' gradients (None where unused) to the inputs', with gradients off, and is
    dropped once it has run. It must hold only detached tensors or `SavedTensor`s, or the graph will leak.
    `always` records the node even if no input needs a gradient, as checkpointing requires.
    """

@final
class SavedTensor:
    def __init__(self, tensor: TensorBase) -> None: ...
    def get(self) -> Tensor:
        """The detached tensor; an AutogradError if it was changed in place since."""

# Layers

@final
class PackedWeight:
    """A frozen [out, in] matrix in the kernels' layout. It keeps no reference to its source."""

    def __init__(self, weight: TensorBase, format: Literal["f32", "bf16", "f16", "int8", "int4"]) -> None: ...
    @staticmethod
    def empty(
        shape: tuple[int, int], format: Literal["f32", "bf16", "f16", "int8", "int4"]
    ) -> PackedWeight: ...
    @staticmethod
    def calibrated_int4(
        weight: TensorBase, order: TensorBase, lower: TensorBase, costs: TensorBase
    ) -> PackedWeight:
        """Rounded with error feedback, as in GPTQ. csrc/tensor/calibrated.h describes the factors."""

    @staticmethod
    def from_ggml(rows: TensorBase, type: str, format: str) -> PackedWeight:
        """From the bytes of each row in a GGUF file. Its codes are kept where `format` can hold them."""

    @staticmethod
    def from_panels(
        panels: TensorBase, shape: tuple[int, int], format: str, panel_width: int
    ) -> PackedWeight:
        """An int8 or int4 weight from `panels()`. At this CPU's width, it views them and keeps them alive."""

    def panels(self) -> Tensor: ...  # its memory, as uint8
    @property
    def panel_width(self) -> int: ...
    @staticmethod
    def fill(pieces: Sequence[tuple[PackedWeight, int, TensorBase]]) -> None:
        """Pack each (weight, first row, rows). They start and end at multiples of 32, or at the last row."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def format(self) -> str: ...
    @property
    def compute(self) -> Literal["precise", "fast"]: ...
    def with_compute(self, compute: Literal["precise", "fast"]) -> PackedWeight:
        """The same memory, for products of another precision."""

    @property
    def large_inputs(self) -> list[int]: ...
    def with_screen(self, large_inputs: Sequence[int]) -> PackedWeight:
        """The same int8 weight, whose products estimate all but a row's greatest outputs from an int4 copy.

        That copy also holds the low four bits of up to 32 `large_inputs`. With none, there is no screen.
        """

    @property
    def nbytes(self) -> int: ...
    def unpack(self) -> Tensor: ...  # f32

def linear(x: TensorBase, weight: _Weight, bias: TensorBase | None) -> Tensor: ...

class Rows(enum.Enum):
    """What a tensor's rows stand for: every token of a batch, or those whose logits it asks for."""

    tokens = 0
    logits = 1

def project(
    x: TensorBase,
    projections: Sequence[
        tuple[_Weight, TensorBase | None, int, tuple[TensorBase, TensorBase, float] | None]
    ],
    residual: TensorBase | None = None,
    batch: Batch | None = None,
    rows: Rows | None = None,
) -> list[Tensor]:
    """Several linear layers (weight, bias, adapter site, LoRA) of one input, in one launch. *Replayable*.

    A LoRA is the down, up and scale of `add_low_rank`.
    `residual` is added to a single projection's output. With a batch, `x` has a row per token or a row per
    logit row, as `rows` says, and each row gets its sequence's `Adapter` (without gradients only).
    """

def reshape_rows(x: TensorBase, shape: Sequence[int]) -> Tensor:
    """x with each row in another shape. *Replayable*."""

def top_k_gates(scores: TensorBase, bias: TensorBase | None, k: int, normalize: bool, eps: float) -> Tensor:
    """Each row's k scores that are greatest once `bias` is added, and zeros elsewhere. *Replayable*.

    With `normalize`, they are divided by their sum plus eps.
    """

def mix_experts(
    x: TensorBase, gates: TensorBase, experts: Sequence[tuple[_Weight, _Weight, _Weight]], activation: Unary
) -> Tensor:
    """Each row's gated MLPs (gate, up, down), weighted by its gates that are not zero. *Replayable*."""

def add_low_rank(y: TensorBase, x: TensorBase, down: TensorBase, up: TensorBase, scale: float) -> Tensor:
    """Trainable LoRA: y + scale * (x @ down.T) @ up.T."""

def embedding(weight: _Weight, ids: TensorBase) -> Tensor: ...  # f32
def rms_norm(x: TensorBase, weight: TensorBase, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise each run of `len(weight)` values of the last axis; times offset + weight. *Replayable*."""

def layer_norm(x: TensorBase, weight: TensorBase, bias: TensorBase | None, eps: float) -> Tensor:
    """Runs as in `rms_norm`. *Replayable*."""

def gated(activation: Unary, gate: TensorBase, up: TensorBase) -> Tensor:
    """activation(gate) * up. *Replayable*."""

def dropout(x: TensorBase, p: float, key: int, row_keys: TensorBase | None = None) -> Tensor:
    """The mask depends on the key, the row's key (by default its index) and the column alone."""

def cross_entropy(logits: TensorBase, targets: TensorBase, ignore_index: int, mean: bool) -> Tensor:
    """Of logits [rows, classes]: each row's loss (0 where ignored), or the mean of those not ignored."""

def mse_loss(prediction: TensorBase, target: TensorBase) -> Tensor:
    """The mean, for equal shapes."""

def head_loss(hidden: TensorBase, weight: _Weight, targets: TensorBase, softcap: float = 0.0) -> Tensor:
    """The summed cross-entropy of hidden @ weight.T, holding only a chunk of logits at a time."""

# Images [batch, channels, height, width], and recurrent layers

def convolve(
    x: TensorBase,
    weight: TensorBase,  # [outputs, channels / groups, height, width]
    bias: TensorBase | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    groups: int,
) -> Tensor: ...
def max_pool(
    x: TensorBase, rows: Sequence[tuple[int, int, int]], columns: Sequence[tuple[int, int, int]]
) -> list[Tensor]:
    """The greatest value in each window (start, stop, step), and its int32 index in the flattened plane."""

def sum_pool(
    x: TensorBase, rows: Sequence[tuple[int, int, int]], columns: Sequence[tuple[int, int, int]]
) -> Tensor: ...
def batch_norm(
    x: TensorBase, weight: TensorBase, bias: TensorBase, eps: float, moments: TensorBase | None
) -> list[Tensor]:
    """The result, and the mean and biased variance [channels, 2]: those given, or else the batch's."""

def group_norm(x: TensorBase, weight: TensorBase, bias: TensorBase, eps: float, groups: int) -> Tensor: ...

class Cell(enum.Enum):
    tanh = ...
    relu = ...
    gru = ...
    lstm = ...

def recur(
    cell: Cell,
    x: TensorBase,  # [rows, gates * size]: step t has a row for each of the first batch_sizes[t] sequences
    batch_sizes: Sequence[int],
    hidden: TensorBase,
    memory: TensorBase | None,
    weight: TensorBase,
    bias: TensorBase | None,
    reverse: bool,
) -> list[Tensor]:
    """A layer's outputs [rows, size] for its projected inputs, its last hidden state, and its last memory."""

# Optimisers. Parameters are f32; their versions are bumped. Those with no gradient must be left out.

def sgd_step(
    parameters: Sequence[TensorBase],
    velocities: Sequence[TensorBase],  # empty without momentum; zeros (and no dampening) at the first step
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> None: ...
def adam_step(
    parameters: Sequence[TensorBase],
    means: Sequence[TensorBase],
    squares: Sequence[TensorBase],
    step: int,  # from 1
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> None: ...
def grad_norm(parameters: Sequence[TensorBase]) -> float: ...  # 2-norm; skips those with no gradient
def scale_grads(parameters: Sequence[TensorBase], factor: float) -> None: ...

# Sequences

@final
class LayerState:
    """A layer has keys and values, or reads those of `source`, or has a recurrent state, or none."""

    def __init__(
        self,
        *,
        kv_heads: int = 0,
        head_dim: int = 0,
        window: int = 0,
        source: int = -1,
        conv_floats: int = 0,
        matrix_rows: int = 0,
        matrix_columns: int = 0,
    ) -> None: ...

@final
class CacheLayout:
    """Where the layers' state lies in pages. It reserves no memory."""

    def __init__(self, layers: Sequence[LayerState], dtype: DType) -> None: ...
    @property
    def page_bytes(self) -> int: ...  # the unit of memory: 32 tokens in every layer that has keys
    @property
    def recurrent_bytes(self) -> int: ...  # of one sequence at one position
    def peak_pages(self, length: int, step: int) -> int:
        """The most pages that a sequence holds on its way to `length`, at `step` tokens a time."""

@final
class KVSnapshot:
    """The windows' pages and the recurrent state that a sequence needs to go on from the end of a page."""

@final
class KVPage:
    """A counted reference to a page, which is free again when no handle or sequence holds it."""

    @property
    def holders(self) -> int: ...  # this handle included

@final
class KVSequence:
    """One sequence's keys and values. Dropping it frees the pages that nothing else holds."""

    @property
    def length(self) -> int: ...
    planned_length: int  # how long it is known to become, which LongRoPE's rotation depends on
    def pages_needed(self, tokens: int, checkpoints: int = 0) -> int:
        """Free pages that appending so many tokens takes, with the copy of a shared last page."""

    def pages_to_reach(self, length: int, step: int) -> int:
        """The same for steps of at most `step` tokens, with the history released after each."""

    def restorable(self, length: int) -> int:
        """The greatest length up to this one that `truncate` can return to."""

    def release_history(self) -> None:
        """Free what only a rollback would need: pages behind the windows, and earlier recurrent states."""

    def snapshot(self, length: int) -> KVSnapshot | None: ...  # at the end of a page, if that is restorable
    def restore(self, snapshot: KVSnapshot) -> None: ...  # after `append_page` has reached its length
    def truncate(self, length: int) -> None: ...
    def fork(self) -> KVSequence:
        """A copy that shares its pages until either side writes."""

    def page(self, index: int) -> KVPage: ...  # a full page
    def append_page(self, page: KVPage) -> None: ...  # the length must be a multiple of the page size

class KVCache:
    """Pages of `page_tokens` tokens, committed as they are first used."""

    page_tokens: int  # 32; a class attribute
    def __init__(self, layout: CacheLayout, max_bytes: int) -> None: ...
    def pages_used_without(self, pages: Sequence[KVPage], snapshots: Sequence[KVSnapshot]) -> int:
        """The pages that would still be in use if these were dropped."""

    @property
    def page_bytes(self) -> int: ...
    @property
    def total_pages(self) -> int: ...
    @property
    def free_pages(self) -> int: ...
    def sequence(self) -> KVSequence: ...
    def trim(self) -> None:
        """Give the memory of free pages back to the system."""

@final
class Adapter:
    """Frozen low-rank changes by site. A site's output is (base + x @ down.T @ up.T) * gain, then bias."""

    def __init__(self, sites: Sequence[tuple[int, TensorBase, TensorBase, TensorBase | None]]) -> None:
        """Each is (site, down [rank, in], up [out, rank] with the scale folded in, DoRA's gain [out]).

        An embedding's `in` is its vocabulary.
        """

class Batch:
    """The ragged input of one forward pass: the sequences' new tokens, laid end to end."""

    def __init__(
        self,
        tokens: Sequence[Sequence[int]],
        *,
        sequences: Sequence[KVSequence] | None = None,
        starts: Sequence[int] | None = None,
        logit_rows: Sequence[int] | None = None,
        adapters: Sequence[Adapter | None] | None = None,
        checkpoints: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """With `sequences`, tokens continue them, and pages are reserved now (OutOfMemoryError if full).

        Without, positions count from `starts` (default 0); in cacheless attention a sequence that starts
        at n > 0 continues the first n tokens of the first: a shared prefix is computed once.
        `logit_rows` are ascending indices into the flat tokens (default: all).
        With `checkpoints`, each sequence keeps its recurrent state at those lengths, and its earlier ones,
        until `release_history`.
        """

    @property
    def tokens(self) -> Tensor: ...  # these four are int64 copies
    @property
    def positions(self) -> Tensor: ...
    @property
    def offsets(self) -> Tensor: ...
    @property
    def logit_rows(self) -> Tensor: ...
    def sequence_ids(self, rows: Rows) -> Tensor: ...  # the index of each row's sequence
    def __len__(self) -> int: ...  # tokens
    def adapts(self, site: int) -> bool: ...  # whether any sequence's adapter changes this site
    def commit(self) -> None:
        """Advance the sequences past these tokens. Skip it after a failure and they are as they were."""

def embed_tokens(weight: _Weight, batch: Batch, site: int) -> Tensor:
    """*Replayable*, and applies the batch's adapters."""

def embed_positions(weight: _Weight, batch: Batch, site: int) -> Tensor:
    """*Replayable*, and applies the batch's adapters."""

def select_logit_rows(x: TensorBase, batch: Batch) -> Tensor:
    """*Replayable*."""

def rotary_table(frequencies: TensorBase, batch: Batch, scale: float) -> Tensor:
    """[tokens, 2 * len(frequencies)]: scaled cosines, then sines; once per pass. *Replayable*."""

def long_rotary_table(frequencies: TensorBase, batch: Batch, scale: float, threshold: int) -> Tensor:
    """The same; sequences longer than `threshold` take the second row of `frequencies`. *Replayable*."""

def rope(x: TensorBase, table: TensorBase, head_dim: int = 0) -> Tensor:
    """Rotate each head of x [tokens, heads * head_dim], as far as the table's width. *Replayable*."""

def position_scales(batch: Batch, beta: float, period: int) -> Tensor:
    """[tokens, 1]: 1 + beta * log(1 + position // period). *Replayable*."""

def shared_attention(
    q: TensorBase, batch: Batch, cache: KVCache | None, layer: int, scale: float, rows: Rows
) -> Tensor:
    """Attention over the keys and values that this layer's source has stored in the cache. *Replayable*."""

def short_conv(
    x: TensorBase,
    weight: TensorBase,
    bias: TensorBase | None,
    silu: bool,
    batch: Batch,
    cache: KVCache | None,
    layer: int,
) -> Tensor:
    """A causal convolution of each channel of x [tokens, channels] by [channels, 1, taps]. *Replayable*."""

def gated_delta_rule(
    qkv: TensorBase,
    a: TensorBase,
    b: TensorBase,
    a_log: TensorBase,
    dt_bias: TensorBase,
    key_heads: int,
    key_dim: int,
    batch: Batch,
    cache: KVCache | None,
    layer: int,
) -> Tensor:
    """Gated DeltaNet's recurrence, as csrc/ops/layers/delta_rule.h defines it. *Replayable*."""

def bidirectional_attention(
    q: TensorBase,
    k: TensorBase,
    v: TensorBase,
    batch: Batch,
    head_dim: int,
    scale: float,
    window: int = 0,
    bias: TensorBase | None = None,
) -> Tensor:
    """An encoder's attention: each token sees its whole sequence, or the tokens less than `window` away.

    `bias` is [heads, 2 R + 1], and its column R + key - query is added to a score.
    """

def attention(
    q: TensorBase,
    k: TensorBase,
    v: TensorBase,
    batch: Batch,
    cache: KVCache | None,
    layer: int,
    head_dim: int,
    scale: float,
    window: int = 0,
) -> Tensor:
    """Causal grouped-query attention on [tokens, heads * head_dim]. *Replayable*.

    With a cache it stores k and v, reads them back and has no gradient; the result is bit-identical under
    any batching. `window` counts the token itself; 0 is no window.
    """

@final
class Recording:
    """The replayable calls of one forward pass without gradients, to be run again on any batch."""

    def __init__(self, forward: Callable[[], TensorBase], caller: Callable[[], str] | None = None) -> None:
        """Run `forward` eagerly and record it. Weights are held by reference.

        `caller` names the operation that is running, whenever that is not a replayable one.
        """

    @property
    def obstacle(self) -> str: ...  # the first reason why it is not complete, or ""
    def take_result(self) -> Tensor: ...  # what `forward` returned; once
    @property
    def complete(self) -> bool: ...  # False if the result depends on a call that is not replayable
    def replay(self, batch: Batch, cache: KVCache | None) -> Tensor: ...  # releases the GIL once

# Passes over the vocabulary. Logits are f32 [rows, vocabulary].

@final
class Sampler:
    def __init__(
        self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, stream: int
    ) -> None:
        """Temperature 0 is greedy; top_k 0, top_p 1 and min_p 0 keep everything. Seeds are uint64."""

def choose_tokens(logits: TensorBase, draws: Sequence[tuple[int, Sampler, int]]) -> list[int]:
    """A token for each (row, sampler, position); -1 if the row has a NaN, +inf or nothing finite.

    It is the Gumbel-max of the filters' survivors, with noise keyed by seed, stream, position and token.
    """

def token_probabilities(logits: TensorBase, row: int, sampler: Sampler) -> Tensor:
    """The distribution that `choose_tokens` draws from."""

def log_normalizers(logits: TensorBase, rows: Sequence[int]) -> list[float]: ...  # each row's logsumexp
def top_tokens(logits: TensorBase, row: int, count: int) -> list[int]: ...  # likeliest first

# Prefetching

@final
class TensorBatches:
    """Batch i holds, from each tensor, the rows order[offsets[i]:offsets[i + 1]]."""

    def __init__(self, tensors: Sequence[TensorBase], order: TensorBase, offsets: TensorBase) -> None: ...
    def __len__(self) -> int: ...
    def __call__(self, index: int) -> list[Tensor]: ...

@final
class Prefetcher:
    """Yields fetch(0) to fetch(count - 1) in order, computed at most `depth` ahead on C++ threads.

    `TensorBatches` run without the GIL. An exception is raised in its turn (wrap a StopIteration).
    Ctrl-C interrupts a wait. Workers' kernels run inline. Close it before the interpreter exits.
    """

    def __init__(
        self, fetch: TensorBatches | Callable[[int], Any], count: int, workers: int, depth: int
    ) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
    def close(self) -> None: ...
