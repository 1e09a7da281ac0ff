"""Random numbers: their distributions, and what they depend on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import budwood as bw
from budwood.nn import functional as F
from budwood.tensors.random import keyed


@pytest.fixture(autouse=True)
def seeded():
    bw.manual_seed(0)


def draws():
    return [bw.rand(5).tolist(), bw.rand(5).tolist(), bw.randn(5).tolist(), bw.randperm(9).tolist()]


def test_a_seed_or_a_saved_state_fixes_the_stream():
    first = draws()
    state = bw.get_rng_state()
    second = draws()
    bw.set_rng_state(state)
    assert draws() == second != first
    bw.manual_seed(0)
    assert draws() == first
    assert first[0] != first[1]


def test_a_generator_and_a_keyed_context_leave_the_default_stream_alone():
    state = bw.get_rng_state()
    assert bw.equal(*(bw.randn(4, generator=bw.Generator().manual_seed(3)) for _ in range(2)))
    with keyed(1):
        draws()
    assert bw.get_rng_state() == state


def test_keyed_draws_depend_on_the_key_alone():
    def under(parts):
        with keyed(*parts):
            return str(draws())

    keys = [(1, 2), (2, 1), (12,), (1, 2, 0)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(under, keys)) == list(map(under, keys))
    assert len(set(map(under, keys))) == 4


def test_distributions():
    uniform, normal = bw.rand(100_000).numpy(), bw.randn(100_000).numpy()
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert bw.rand(100_000, dtype=bw.bfloat16).amax() < 1
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-2, 0, 1], atol=0.03)
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.01
    np.testing.assert_allclose((bw.randint(-2, 3, (50_000,)) + 2).bincount() / 50_000, 0.2, atol=0.01)
    assert bw.bernoulli(bw.full((50_000,), 0.3)).mean().item() == pytest.approx(0.3, abs=0.01)
    assert bw.normal(5, 2, (50_000,)).std().item() == pytest.approx(2, abs=0.03)
    assert sorted(bw.randperm(100).tolist()) == list(range(100))
    assert bw.randint(3, (4,)).shape == bw.randint(3, size=(4,)).shape == bw.randint(high=3, size=(4,)).shape


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_the_weights(replacement):
    chosen = bw.multinomial(bw.tensor([5.0, 0.0, 3.0, 2.0]).expand(10_000, 4), 2, replacement)
    np.testing.assert_allclose(chosen[:, 0].bincount() / 10_000, [0.5, 0, 0.3, 0.2], atol=0.02)
    assert bool((chosen[:, 0] == chosen[:, 1]).any()) == replacement
    assert not (chosen == 1).any()


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, float("nan")]])
def test_multinomial_refuses_impossible_weights(weights):
    with pytest.raises(bw.errors.InvalidArgumentError, match="multinomial"):
        bw.multinomial(bw.tensor(weights), 1)


def test_dropout_scales_what_it_keeps_and_masks_the_gradient_alike():
    x = bw.ones(200, 100, requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert set(y.flatten().tolist()) == {0, 1.25}
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert bw.equal(x.grad, y)
    assert F.dropout(x, 0.2, training=False) is x
    assert not F.dropout(x, 1.0).any()


def test_a_row_keeps_its_dropout_mask_wherever_it_stands():
    def masks(rows):
        with keyed(7, row_keys=bw.tensor(rows)):
            return F.dropout(bw.ones(len(rows), 64)).tolist()

    together = masks([10, 20, 30])
    assert masks([30, 10]) == [together[2], together[0]]
    assert together[0] != together[1]
