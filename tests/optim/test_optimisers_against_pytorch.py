"""Each optimiser, clipping rule and schedule follows PyTorch's for 50 steps."""

import numpy as np
import pytest

import budwood as bw
from support.gradients import assert_close

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]

OPTIMISERS = [
    "SGD(groups)",
    "SGD(groups, 0.02, weight_decay=0.1)",
    "SGD(groups, 0.02, momentum=0.9)",
    "SGD(groups, 0.02, momentum=0.8, dampening=0.3, weight_decay=0.01)",
    "SGD(groups, 0.02, momentum=0.9, nesterov=True)",
    "Adam(groups)",
    "Adam(groups, 0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)",
    "RMSprop(groups, 0.003)",
    "RMSprop(groups, 0.003, alpha=0.9, eps=0.05, weight_decay=0.1, momentum=0.5, centered=True)",
    "AdamW(groups, amsgrad=False, foreach=True)",
    "AdamW(groups, 0.01, weight_decay=0.3)",
]
CLIPS = [
    "clip_grad_norm_(ps, 0.5)",
    "clip_grad_norm_(ps, 2, 1)",
    "clip_grad_norm_(ps, 0.1, float('inf'))",
    "clip_grad_value_(ps, 0.02)",
]


def train(library, constructor, clip=None, steps=range(50), resume=None):
    rng = np.random.default_rng(0)
    shapes = [(5, 37), (37,), (), (20, 9)]
    ps = [library.tensor(np.asarray(rng.standard_normal(shape), np.float32)) for shape in shapes]
    ps = [p.requires_grad_() for p in (*ps[:3], ps[3].T)]
    groups = [{"params": ps[:3]}, {"params": ps[3:], "lr": 0.005}]
    optimizer = eval(f"m.optim.{constructor}", {"m": library, "groups": groups})
    if resume:
        for p, saved in zip(ps, resume[0], strict=True):
            p.data.copy_(saved)
        optimizer.load_state_dict(resume[1].state_dict())
    for step in steps:
        x = library.tensor(np.random.default_rng(step).standard_normal((4, 5)).astype(np.float32))
        optimizer.zero_grad()
        loss = (x @ ps[0] + ps[1]).tanh().square().mean() + ps[3].sin().sum()
        (loss + ps[2] ** 2 if step % 3 == 2 else loss).backward()  # one parameter often has no gradient
        if clip:
            eval(f"m.nn.utils.{clip}", {"m": library, "ps": ps})
        optimizer.step()
    return ps, optimizer


@pytest.mark.parametrize(
    ("constructor", "clip"), [*((o, None) for o in OPTIMISERS), *((OPTIMISERS[2], c) for c in CLIPS)]
)
def test_fifty_steps(constructor, clip):
    for ours, theirs in zip(train(bw, constructor, clip)[0], train(torch, constructor, clip)[0], strict=True):
        assert_close(ours, theirs, tolerance=2e-6)


@pytest.mark.parametrize("constructor", [OPTIMISERS[3], *OPTIMISERS[-3::2]])
def test_training_continues_from_pytorch_s_state(constructor):
    resumed, _ = train(
        bw, constructor, steps=range(20, 50), resume=train(torch, constructor, steps=range(20))
    )
    for ours, theirs in zip(resumed, train(torch, constructor)[0], strict=True):
        assert_close(ours, theirs, tolerance=2e-6)


@pytest.mark.parametrize(
    "code",
    [
        "[LambdaLR(o, lambda step: min(step / 10, 1))]",
        "[StepLR(o, 7, 0.5)]",
        "[MultiStepLR(o, [3, 20, 20])]",
        "[ExponentialLR(o, 0.9)]",
        "[ConstantLR(o)]",
        "[LinearLR(o, 1.0, 0.0, 30)]",
        "[CosineAnnealingLR(o, 40, 1e-3)]",
        "[SequentialLR(o, [LinearLR(o, 0.1, total_iters=10), CosineAnnealingLR(o, 40)], [10])]",
        "[OneCycleLR(o, [1.0, 2.0], 50)]",
        "[OneCycleLR(o, 1.0, None, 5, 10, 0.2, 'linear', three_phase=True, max_momentum=[0.9, 0.99])]",
        "[OneCycleLR(o, 1.0, 60, cycle_momentum=False, div_factor=4, final_div_factor=2)]",
        "[ExponentialLR(o, 0.9), MultiStepLR(o, [5, 9])]",
        "[ReduceLROnPlateau(o, patience=2, cooldown=1, factor=0.5, min_lr=0.02)]",
        "[ReduceLROnPlateau(o, 'max', 0.5, 1, 0.5, 'abs', 0, [0.01, 0.0], 1e-3)]",
    ],
)
def test_schedule(code):
    def rates(library):
        groups = [{"params": [library.zeros(1)], "lr": lr} for lr in (0.1, 0.5)]
        optimizer = library.optim.SGD(groups)
        schedulers = eval(code, {**vars(library.optim.lr_scheduler), "o": optimizer})
        for step in range(50):
            yield [(group["lr"], group["momentum"]) for group in optimizer.param_groups]
            for scheduler in schedulers:
                scheduler.step(*[max(10 - step, step % 4)] * ("Plateau" in code))

    np.testing.assert_allclose(list(rates(bw)), list(rates(torch)), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "momentum": 0.5, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon(shape, settings):
    def moved(library):
        start, *gradients = np.random.default_rng(0).standard_normal((11, *shape)).astype(np.float32)
        p = library.tensor(start, requires_grad=True)
        optimizer = library.optim.Muon([p], 0.02, **settings)
        for gradient in gradients:
            p.grad = library.tensor(gradient)
            optimizer.step()
        state = optimizer.state_dict()
        return p.detach().numpy() - start, state["state"][0]["momentum_buffer"], state["param_groups"]

    ours, theirs = moved(bw), moved(torch)
    # A sum that rounds the other way moves a step by one part in 256.
    assert np.linalg.norm(ours[0] - theirs[0]) < 2**-8 * np.linalg.norm(theirs[0])
    assert_close(ours[1], theirs[1])
    assert ours[2] == theirs[2]
