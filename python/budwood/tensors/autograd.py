"""Putting Python code on the tape: user-defined functions, and recomputation in place of saving."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from budwood import _core
from budwood.errors import AutogradError, DTypeError, ShapeError, UnsupportedError
from budwood.tensors.core import Tensor
from budwood.tensors.grad_mode import enable_grad, is_tracked, no_grad
from budwood.tensors.random import KeySource, current_source

_Result = TypeVar("_Result")
_Gradients = Sequence[Tensor | None]


class _Thread(threading.local):
    inside_grad = False


_thread = _Thread()


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | _Gradients | None = None,
    retain_graph: bool = False,
) -> None:
    """`Tensor.backward` for several roots in one pass."""
    roots = _listed(tensors)
    _core.backward(
        roots, [None] * len(roots) if grad_tensors is None else _listed(grad_tensors), retain_graph
    )


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | _Gradients | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` for each input, leaf or not. No tensor's `grad` changes."""
    if create_graph:
        raise UnsupportedError("grad: Budwood has first derivatives only, so no create_graph")
    roots, wanted = _listed(outputs), [inputs] if isinstance(inputs, Tensor) else list(inputs)
    seeds = [None] * len(roots) if grad_outputs is None else _listed(grad_outputs)
    outer, _thread.inside_grad = _thread.inside_grad, True
    try:
        found = _core.gradients(roots, seeds, wanted, retain_graph)
    finally:
        _thread.inside_grad = outer
    for number, gradient in enumerate(found):
        if gradient is None and not allow_unused:
            raise AutogradError(f"grad: the outputs do not depend on input {number}; allow_unused gives None")
    return tuple(None if g is None else g.to(x.dtype) for g, x in zip(found, wanted, strict=True))


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (tuple, list)) else [values]


def _leaves(tree: Any) -> list[Any]:
    """What lies at the ends of nested tuples, lists and dicts."""
    if isinstance(tree, (tuple, list, dict)):
        return [
            leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(item)
        ]
    return [tree]


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same nesting around changed leaves, which are visited in the order of `_leaves`."""
    if isinstance(tree, dict):
        return {key: _mapped(item, change) for key, item in tree.items()}
    if isinstance(tree, (tuple, list)):
        items = [_mapped(item, change) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)  # named tuples are rebuilt by `_make`
    return change(tree)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_floating_point


class FunctionContext:
    """Carries values from a `Function`'s forward to its backward. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: list[_core.SavedTensor | None] = []
        self._constants: list[Tensor] = []
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors until backward, which fails if one has been changed in place by then."""
        self._saved = [None if tensor is None else _core.SavedTensor(tensor) for tensor in tensors]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        return tuple(None if saved is None else saved.get() for saved in self._saved)

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Give these outputs no history."""
        self._constants.extend(outputs)

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether an unused output's gradient arrives as zeros (the default) or as None."""
        self._materialize = value


class Function:
    """An operation with a hand-written gradient: define static `forward` and `backward`, and call `apply`."""

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute a tensor or a tuple, with gradients off. It has no `ctx` if `setup_context` is defined."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Optionally, fill in `ctx` after a `forward` that does not take it."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Map a gradient for each output to a gradient, or None, for each argument of `apply`."""
        raise NotImplementedError("a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and record `backward` if an argument needs a gradient."""
        ctx = FunctionContext(tuple(map(is_tracked, args)))
        with no_grad():
            if cls.setup_context is Function.setup_context:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        if not any(ctx.needs_input_grad):
            return result

        outputs = list(result) if isinstance(result, tuple) else [result]
        constants = set(map(id, ctx._constants))
        tracked = [i for i, output in enumerate(outputs) if _is_float(output) and id(output) not in constants]
        # The closure keeps layouts, not tensors: the node would otherwise hold its own outputs alive.
        layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in outputs]
        shapes = {i: args[i].shape for i, needed in enumerate(ctx.needs_input_grad) if needed}

        def differentiate(arrived: list[Tensor | None]) -> _Gradients:
            gradients = dict(zip(tracked, arrived, strict=True))
            for i, layout in enumerate(layouts):
                if gradients.get(i) is None and layout is not None and ctx._materialize:
                    gradients[i] = _core.full(layout[0], 0, layout[1])
            returned = _listed(cls.backward(ctx, *map(gradients.get, range(len(layouts)))))
            if len(returned) < len(ctx.needs_input_grad):
                counts = f"{len(returned)} gradients for {len(ctx.needs_input_grad)} arguments"
                raise AutogradError(f"{cls.__name__}.backward returned {counts}")
            return [_fitted(cls.__name__, returned[i], shape) for i, shape in shapes.items()]

        attached = _core.attach(
            cls.__name__, [args[i] for i in shapes], [outputs[i] for i in tracked], differentiate
        )
        for i, output in zip(tracked, attached, strict=True):
            outputs[i] = output
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _fitted(name: str, gradient: object, shape: tuple[int, ...]) -> Tensor | None:
    """A user's gradient in its argument's shape, summed over whatever was broadcast."""
    if gradient is None:
        return None
    if not isinstance(gradient, Tensor):
        raise DTypeError(f"{name}.backward returned {type(gradient).__name__} where a tensor or None belongs")
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(gradient.shape) if size != padded[axis]]
    if len(padded) != gradient.ndim or any(padded[axis] != 1 for axis in axes):
        raise ShapeError(f"{name}.backward returned shape {gradient.shape} for an argument of shape {shape}")
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


def checkpoint(
    function: Callable[..., _Result], *args: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> _Result:
    """Call `function` without keeping its intermediate values, and call it again during backward.

    The second call draws the same random numbers. Parameters that `function` uses get their gradients;
    any other tensor that needs one must be among the arguments. `use_reentrant` changes nothing.
    """
    if not _core.is_grad_enabled():
        return function(*args, **kwargs)
    source = current_source()
    keys: list[int] = []

    def recorded_key() -> int:
        keys.append(source.next_key())
        return keys[-1]

    with no_grad(), KeySource(recorded_key, source.row_keys):
        result = function(*args, **kwargs)

    inputs = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    needed = [x.requires_grad for x in inputs]
    saved = _mapped(
        (args, kwargs), lambda leaf: _core.SavedTensor(leaf) if isinstance(leaf, Tensor) else leaf
    )

    def differentiate(gradients: list[Tensor | None]) -> _Gradients:
        if _thread.inside_grad:  # the inner pass would add to the parameters' `grad`, unseen by the caller
            raise AutogradError("autograd.grad cannot go through a checkpoint; use backward")
        fresh: list[Tensor] = []
        remaining = keys[::-1]

        def restore(leaf: Any) -> Any:
            if not isinstance(leaf, _core.SavedTensor):
                return leaf
            fresh.append(leaf.get().detach().requires_grad_(needed[len(fresh)]))
            return fresh[-1]

        def replayed_key() -> int:
            if not remaining:
                raise AutogradError("checkpoint: the function drew more random numbers on its second call")
            return remaining.pop()

        again_args, again_kwargs = _mapped(saved, restore)
        with enable_grad(), KeySource(replayed_key, source.row_keys):
            outputs = list(filter(_is_float, _leaves(function(*again_args, **again_kwargs))))
        used = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None and y.requires_grad]
        if used:
            _core.backward([y for y, _ in used], [g for _, g in used], False)
        return [x.grad for x in fresh]

    outputs = list(filter(_is_float, _leaves(result)))
    attached = iter(_core.attach("checkpoint", inputs, outputs, differentiate, always=True))
    tracked: _Result = _mapped(result, lambda leaf: next(attached) if _is_float(leaf) else leaf)
    return tracked
