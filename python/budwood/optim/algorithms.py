"""The optimisers. SGD, Adam and AdamW update each group in one call, whatever `fused` and `foreach` say."""

import math
from collections import defaultdict
from typing import Literal

from budwood import _core
from budwood.checks import one_of, real_number, refusal, whole_number
from budwood.errors import InvalidArgumentError, ShapeError, UnsupportedError
from budwood.optim.optimizer import Group, Optimizer, Parameters
from budwood.tensors import Tensor, zeros


def _refuse_variants(group: Group) -> None:
    """PyTorch's groups and saved states can ask for variants, which must not be silently dropped."""
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise UnsupportedError(f"Budwood's optimisers have no {name} option")


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "nesterov": nesterov})

    def check_settings(self, group: Group) -> None:
        """Also refuse Nesterov's variant without plain momentum."""
        super().check_settings(group)
        _refuse_variants(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise InvalidArgumentError("nesterov needs a positive momentum and no dampening")

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Take one step."""
        lr, momentum, decay = group["lr"], group["momentum"], group["weight_decay"]
        if not momentum:
            _core.sgd_step(parameters, (), lr, 0.0, 0.0, decay, False)
            return
        # A velocity starts as the whole first gradient, so its first step has no dampening.
        by_dampening: defaultdict[float, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            state = self.state[parameter]
            started = state.get("momentum_buffer") is not None
            if not started:
                state["momentum_buffer"] = zeros(parameter.shape)
            by_dampening[group["dampening"] if started else 0.0].append(parameter)
        for dampening, members in by_dampening.items():
            velocities = [self.state[parameter]["momentum_buffer"] for parameter in members]
            _core.sgd_step(members, velocities, lr, momentum, dampening, decay, group["nesterov"])


class Adam(Optimizer):
    """Adam, with weight decay added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        _refuse_variants({"amsgrad": amsgrad})
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def check_settings(self, group: Group) -> None:
        """Also refuse betas outside [0, 1)."""
        super().check_settings(group)
        _refuse_variants(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise InvalidArgumentError(f"betas must be two numbers in [0, 1), got {group['betas']}")

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Take one step."""
        # A parameter counts only the steps in which it had a gradient.
        by_step: defaultdict[int, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(step=0, exp_avg=zeros(parameter.shape), exp_avg_sq=zeros(parameter.shape))
            by_step[state["step"] + 1].append(parameter)
        beta1, beta2 = group["betas"]
        for step, members in by_step.items():
            states = [self.state[parameter] for parameter in members]
            means = [state["exp_avg"] for state in states]
            squares = [state["exp_avg_sq"] for state in states]
            lr, eps, decay = group["lr"], group["eps"], group["weight_decay"]
            _core.adam_step(members, means, squares, step, lr, beta1, beta2, eps, decay, self._decoupled)
            for state in states:
                state["step"] = step


class AdamW(Adam):
    """Adam, with weight decay applied straight to the weights."""

    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad.float()


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, or if `centered` of its variance."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered}
        super().__init__(params, {**settings, "weight_decay": weight_decay})

    def check_settings(self, group: Group) -> None:
        """Also refuse an alpha outside [0, 1]."""
        super().check_settings(group)
        _refuse_variants(group)
        real_number("alpha", group["alpha"], 0, 1)

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Take one step."""
        for parameter in parameters:
            state, values, gradient = self.state[parameter], parameter.detach(), _gradient(parameter)
            state["step"] = state.get("step", 0) + 1
            if group["weight_decay"]:
                gradient = gradient + values.float() * group["weight_decay"]
            share = 1 - group["alpha"]
            square = _running(state, "square_avg", parameter).mul_(group["alpha"])
            square = square.add_(gradient * share * gradient)
            if group["centered"]:
                square = square - _running(state, "grad_avg", parameter).lerp_(gradient, share).square()
            change = gradient / (square.sqrt() + group["eps"])
            if group["momentum"]:
                change = _running(state, "momentum_buffer", parameter).mul_(group["momentum"]).add_(change)
            values.sub_(change * group["lr"])


def _running(state: dict[str, Tensor], name: str, parameter: Tensor) -> Tensor:
    """A running sum or mean, which starts at zero."""
    if name not in state:
        state[name] = zeros(parameter.shape)
    return state[name]


class Muon(Optimizer):
    """Momentum, made nearly orthogonal by Newton-Schulz steps. It is for matrices: give the rest to AdamW."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, {**settings, **iteration, "adjust_lr_fn": adjust_lr_fn})

    def check_settings(self, group: Group) -> None:
        """Also refuse a parameter that is not a matrix."""
        super().check_settings(group)
        whole_number("ns_steps", group["ns_steps"], 0, 99)
        if len(group["ns_coefficients"]) != 3:
            raise refusal("ns_coefficients", "three numbers", group["ns_coefficients"])
        one_of("adjust_lr_fn", group["adjust_lr_fn"], (None, "original", "match_rms_adamw"))
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise ShapeError(f"Muon updates matrices, not shape {parameter.shape}; give that to AdamW")

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Take one step."""
        lr, momentum = group["lr"], group["momentum"]
        for parameter in parameters:
            values, gradient = parameter.detach(), _gradient(parameter)
            mean = _running(self.state[parameter], "momentum_buffer", parameter).lerp_(gradient, 1 - momentum)
            change = _orthogonalized(gradient.lerp(mean, momentum) if group["nesterov"] else mean, group)
            rows, columns = parameter.shape
            like_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
            gain = 0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / columns))
            values.copy_(values.float() * (1 - lr * group["weight_decay"]) - change * (lr * gain))


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Push the singular values towards 1. Products are f32, and are rounded to bfloat16 as PyTorch's are."""

    def rounded(x: Tensor) -> Tensor:
        return x.bfloat16().float()

    a, b, c = group["ns_coefficients"]
    tall = matrix.shape[0] > matrix.shape[1]
    x = rounded(matrix.T if tall else matrix)
    x = rounded(x / rounded(x.norm()).clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
    return x.T if tall else x
