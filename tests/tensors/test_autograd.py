"""The tape: accumulation, modes, user-defined functions, checkpointing, mistakes and lifetimes."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import budwood as bw
from budwood import nn
from budwood.autograd import Function, checkpoint
from budwood.errors import AutogradError
from budwood.tensors.random import keyed
from support.gradients import assert_twins, leaf


@pytest.fixture
def live():
    """The bytes that tensors hold. The cycle collector is off, so only reference counts free anything."""
    gc.disable()
    yield lambda: bw.memory.stats().requested_bytes
    gc.enable()


def test_gradients_accumulate_over_uses_and_passes():
    x = bw.tensor([1.0, 2.0], requires_grad=True)
    y = x * x
    (y + y + x).sum().backward()
    assert x.grad.tolist() == [5, 9]
    x.backward(bw.tensor([1.0, -1.0]))
    assert x.grad.tolist() == [6, 8]
    assert (x.is_leaf, y.is_leaf, y.grad_fn, x.grad.requires_grad) == (True, False, "mul", False)


def test_each_leaf_owns_its_gradient():
    a, b, seed = leaf(3), leaf(3), bw.ones(3)
    (a + b).backward(seed)
    a.grad.mul_(5)
    (a + b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([6] * 3, [2] * 3, [1] * 3)


def test_grad_returns_gradients_and_changes_nothing():
    x, w, unused = bw.tensor(3.0, requires_grad=True), bw.tensor(2.0, requires_grad=True), leaf()
    hidden = x * w
    for_x, for_hidden, nothing = bw.autograd.grad(hidden**2, [x, hidden, unused], allow_unused=True)
    assert (for_x.item(), for_hidden.item(), nothing) == (24, 12, None)
    for output in (x * 2, checkpoint(lambda x: x * w, x) * w):
        with pytest.raises(AutogradError):
            bw.autograd.grad(output, [x, w])
    assert x.grad is w.grad is None


def test_modes():
    x = leaf(2)
    shared = bw.no_grad()
    with shared:
        with shared, bw.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(bw.is_grad_enabled).result()
    with pytest.raises(KeyError), bw.set_grad_enabled(False):
        raise KeyError
    assert not bw.no_grad(lambda: x * 2)().requires_grad
    assert not x.detach().requires_grad
    assert (x * 2).requires_grad


def test_a_decorated_generator_leaves_the_mode_when_it_yields():
    @bw.no_grad()
    def modes():
        yield bw.is_grad_enabled()
        yield bw.is_grad_enabled()

    assert [(inside, bw.is_grad_enabled()) for inside in modes()] == [(False, True)] * 2
    unfinished = modes()
    next(unfinished)
    unfinished.close()
    assert bw.is_grad_enabled()


def test_a_second_backward_needs_retain_graph():
    x = bw.tensor(3.0, requires_grad=True)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(AutogradError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    "change",
    ["c += 1", "c[0] = 1", "c[[0]] = 1", "c[c > -9] = 0", "c.view(-1).zero_()", "c.detach().normal_()"],
)
def test_changing_a_saved_tensor_is_an_error(change):
    c = bw.ones(3)
    y = (leaf(3) * c).sum()
    exec(change, {"c": c})
    with pytest.raises(AutogradError, match=r"in.place"):
        y.backward()


def test_an_optimiser_step_counts_as_a_change():
    w = leaf(3)
    w.grad = bw.ones(3)
    y = (w * w).sum()
    bw.optim.SGD([w]).step()
    with pytest.raises(AutogradError, match=r"in.place"):
        y.backward()


@pytest.mark.parametrize(
    "code",
    [
        "x += 1",
        "x[0] = 1",
        "x[0].zero_()",
        "(x * 2).backward()",
        "x.detach().sum().backward()",
        "x.view(-1).add_(1)",
        "y = x * 2; y.view(-1).mul_(3); y.sum().backward()",
        "y = x * 2; v = y.view(-1); y *= 3; v.sum().backward()",
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(code):
    x = bw.ones(3, requires_grad=True)
    with pytest.raises(bw.BudwoodError):
        exec(code, {"x": x})
    assert x.tolist() == [1, 1, 1]


def test_parameters_can_be_updated_by_hand():
    w = bw.ones(2, requires_grad=True)
    with bw.no_grad():
        w -= 0.5
        w[0] = 3
    w.data *= 2
    assert w.tolist() == [6, 1]
    w.data = bw.zeros(3)
    (w + 1).sum().backward()
    assert (w.is_leaf, w.grad.tolist()) == (True, [1, 1, 1])


class ScaledCube(Function):
    @staticmethod
    def forward(ctx, x, factor, shift):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3 * factor + shift, x.argmax(), x * 2

    @staticmethod
    def backward(ctx, cube, _, double):
        (x,) = ctx.saved_tensors
        return cube * 3 * ctx.factor * x * x + double * 2, None, cube


class StraightThrough(Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_user_defined_functions():
    x, shift = leaf(3, 4), leaf(4)
    assert_twins(
        lambda x, s: list(ScaledCube.apply(x, 2, s)), lambda x, s: [x**3 * 2 + s, x.argmax(), x * 2], x, shift
    )
    assert_twins(lambda x, s: ScaledCube.apply(x, 2, s)[2], lambda x, s: x * 2, x, shift)
    assert_twins(StraightThrough.apply, lambda x: x + (x.round() - x).detach(), x)


@pytest.mark.parametrize(
    ("backward", "error"),
    [
        (lambda g: (), AutogradError),
        (lambda g: g[:2], bw.errors.ShapeError),
        (lambda g: 1.0, bw.errors.DTypeError),
        (lambda g: {}[0], KeyError),
    ],
)
def test_a_faulty_backward_is_reported(backward, error):
    methods = {
        "forward": staticmethod(lambda ctx, x: x),
        "backward": staticmethod(lambda ctx, g: backward(g)),
    }
    x = leaf(3)
    with pytest.raises(error):
        type("Faulty", (Function,), methods).apply(x).sum().backward()
    assert bw.is_grad_enabled()
    assert x.is_leaf


@pytest.mark.parametrize("key", [None, 5])
def test_checkpointing_gives_the_same_gradients_with_dropout(key):
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Tanh())

    def run(call):
        def inner(x, extra):
            return {"y": call(block, x) + block(extra["x"]), "n": 3}

        def function(x, *_):
            bw.manual_seed(0)
            with bw.enable_grad() if key is None else keyed(key, row_keys=bw.arange(4) * 3):
                first = call(block, bw.ones(4, 6))  # no argument needs a gradient, but the parameters do
                return block(call(inner, first, extra={"x": x})["y"])

        return function

    assert_twins(run(checkpoint), run(lambda f, *a, **k: f(*a, **k)), leaf(4, 6), *block.parameters())


def test_checkpointing_keeps_only_inputs_and_outputs(live):
    x = leaf(1 << 16)
    before = live()
    y = checkpoint(lambda x: x.sin().cos().exp().tanh(), x)
    assert live() - before == y.nbytes


def test_saved_buffers_are_freed_as_backward_passes_them(live):
    seen = []

    class Probe(StraightThrough):
        @staticmethod
        def backward(ctx, gradient):
            seen.append(live())
            return gradient

    x = leaf(1 << 16)
    y = Probe.apply(x)
    for _ in range(20):
        y = y.sin()
    loss = y.sum()
    before = live()
    loss.backward()
    assert before - seen[0] >= 17 * x.nbytes


@pytest.mark.parametrize("differentiate", [False, True])
def test_a_forward_pass_leaks_nothing(live, differentiate):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Sigmoid(), nn.Softmax())
    before = live()
    y = StraightThrough.apply(checkpoint(model, model(leaf(4, 8)).exp())) * 1
    y[0] += y[1]
    y.relu_()
    if differentiate:
        y.sum().backward()
        model.zero_grad()
    del y
    assert live() == before


@pytest.mark.parametrize("differentiate", [False, True])
def test_a_chain_of_a_million_operations(live, differentiate):
    x, one = bw.tensor(1.0, requires_grad=True), bw.tensor(1.0)
    before, gradients = live(), []

    def chain():
        y = x
        for _ in range(1_000_000):
            y = y * one
        if differentiate:
            y.backward()
            gradients.append(x.grad.item())
            x.grad = None

    previous = threading.stack_size(512 << 10)
    try:
        thread = threading.Thread(target=chain)
        thread.start()
    finally:
        threading.stack_size(previous)
    thread.join()
    assert gradients == [1] * differentiate
    assert live() == before


def test_threads_train_separate_models_at_once():
    def train(seed):
        with keyed(seed):
            model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.1), nn.GELU(), nn.Linear(256, 4))
            model.fit(bw.randn(256, 64), bw.randint(4, (256,)), epochs=5, batch_size=128)
        return [p.numpy().tobytes() for p in model.parameters()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == list(map(train, range(4)))
