"""Optimisers and schedules against their formulas; resuming; mistakes."""

import pickle

import numpy as np
import pytest

import budwood as bw
from budwood import optim
from budwood.optim import lr_scheduler
from support.gradients import assert_close

START = np.linspace(-2, 2, 37)


def descend(optimizer, w, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        w.sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return w


def test_sgd_follows_its_formula():
    expected, velocity = START.copy(), 0
    for _ in range(50):
        velocity = 0.9 * velocity + np.cos(expected) + 0.1 * expected
        expected -= 0.02 * velocity
    w = bw.tensor(START, requires_grad=True)
    assert_close(descend(optim.SGD([w], 0.02, momentum=0.9, weight_decay=0.1), w, 50), expected)


def test_adamw_follows_its_formula():
    expected, mean, square = START.copy(), 0, 0
    for step in range(1, 51):
        mean, square = 0.9 * mean + 0.1 * np.cos(expected), 0.999 * square + 0.001 * np.cos(expected) ** 2
        update = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        expected -= 0.01 * (update + 0.01 * expected)
    w = bw.tensor(START, requires_grad=True)
    assert_close(descend(optim.AdamW([w], 0.01), w, 50), expected)


@pytest.mark.parametrize("make", [lambda w: optim.AdamW([w], 0.1), lambda w: optim.SGD([w], 0.1, 0.9, 0.2)])
def test_resuming_is_exact(make):
    def build(values):
        w = bw.tensor(values, requires_grad=True)
        optimizer = make(w)
        parts = [
            lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
            lr_scheduler.CosineAnnealingLR(optimizer, 9),
        ]
        return w, optimizer, lr_scheduler.SequentialLR(optimizer, parts, [3])

    w, optimizer, scheduler = build(START)
    descend(optimizer, w, 5, scheduler)
    resumed, *owners = build(w)
    for owner, source in zip(owners, (optimizer, scheduler), strict=True):
        owner.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))
    assert bw.equal(descend(owners[0], resumed, 5, owners[1]), descend(optimizer, w, 5, scheduler))


def test_clipping_returns_the_norm_and_leaves_small_gradients():
    a, b, unused = (bw.zeros(1, requires_grad=True) for _ in range(3))
    (3 * a + 4 * b).sum().backward()
    assert optim.clip_grad_norm_([a, b, unused], 10).item() == 5
    assert a.grad.item() == 3
    optim.clip_grad_norm_([a, b, unused], 1)
    assert (a.grad.item(), b.grad.item()) == pytest.approx((0.6, 0.8))
    a.grad.fill_(float("inf"))
    with pytest.raises(RuntimeError, match="norm is inf"):
        optim.clip_grad_norm_(a, 1, error_if_nonfinite=True)


def test_a_closure_a_custom_update_and_zeroing_in_place():
    class SignDescent(optim.Optimizer):
        def update(self, parameters, group):
            for p in parameters:
                p.data -= group["lr"] * p.grad.sign()

    w = bw.tensor([1.0, -1.0], requires_grad=True)
    optimizer = SignDescent([w], {"lr": 0.25})
    with bw.no_grad():
        assert optimizer.step(lambda: w.square().sum().backward() or "loss") == "loss"
    optimizer.zero_grad(set_to_none=False)
    assert (w.tolist(), w.grad.tolist()) == ([0.75, -0.75], [0, 0])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("SGD([])", "no parameters"),
        ("SGD(w)", "iterable"),
        ("SGD([w, w])", "twice"),
        ("SGD([w * 2])", "leaves"),
        ("SGD([w], lr=-1)", "lr"),
        ("SGD([w], nesterov=True)", "momentum"),
        ("Adam([w], betas=(0.9, 1))", "betas"),
        ("AdamW([w], amsgrad=True)", "amsgrad"),
        ("Adam([{'params': w, 'amsgrad': True}])", "amsgrad"),
        ("Adam([w]).load_state_dict(Adam([w, w.detach()]).state_dict())", "saved groups"),
    ],
)
def test_mistakes(code, words):
    with pytest.raises(bw.BudwoodError, match=words):
        eval(code, {**vars(optim), "w": bw.zeros(2, requires_grad=True)})


def test_a_16_bit_parameter_resumes_with_unrounded_state():
    parameter = bw.tensor(START, bw.bfloat16, requires_grad=True)
    first, second = optim.Adam([parameter]), optim.Adam([parameter])
    parameter.grad = bw.tensor(START, bw.bfloat16)
    first.step()
    second.load_state_dict(first.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        assert second.state[parameter][name].tolist() == first.state[parameter][name].tolist()
