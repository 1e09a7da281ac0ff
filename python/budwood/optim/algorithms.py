"""SGD, Adam and AdamW. Each group is updated by one fused call."""

from collections import defaultdict

from budwood import _core
from budwood.errors import InvalidArgumentError, UnsupportedError
from budwood.optim.optimizer import Group, Optimizer, Parameters
from budwood.tensors import Tensor, zeros


def _refuse_variants(group: Group) -> None:
    """PyTorch's groups and saved states can ask for variants, which must not be silently dropped."""
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise UnsupportedError(f"Budwood's optimisers have no {name} option")


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum. Updates are always `fused`."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
        )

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
    """Adam, with weight decay added to the gradient. Updates are always `fused`."""

    _decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        fused: bool | None = None,
    ) -> None:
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
        *,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
