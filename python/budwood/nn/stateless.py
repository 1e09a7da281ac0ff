"""Layers that only pass their settings to a function, declared as dataclasses of those settings."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar, TypeVar, dataclass_transform

from budwood.nn.module import Module
from budwood.tensors import Tensor


class Stateless(Module):
    """The base of a class that `calling` decorates."""

    _function: ClassVar[Callable[..., Any]]
    _keywords: ClassVar[tuple[str, ...]] = ()

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._keywords}

    def forward(self, input: Tensor) -> Any:
        """Apply the layer's function."""
        return type(self)._function(input, **self._settings())

    def extra_repr(self) -> str:
        """The settings."""
        settings = self._settings().items()
        return ", ".join(f"{name}={value!r}" for name, value in settings if name not in self._buffers)


_Layer = TypeVar("_Layer", bound=Stateless)


@dataclass_transform(eq_default=False)
def calling(function: Callable[..., Any]) -> Callable[[type[_Layer]], type[_Layer]]:
    """Make a class's fields the arguments of its constructor, and the keywords of `function`.

    A field `inplace` is accepted and not passed on: the pool reuses buffers anyway.
    """

    def decorate(cls: Any) -> Any:
        cls._function = function
        if cls.__annotations__:  # else its base's constructor serves, and writing one would slow the import
            dataclass(eq=False, repr=False)(cls)
        names = [each.name for each in fields(cls)] if is_dataclass(cls) else []
        cls._keywords = tuple(name for name in names if name != "inplace")
        return cls

    return decorate
