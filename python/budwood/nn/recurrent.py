"""Recurrent layers. All steps' inputs are projected in one product, and the core runs the loop over time."""

from typing import Any, ClassVar, Literal, TypeAlias

from budwood import _core
from budwood.checks import one_of, whole_number
from budwood.errors import DTypeError, ShapeError, UnsupportedError
from budwood.nn import functional, init
from budwood.nn.functional.layers import check_probability
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.nn.utils.rnn import PackedSequence
from budwood.tensors import DType, Tensor, cat, empty, stack, zeros

State: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the hidden state, and for an LSTM also the memory

_GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Module):
    """Sets of four weights, told apart by a suffix: one for each layer and direction."""

    _cell: str
    _settings: ClassVar[tuple[str, ...]] = ("bias",)

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = whole_number("input_size", input_size, least=1)
        self.hidden_size = whole_number("hidden_size", hidden_size, least=1)
        self.bias = bias

    def _add_weights(self, suffix: str, inputs: int, device: object, dtype: DType | None) -> None:
        rows = _GATES[self._cell] * self.hidden_size
        shapes = (rows, inputs), (rows, self.hidden_size), (rows,), (rows,)
        for name, shape in zip(_WEIGHTS if self.bias else _WEIGHTS[:2], shapes, strict=False):
            setattr(self, name + suffix, Parameter(empty(shape, device=device, dtype=dtype)))

    def reset_parameters(self) -> None:
        """Draw every weight and bias uniformly within 1 / sqrt(hidden_size)."""
        bound = self.hidden_size**-0.5
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, input: Tensor, batched_ndim: int) -> None:
        if input.ndim not in (batched_ndim - 1, batched_ndim) or input.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__}: expected {batched_ndim} dimensions, or one fewer without a batch, "
                f"that end in input_size {self.input_size}; got shape {input.shape}"
            )

    def _initial(self, hx: State | None, shape: tuple[int, ...]) -> list[Tensor]:
        """The parts of a state, which is zero unless it is given."""
        name, count = type(self).__name__, 2 if self._cell == "lstm" else 1
        if hx is None:
            return [zeros(shape)] * count
        parts = list(hx) if isinstance(hx, tuple | list) else [hx]
        if len(parts) != count:
            raise DTypeError(f"{name}: the state must be {'a pair (h, c)' if count == 2 else 'one tensor'}")
        for part in parts:
            if part.shape != shape:
                raise ShapeError(f"{name}: expected a state of shape {shape}, got {part.shape}")
        return parts

    def _run(
        self, suffix: str, rows: Tensor, batch_sizes: list[int], state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs of one set of weights for packed rows, and the last state."""
        weight_ih, weight_hh = (getattr(self, name + suffix) for name in _WEIGHTS[:2])
        bias_ih, bias_hh = (getattr(self, name + suffix) if self.bias else None for name in _WEIGHTS[2:])
        if bias_ih is not None and self._cell != "gru":  # one sum over the rows serves both gradients
            bias_ih, bias_hh = bias_ih + bias_hh, None
        cell, x = _core.Cell[self._cell], functional.linear(rows, weight_ih, bias_ih)
        memory, reverse = state[1] if len(state) == 2 else None, suffix.endswith("_reverse")
        output, *last = _core.recur(cell, x, batch_sizes, state[0], memory, weight_hh, bias_hh, reverse)
        return output, last[: len(state)]

    def extra_repr(self) -> str:
        """The sizes and settings."""
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)
        return f"{self.input_size}, {self.hidden_size}, {settings}"


def _as_state(parts: list[Tensor]) -> State:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


class _Layers(_Recurrent):
    _settings = ("num_layers", "bias", "batch_first", "dropout", "bidirectional")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        if proj_size:
            raise UnsupportedError("Budwood's recurrent layers have no proj_size")
        super().__init__(input_size, hidden_size, bias)
        self.num_layers = whole_number("num_layers", num_layers, least=1)
        self.batch_first = batch_first
        self.dropout = check_probability(dropout)
        self.bidirectional = bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            inputs = len(self._directions) * hidden_size if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", inputs, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Nothing: this matters only on a GPU."""

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, Any]:
        """The last layer's outputs, laid out like the input, and every layer's last state.

        The input is [steps, batch, input_size], `batch_first`, without a batch, or packed. A state is
        [layers * directions, batch, hidden_size].
        """
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        self._check_input(input, 3)
        flipped = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if flipped else input
        if not len(x):
            raise ShapeError(f"{type(self).__name__}: an input of shape {input.shape} has no steps")
        batch = x.shape[1] if x.ndim == 3 else 1
        shape = self._state_shape(*x.shape[1:-1])
        state = [part.reshape(self._state_shape(batch)) for part in self._initial(hx, shape)]
        rows, state = self._run_layers(x.flatten(0, -2), [batch] * len(x), state)
        output = rows.unflatten(0, x.shape[:-1])
        last = _as_state([part.reshape(shape) for part in state])
        return output.transpose(0, 1) if flipped else output, last

    def _forward_packed(self, input: PackedSequence, hx: State | None) -> tuple[PackedSequence, State]:
        def reordered(state: list[Tensor], order: Tensor | None) -> list[Tensor]:
            return state if order is None else [part.index_select(1, order) for part in state]

        batch_sizes = input.batch_sizes.tolist()
        state = reordered(self._initial(hx, self._state_shape(batch_sizes[0])), input.sorted_indices)
        rows, state = self._run_layers(input.data, batch_sizes, state)
        return input._replace(data=rows), _as_state(reordered(state, input.unsorted_indices))

    def _state_shape(self, *batch: int) -> tuple[int, ...]:
        return self.num_layers * len(self._directions), *batch, self.hidden_size

    def _run_layers(
        self, rows: Tensor, batch_sizes: list[int], state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            rows = functional.dropout(rows, self.dropout, self.training and layer > 0)
            outputs = []
            for direction in self._directions:
                first = [part[len(finals)] for part in state]
                output, last = self._run(f"_l{layer}{direction}", rows, batch_sizes, first)
                outputs.append(output)
                finals.append(last)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, [stack(parts) for parts in zip(*finals, strict=True)]


class LSTM(_Layers):
    """Layers of long short-term memory. The state is a pair (h, c)."""

    _cell = "lstm"


class GRU(_Layers):
    """Layers of gated recurrent units."""

    _cell = "gru"


class RNN(_Layers):
    """Elman's recurrent layers. The further arguments are `GRU`'s."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._cell = self.nonlinearity = one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class _Step(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: State | None = None) -> Any:
        """The state [batch, hidden_size] after an input [batch, input_size]. The batch is optional."""
        self._check_input(input, 2)
        shape = (*input.shape[:-1], self.hidden_size)
        rows = input.reshape(-1, self.input_size)
        state = [part.reshape(-1, self.hidden_size) for part in self._initial(hx, shape)]
        return _as_state([part.reshape(shape) for part in self._run("", rows, [len(rows)], state)[1]])


class LSTMCell(_Step):
    """One step of an `LSTM`."""

    _cell = "lstm"


class GRUCell(_Step):
    """One step of a `GRU`."""

    _cell = "gru"


class RNNCell(_Step):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        device: object = None,
        dtype: DType | None = None,
    ) -> None:
        self._cell = self.nonlinearity = one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, device, dtype)
