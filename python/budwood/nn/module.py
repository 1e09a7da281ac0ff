"""The base class of layers and models."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from budwood import _core, inference
from budwood._core import DType, PackedWeight
from budwood.errors import DTypeError, InvalidArgumentError, ShapeError, StateError, UnsupportedError
from budwood.nn.parameter import Parameter, dense, pack_like
from budwood.optim.gradients import clear_gradients
from budwood.tensors import Tensor, as_tensor, empty
from budwood.wording import some

_revisions = itertools.count(1)
_revision = 0


def revision() -> int:
    """A number that changes whenever any module's attributes do, so that recorded steps can be dropped."""
    return _revision


def _revise() -> None:
    global _revision
    _revision = next(_revisions)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Hook:
    """A function that runs around a module's forward, until it is removed."""

    def __init__(self, module: Module, function: Callable[..., Any], before: bool) -> None:
        self._module = module
        self.function = function
        self.before = before
        module._hooks = (*module._hooks, self)

    def remove(self) -> None:
        """Stop calling the function."""
        self._module._hooks = tuple(hook for hook in self._module._hooks if hook is not self)


class Module:
    """A layer or model. Assign parameters and modules as attributes, and define `forward`.

    They stay ordinary attributes, so that reading one costs nothing extra; listing them scans the instance.
    """

    training = True
    _hooks: tuple[Hook, ...] = ()
    _buffers: Mapping[str, bool] = {}  # name: whether it belongs in the state dict; replaced, never changed

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and any hooks."""
        if not self._hooks:
            return self.forward(*args, **kwargs)
        for hook in self._hooks:
            if hook.before and (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = self.forward(*args, **kwargs)
        for hook in self._hooks:
            if not hook.before and (changed := hook.function(self, args, output)) is not None:
                output = changed
        return output

    def __setattr__(self, name: str, value: object) -> None:
        # A plain tensor in a parameter's place would silently drop out of training and saving.
        if type(value) is Tensor and isinstance(vars(self).get(name), Parameter):
            raise DTypeError(f"{name} is a parameter: assign an nn.Parameter, or set {name}.data")
        super().__setattr__(name, value)
        _revise()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        _revise()

    # Registering

    def _register(self, name: str, value: object, kind: type) -> None:
        if (
            not isinstance(name, str)
            or not name
            or "." in name
            or getattr(type(self), name, None) is not None
        ):
            raise InvalidArgumentError(
                f"{name!r} cannot name a member: it is empty, dotted or a method's name"
            )
        if value is not None and not isinstance(value, kind):
            raise DTypeError(f"{name} must be a {kind.__name__} or None, not {type(value).__name__}")
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child."""
        self._register(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter."""
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not trained. A persistent one is part of the state dict."""
        self._register(name, tensor, Tensor)
        self._buffers = {**self._buffers, name: persistent}

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call `hook(module, args)` before each forward. It may return other arguments."""
        return Hook(self, hook, before=True)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call `hook(module, args, output)` after each forward. It may return another output."""
        return Hook(self, hook, before=False)

    # Listing

    def _children(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one, each once."""
        return _once(self._children())

    def children(self) -> Iterator[Module]:
        """The modules of `named_children`."""
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, by dotted path."""
        seen: set[int] = set()
        pending: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while pending:
            path, module, ancestors = pending.pop()
            if id(module) not in (seen if remove_duplicate else ancestors):
                seen.add(id(module))
                yield path, module
                ancestors = (*ancestors, id(module))
                pending += [
                    (_joined(path, name), child, ancestors) for name, child in module._children()[::-1]
                ]

    def modules(self) -> Iterator[Module]:
        """The modules of `named_modules`."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path."""
        module = self
        for name in target.split(".") if target else ():
            child = getattr(module, name, None)
            if not isinstance(child, Module):
                raise InvalidArgumentError(f"{target!r}: {type(module).__name__} has no module {name!r}")
            module = child
        return module

    def _own_parameters(self) -> list[str]:
        members = vars(self).items()
        return [name for name, value in members if isinstance(value, Parameter) and name not in self._buffers]

    def _own_buffers(self) -> list[str]:
        return [name for name in self._buffers if vars(self).get(name) is not None]

    def _own_state(self) -> list[str]:
        weights = [name for name, value in vars(self).items() if isinstance(value, (Parameter, PackedWeight))]
        buffers = [name for name in self._own_buffers() if self._buffers[name]]
        return [name for name in weights if name not in self._buffers] + buffers

    def _members(
        self, names: Callable[[Module], list[str]], prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix, remove_duplicate) if recurse else [(prefix, self)]
        members = (
            (_joined(path, name), vars(module)[name]) for path, module in modules for name in names(module)
        )
        return _once(members) if remove_duplicate else members

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters by dotted path; a tied one under its first. Packed weights are not parameters."""
        return self._members(Module._own_parameters, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters of `named_parameters`."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The registered buffers by dotted path."""
        return self._members(Module._own_buffers, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers of `named_buffers`."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Weights and persistent buffers by dotted path. They share the module's memory, unless packed."""
        return {
            prefix + name: value if keep_vars and isinstance(value, Tensor) else dense(value)
            for name, value in self._members(Module._own_state, "", True, False)
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy tensors or arrays into the module. If anything does not fit, nothing is changed."""
        own = dict(self._members(Module._own_state, "", True, False))
        keys = IncompatibleKeys(
            [name for name in own if name not in state_dict], [name for name in state_dict if name not in own]
        )
        if strict and any(keys):
            problems = [
                f"{kind} {some(names, 5)}"
                for kind, names in zip(("missing keys", "unexpected keys"), keys, strict=True)
                if names
            ]
            raise StateError(f"load_state_dict: {'; '.join(problems)}. strict=False loads the rest")
        given = {name: as_tensor(state_dict[name]).detach() for name in own if name in state_dict}
        for name, value in given.items():
            if value.shape != own[name].shape:
                raise ShapeError(f"load_state_dict: {name} has shape {own[name].shape}, not {value.shape}")
        repacked: dict[int, PackedWeight] = {}
        for name, value in given.items():
            if not isinstance(own[name], PackedWeight):
                _core.assign(own[name].detach(), value)
            elif id(own[name]) not in repacked:
                repacked[id(own[name])] = pack_like(value, own[name].format, own[name])
        for name, old in own.items():
            if id(old) in repacked:  # under every name, so that tied weights stay tied
                path, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(path), attribute, repacked[id(old)])
        return keys

    # Changing

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, where dropout is active."""
        if self.training != mode:
            self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leave training mode."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def to(
        self, *targets: object, dtype: DType | None = None, device: object = None, non_blocking: bool = False
    ) -> Self:
        """Cast the floating-point parameters and buffers. A device can only be the CPU."""
        chosen = empty(0, dtype=DType.bool).to(*targets, dtype=dtype, device=device).dtype
        if chosen is DType.bool:
            return self
        if not chosen.is_floating_point:
            raise UnsupportedError(f"a module's parameters are floats, so they cannot become {chosen.name}")
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.dtype.is_floating_point and tensor.dtype is not chosen:
                tensor.grad = None
                tensor.data = tensor.data.to(chosen)
        _revise()
        return self

    def float(self) -> Self:
        """Cast the floating-point parameters and buffers to float32."""
        return self.to(DType.float32)

    def half(self) -> Self:
        """Cast the floating-point parameters and buffers to float16."""
        return self.to(DType.float16)

    def bfloat16(self) -> Self:
        """Cast the floating-point parameters and buffers to bfloat16."""
        return self.to(DType.bfloat16)

    def cpu(self) -> Self:
        """This module, which is always on the CPU."""
        return self

    def predict_batches(self, loader: Iterable[Any]) -> list[Any]:
        """The output for each batch, in evaluation mode and without gradients. See `budwood.inference`."""
        return inference.predict_batches(self, loader)

    def extra_repr(self) -> str:
        """The settings to show in this module's repr."""
        return ""

    def __repr__(self) -> str:
        settings = self.extra_repr()
        lines = [f"({name}): {child!r}" for name, child in self._children()]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = "\n".join([settings, *lines] if settings else lines).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def _once(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
