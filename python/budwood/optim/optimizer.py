"""The base class of optimisers: parameter groups and per-parameter state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from budwood.errors import DTypeError, InvalidArgumentError, ShapeError
from budwood.optim.gradients import clear_gradients
from budwood.tensors import Tensor, enable_grad, tensor

Group: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Iterable[Tensor] | Iterable[Group]


class Optimizer:
    """Updates parameters from their gradients. A subclass defines `update`, or overrides `step`.

    `params` holds tensors, or dicts of "params" and the settings in which that group differs from `defaults`.
    """

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise DTypeError(
                f"an optimiser takes an iterable such as model.parameters(), not a {type(params).__name__}"
            )
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        given: list[Any] = list(params)
        if not given:
            raise InvalidArgumentError("the optimiser got no parameters")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, with settings of their own."""
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        seen = set(map(id, self._parameters()))
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise DTypeError(f"an optimiser updates tensors, not {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise InvalidArgumentError(
                    "an optimiser updates leaves only; this tensor was computed from others"
                )
            if id(parameter) in seen:
                raise InvalidArgumentError(f"a parameter of shape {parameter.shape} is listed twice")
            seen.add(id(parameter))
        group = {**self.defaults, **param_group, "params": parameters}
        self.check_settings(group)
        self.param_groups.append(group)

    def check_settings(self, group: Group) -> None:
        """Refuse a group whose settings cannot work."""
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if not group.get(name, 0) >= 0:
                raise InvalidArgumentError(f"{name} must not be negative, got {group[name]}")

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Update those parameters of a group that have a gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define update or step")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A `closure` runs first, and its result is returned."""
        loss = None if closure is None else enable_grad()(closure)()
        for group in self.param_groups:
            self.update([parameter for parameter in group["params"] if parameter.grad is not None], group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """The state and settings in PyTorch's layout, with parameters by number. Tensors are not copied."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {number: dict(self.state[p]) for p, number in numbers.items() if self.state.get(p)},
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of a `state_dict`. If it does not fit, nothing is changed."""
        saved = state_dict["param_groups"]
        sizes, expected = (
            [len(group["params"]) for group in groups] for groups in (saved, self.param_groups)
        )
        if sizes != expected:
            raise InvalidArgumentError(
                f"the saved groups hold {sizes} parameters, and this optimiser's {expected}"
            )
        parameters = dict(
            zip((n for group in saved for n in group["params"]), self._parameters(), strict=True)
        )
        state = {
            parameters[int(number)]: {
                name: _restored(name, value, parameters[int(number)]) for name, value in entries.items()
            }
            for number, entries in state_dict["state"].items()
        }
        groups = [
            {**own, **other, "params": own["params"]}
            for own, other in zip(self.param_groups, saved, strict=True)
        ]
        for group in groups:
            self.check_settings(group)
        self.param_groups = groups
        self.state = defaultdict(dict, state)

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"


def _restored(name: str, value: Any, parameter: Tensor) -> Any:
    if name == "step":
        return int(value)
    if not hasattr(value, "shape"):
        return value
    if value.shape and tuple(value.shape) != parameter.shape:
        raise ShapeError(
            f"the saved {name} has shape {tuple(value.shape)}, and its parameter {parameter.shape}"
        )
    return tensor(value)  # in its own type: a 16-bit parameter has float32 state
