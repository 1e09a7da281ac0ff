"""The fused operations of hybrids and mixtures of experts, each beside a plain twin made of general ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import budwood as bw
from budwood import _core, nn
from budwood.errors import InvalidArgumentError, OutOfMemoryError, StateError
from budwood.nn import functional as F

# The second and third sequences continue the first one's first tokens.
LENGTHS, STARTS = [37, 5, 20, 1], [0, 33, 1, 0]
ROWS = sum(LENGTHS)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [bw.tensor(rng.normal(size=shape).astype("f"), requires_grad=True) for shape in shapes]


def batch():
    return nn.Batch([[0] * length for length in LENGTHS], starts=STARTS)


def by_sequence(plain, *inputs):
    """Run a twin on each whole sequence, and keep the outputs of its own rows."""
    outputs, first = [], 0
    for length, start in zip(LENGTHS, STARTS, strict=True):
        rows = bw.tensor([*range(start), *range(first, first + length)])
        outputs.append(plain(*(x[rows] for x in inputs))[start:])
        first += length
    return bw.cat(outputs)


def assert_twins(fused, plain, inputs):
    (seed,) = normal(plain.shape)
    results = [[y, *bw.autograd.grad(y, inputs, seed.detach())] for y in (fused, plain)]
    for ours, theirs in zip(*results, strict=True):
        expected = theirs.detach().numpy()
        assert_allclose(ours.detach().numpy(), expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize(
    ("channels", "taps", "silu"), [(5, 1, False), (19, 3, False), (1100, 4, True), (33, 7, True)]
)
def test_short_conv(channels, taps, silu):
    inputs = x, weight, bias = normal((ROWS, channels), (channels, 1, taps), (channels,))

    def plain(x):
        padded = bw.cat([bw.zeros(taps - 1, channels), x])
        y = sum(padded[tap : tap + len(x)] * weight[:, 0, tap] for tap in range(taps)) + bias
        return F.silu(y) if silu else y

    assert_twins(nn.short_conv(x, weight, batch(), bias=bias, silu=silu), by_sequence(plain, x), inputs)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim"), [(1, 1, 3, 1), (2, 4, 19, 37), (2, 2, 64, 64)]
)
def test_gated_delta_rule(key_heads, heads, key_dim, value_dim):
    keys = key_heads * key_dim
    qkv, a, b, log, dt_bias = inputs = normal(
        (ROWS, 2 * keys + heads * value_dim), (ROWS, heads), (ROWS, heads), (heads,), (heads,)
    )

    def unit(x):
        x = x.reshape(key_heads, 1, key_dim).repeat_interleave(heads // key_heads, 0)
        return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()

    def plain(qkv, a, b):
        state, outputs = bw.zeros(heads, key_dim, value_dim), []
        decays = (-(log - 3).exp() * F.softplus(a + dt_bias)).exp()
        for row, decay, beta in zip(qkv, decays, b.sigmoid(), strict=True):
            q, k, v = unit(row[:keys]), unit(row[keys : 2 * keys]), row[2 * keys :].reshape(heads, 1, -1)
            state = state * decay[:, None, None]
            state = state + k.transpose(1, 2) * (beta[:, None, None] * (v - k @ state))
            outputs.append((q @ state).flatten() / key_dim**0.5)
        return bw.stack(outputs)

    fused = nn.gated_delta_rule(qkv, a, b, log - 3, dt_bias, batch(), key_heads=key_heads, key_dim=key_dim)
    assert_twins(fused, by_sequence(plain, qkv, a, b), inputs)


@pytest.mark.parametrize(("rows", "normalize"), [(1, True), (50, True), (50, False)])
def test_experts(rows, normalize):
    count, width, inner = 9, 21, 13
    x, logits, gate, up, down = inputs = normal(
        (rows, width), (rows, count), *[(count, inner, width)] * 2, (count, width, inner)
    )
    bias = bw.linspace(0, 0.3, count)
    gates = _core.top_k_gates(logits.sigmoid(), bias, 3, normalize, 0.01)
    fused = _core.mix_experts(x, gates, list(zip(gate, up, down, strict=True)), _core.Unary.silu)

    ranked = logits.sigmoid() + bias
    kept = logits.sigmoid() * (ranked >= ranked.topk(3).values[:, 2:])
    kept = kept / (kept.sum(1, keepdim=True) + 0.01) if normalize else kept
    plain = sum(
        kept[:, e, None] * ((F.silu(x @ gate[e].T) * (x @ up[e].T)) @ down[e].T) for e in range(count)
    )
    assert_twins(fused, plain, inputs)


def test_a_tie_goes_to_the_first_expert_and_a_nan_is_not_hidden():
    gates = _core.top_k_gates(bw.tensor([[1.0, 2, 1, 1], [1, 2, 3, np.nan]]), None, 2, False, 0)
    assert_array_equal(gates.numpy(), [[1, 2, 0, 0], [0, 0, 3, np.nan]])


def test_partial_rope():
    (x,), table = normal((ROWS, 3 * 10)), nn.rotary_table(bw.tensor([1.0, 0.1]), batch())
    heads, cos, sin = x.reshape(ROWS, 3, 10), table[:, None, :2], table[:, None, 2:]
    first, second = heads[..., :2], heads[..., 2:4]
    plain = bw.cat([first * cos - second * sin, second * cos + first * sin, heads[..., 4:]], -1)
    assert_twins(nn.rope(x, table, 10), plain.flatten(1), [x])


class Delay:
    """A cache with one convolution, whose output is the token before."""

    def __init__(self, max_bytes=1 << 20):
        self.cache = nn.KVCache(nn.KVSpec.of([None, nn.RecurrentState(conv_floats=1)]), max_bytes)

    def step(self, sequence, tokens, **options):
        batch = nn.Batch([tokens], sequences=[sequence], **options)
        y = nn.short_conv(
            batch.tokens.float()[:, None], bw.tensor([[[1.0, 0.0]]]), batch, self.cache, layer=1
        )
        batch.commit()
        return y.flatten().tolist()


def test_a_recurrent_state_forks_and_rolls_back_to_its_checkpoints():
    delay = Delay()
    sequence = delay.cache.sequence()
    assert delay.step(sequence, [1, 2, 3, 4], checkpoints=[[2]]) == [0, 1, 2, 3]
    fork = sequence.fork()
    assert [sequence.restorable(length) for length in range(5)] == [0, 0, 2, 2, 4]
    with pytest.raises(StateError, match="the nearest is 2"):
        sequence.truncate(3)
    sequence.truncate(2)
    assert (delay.step(sequence, [9]), delay.step(fork, [8])) == ([2], [4])


def test_plain_steps_keep_one_state_and_a_full_cache_loses_nothing():
    delay = Delay(2 * Delay().cache.page_bytes)
    sequence = delay.cache.sequence()
    assert [delay.step(sequence, [token]) for token in range(1, 6)] == [[0], [1], [2], [3], [4]]
    with pytest.raises(OutOfMemoryError):
        delay.step(sequence, [6, 7], checkpoints=[[6]])
    assert delay.step(sequence, [6]) == [5]


def test_attention_cannot_reach_past_the_window_that_the_cache_keeps():
    cache, x = nn.KVCache(nn.KVSpec.of([nn.KVState(1, 4, window=8)])), bw.ones(1, 4)
    with pytest.raises(InvalidArgumentError, match="window of 8"):
        nn.causal_attention(x, x, x, nn.Batch([[0]], sequences=[_ := cache.sequence()]), cache, head_dim=4)


def test_rows_name_their_sequences():
    batch = nn.Batch([[1, 2], [], [3, 4, 5]], logit_rows=[1, 3, 4])
    assert batch.sequence_ids(_core.Rows.tokens).tolist() == [0, 0, 2, 2, 2]
    assert batch.sequence_ids(_core.Rows.logits).tolist() == [0, 2, 2]
