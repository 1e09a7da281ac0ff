"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, overload

from budwood import _core
from budwood.errors import InvalidArgumentError, OutOfRangeError
from budwood.nn import functional
from budwood.nn.module import Module
from budwood.nn.parameter import Parameter
from budwood.optim import Adam, Optimizer
from budwood.tensors import Tensor, enable_grad

_Member = TypeVar("_Member")
_Module = TypeVar("_Module", bound=Module)


class _Container(Module, Generic[_Member]):
    """Keeps its members as attributes, like any module, and their names in order."""

    _kind: type = Module
    _names: Sequence[str] = ()  # replaced, never changed

    def _enlist(self, name: str) -> None:
        if name not in self._names:
            self._names = [*self._names, name]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if isinstance(value, self._kind):
            self._enlist(name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._names = [each for each in self._names if each != name]

    def _register(self, name: str, value: object, kind: type) -> None:
        super()._register(name, value, kind)
        if kind is self._kind:  # None holds a place too
            self._enlist(name)

    def _put(self, name: str, member: object) -> None:
        if self._kind is Parameter and type(member) is Tensor:
            member = Parameter(member)
        self._register(name, member, self._kind)

    def _take(self, name: str) -> _Member:
        member: _Member = vars(self)[name]
        delattr(self, name)
        return member

    def _items(self) -> list[tuple[str, _Member]]:
        return [(name, vars(self)[name]) for name in self._names]

    def __len__(self) -> int:
        return len(self._names)


class _List(_Container[_Member]):
    def __init__(self, members: Iterable[_Member] | None = None) -> None:
        super().__init__()
        self.extend(members or ())

    def _name(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise OutOfRangeError(f"index {index} is out of range for a {type(self).__name__} of {len(self)}")
        return self._names[index]

    def _refill(self, members: list[_Member]) -> None:
        for name in self._names:
            self._take(name)
        self.extend(members)

    def _like(self, members: list[_Member]) -> Self:
        return type(self)(members)

    def append(self, member: _Member) -> Self:
        """Add a member at the end."""
        self._put(str(len(self)), member)
        return self

    def extend(self, members: Iterable[_Member]) -> Self:
        """Add members at the end."""
        for member in members:
            self.append(member)
        return self

    def insert(self, index: int, member: _Member) -> None:
        """Add a member before `index`, and renumber."""
        *members, added = self.append(member)
        members.insert(index, added)
        self._refill(members)

    def pop(self, index: int = -1) -> _Member:
        """Remove and return a member, and renumber."""
        member = self[index]
        del self[index]
        return member

    @overload
    def __getitem__(self, index: int) -> _Member: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._like(list(self)[index]) if isinstance(index, slice) else vars(self)[self._name(index)]

    def __setitem__(self, index: int, member: _Member) -> None:
        self._put(self._name(index), member)

    def __delitem__(self, index: int | slice) -> None:
        for name in self._names[index] if isinstance(index, slice) else [self._name(index)]:
            self._take(name)
        self._refill(list(self))

    def __iter__(self) -> Iterator[_Member]:
        return map(vars(self).__getitem__, self._names)

    def __add__(self, members: Iterable[_Member]) -> Self:
        return self._like([*self, *members])

    def __iadd__(self, members: Iterable[_Member]) -> Self:
        return self.extend(members)


class _Dict(_Container[_Member]):
    def __init__(self, members: Mapping[str, _Member] | Iterable[tuple[str, _Member]] | None = None) -> None:
        super().__init__()
        self.update(members or ())

    def update(self, members: Mapping[str, _Member] | Iterable[tuple[str, _Member]]) -> None:
        """Add or replace members."""
        for name, member in dict(members).items():
            self._put(name, member)

    def pop(self, name: str) -> _Member:
        """Remove and return a member."""
        return self._take(name)

    def keys(self) -> list[str]:
        """The names, in order of insertion."""
        return list(self._names)

    def values(self) -> list[_Member]:
        """The members."""
        return [member for _, member in self._items()]

    def items(self) -> list[tuple[str, _Member]]:
        """The names with their members."""
        return self._items()

    def __getitem__(self, name: str) -> _Member:
        if name not in self._names:
            raise KeyError(name)
        member: _Member = vars(self)[name]
        return member

    def __setitem__(self, name: str, member: _Member) -> None:
        self._put(name, member)

    def __delitem__(self, name: str) -> None:
        self._take(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


class ModuleList(_List[_Module]):
    """Modules by position."""


class ModuleDict(_Dict[_Module]):
    """Modules by name, also readable as attributes."""


class ParameterList(_List[Tensor]):
    """Parameters by position. Plain tensors are wrapped."""

    _kind = Parameter


class ParameterDict(_Dict[Tensor]):
    """Parameters by name. Plain tensors are wrapped."""

    _kind = Parameter


class Sequential(_List[Module]):
    """Modules that each take the output of the one before. A single dict gives them names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else None
        for name, module in enumerate(modules) if named is None else named.items():
            self._put(str(name), module)

    def _like(self, members: list[Module]) -> Any:
        return Sequential(*members)

    def forward(self, input: Any) -> Any:
        """Run the modules in order."""
        members = self.__dict__
        for name in self._names:
            input = members[name](input)
        return input

    def fit(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        epochs: int = 1,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        optimizer: Optimizer | None = None,
        lr: float = 1e-3,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> list[float]:
        """Train on tensors or arrays, or on a loader of (inputs, targets), and return each epoch's mean loss.

        By default the loss is cross-entropy for integer targets and MSE for floats, and the optimiser is
        Adam at `lr`. `batch_size`, `shuffle` and `seed` are for the loader that is built from tensors.
        """
        from budwood.data import DataLoader, TensorDataset  # brings numpy.random, which inference never needs

        if targets is not None:
            inputs = DataLoader(TensorDataset(inputs, targets), batch_size, shuffle, seed=seed)
        elif isinstance(inputs, Tensor) or hasattr(inputs, "__array__"):
            raise InvalidArgumentError("fit: give targets with the inputs, or a loader of both")
        optimizer = optimizer or Adam(self.parameters(), lr)
        self.train()
        history = []
        for epoch in range(epochs):
            total, rows = 0.0, 0
            for x, y in inputs:
                criterion = loss or (
                    functional.mse_loss if y.dtype.is_floating_point else functional.cross_entropy
                )
                optimizer.zero_grad()
                with enable_grad():
                    output = self(x)
                    value = criterion(output, y.unsqueeze(-1) if _lacks_column(y, output) else y)
                value.backward()
                optimizer.step()
                total += _core.item(value) * len(y)
                rows += len(y)
            if not rows:
                raise InvalidArgumentError(
                    f"fit: epoch {epoch} has no batches; is the data empty, or a spent iterator?"
                )
            history.append(total / rows)
        return history


def _lacks_column(targets: Tensor, output: Tensor) -> bool:
    """Whether these are [rows] values for a [rows, 1] output, which would broadcast to a square."""
    return targets.dtype.is_floating_point and output.shape == (*targets.shape, 1)
