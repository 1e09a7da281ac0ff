"""Switching the recording of gradients on and off, for the calling thread alone."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from budwood import _core

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Outer(threading.local):
    """The modes to go back to. They are kept by thread so that one `GradMode` can be shared or nested."""

    def __init__(self) -> None:
        self.modes: list[bool] = []


_outer = _Outer()


class GradMode:
    """A context manager and decorator that sets the gradient mode."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        _outer.modes.append(_core.set_grad_enabled(self._enabled))

    def __exit__(self, *exception: object) -> None:
        _core.set_grad_enabled(_outer.modes.pop())

    def __call__(self, function: _Function) -> _Function:
        """Run each call of `function` in this mode. A generator leaves the mode whenever it yields."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with self:
                        value = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield value)
                except BaseException as error:  # GeneratorExit too: it is the generator's to handle
                    resume, sent = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: _Function, /) -> _Function: ...
def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Record no gradients, as `with no_grad():`, `@no_grad()` or `@no_grad`."""
    return GradMode(False) if function is None else GradMode(False)(function)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(function: _Function, /) -> _Function: ...
def enable_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Record gradients, even inside `no_grad`."""
    return GradMode(True) if function is None else GradMode(True)(function)


@overload
def inference_mode(mode: bool = True) -> GradMode: ...
@overload
def inference_mode(mode: _Function) -> _Function: ...
def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """The same as `no_grad`, which has no overhead left to remove."""
    return no_grad(mode) if callable(mode) else GradMode(not mode)


class set_grad_enabled:
    """Set the mode now; as a context manager, restore it afterwards."""

    def __init__(self, mode: bool) -> None:
        self._previous = _core.set_grad_enabled(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _core.set_grad_enabled(self._previous)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return _core.is_grad_enabled()


def is_tracked(*values: object) -> bool:
    """Whether an operation on these values would go on the tape."""
    return _core.is_grad_enabled() and any(
        isinstance(value, _core.TensorBase) and value.requires_grad for value in values
    )
