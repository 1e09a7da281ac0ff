"""Each fused operation of the core against a twin composed of simple ones, in value and gradient."""

import itertools
import math

import numpy as np
import pytest

import budwood as bw
from budwood import _core, nn
from budwood.nn import Batch, functional as F
from support.gradients import assert_close, assert_twins, leaf

FORMATS = ["f32", "bf16", "f16", "int8", "int4"]
SHAPES = [(1, 1, 1), (1, 64, 32), (3, 37, 19), (17, 96, 50), (70, 130, 67)]  # rows, inputs, outputs


@pytest.fixture(autouse=True)
def seeded():
    bw.manual_seed(0)


def tolerance(format):
    """The integer formats round each row's activations to 8 bits as well: half a step is 1/254."""
    return 1e-2 if format.startswith("int") else 2e-5


@pytest.mark.parametrize(("width", "runs"), [(1, 1), (7, 1), (64, 1), (37, 3)])
def test_norms(width, runs):
    def rms(x, w):
        parts = x.unflatten(-1, (runs, width))
        return (parts * (parts.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * (w + 1)).flatten(-2)

    def layer(x, w, b):
        parts = x.unflatten(-1, (runs, width))
        centred = parts - parts.mean(-1, keepdim=True)
        return (centred * (centred.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * w + b).flatten(-2)

    x, w, b = leaf(2, 5, runs * width), leaf(width), leaf(width)
    assert_twins(lambda x, w: _core.rms_norm(x, w, 1e-2, 1.0), rms, x, w)
    assert_twins(lambda x, w, b: _core.layer_norm(x, w, b, 1e-2), layer, x, w, b)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("silu", lambda x: x * x.sigmoid()),
        ("relu", lambda x: bw.where(x > 0, x, 0.0)),
        ("gelu", lambda x: x * ((x / math.sqrt(2)).erf() + 1) / 2),
        ("gelu_tanh", lambda x: x * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh() + 1) / 2),
    ],
)
def test_gated(name, twin):
    assert_twins(
        lambda x: _core.gated(_core.Unary[name], *x.chunk(2, 1)),
        lambda x: twin(x[:, :37]) * x[:, 37:],
        leaf(5, 74),
    )


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 10), (2, 64)])
def test_rope(heads, head_dim):
    batch = Batch([[0] * 4, [0] * 3], starts=[0, 2])
    frequencies = bw.rand(head_dim // 2)
    angles = (bw.tensor([0.0, 1, 2, 3, 2, 3, 4])[:, None] * frequencies)[:, None]

    def twin(x):
        a, b = x.unflatten(1, (heads, head_dim)).chunk(2, -1)
        return 1.5 * bw.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        ).flatten(1)

    assert_twins(
        lambda x: nn.rope(x, nn.rotary_table(frequencies, batch, 1.5)), twin, leaf(7, heads * head_dim)
    )


@pytest.mark.parametrize(
    ("format", "error"), list(zip(FORMATS, [0, 2**-8, 2**-11, 1 / 250, 1 / 7], strict=True))
)
def test_packing_keeps_the_values_to_the_format_s_precision(format, error):
    weight = bw.randn(130, 67).T
    packed = _core.PackedWeight(weight, format)
    assert (packed.shape, packed.format) == ((67, 130), format)
    assert (packed.unpack() - weight).abs().max() <= error * weight.abs().max()
    ids = bw.tensor([[66, 0], [17, 17]])
    assert bw.equal(F.embedding(ids, packed), packed.unpack()[ids])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_packed_linear_and_project(format, rows, inputs, outputs):
    first, second = (_core.PackedWeight(bw.randn(n, inputs), format) for n in (outputs, outputs + 3))
    w1, w2 = first.unpack().T, second.unpack().T
    x, bias, residual = leaf(rows, inputs), leaf(outputs), leaf(rows, outputs)
    twins = [
        (lambda x, b, r: F.linear(x[None], first, b), lambda x, b, r: x[None] @ w1 + b),
        (lambda x, b, r: _core.project(x, [(first, b, 0, None)], r), lambda x, b, r: x @ w1 + b + r),
        (
            lambda x, b, r: _core.project(x, [(first, b, 0, None), (second, None, 1, None)]),
            lambda x, b, r: [x @ w1 + b, x @ w2],
        ),
        (
            lambda x, b, r: _core.project(x, [(first, b, 0, None), (second, None, 1, None)])[1],
            lambda x, b, r: x @ w2,
        ),
    ]
    for fused, composed in twins:
        assert_twins(fused, composed, x, bias, residual, tolerance=tolerance(format))


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_s_product_does_not_depend_on_the_other_rows(format):
    weight, x = _core.PackedWeight(bw.randn(67, 130), format), bw.randn(70, 130)
    together = F.linear(x, weight)
    for start, stop in [(0, 1), (69, 70), (3, 8), (10, 45)]:
        assert bw.equal(F.linear(x[start:stop], weight), together[start:stop])


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_trainable_project(rows, inputs, outputs):
    assert_twins(
        lambda x, w, b, r: _core.project(x, [(w, b, 0, None)], r),
        lambda x, w, b, r: (x[:, None] * w).sum(-1) + b + r,
        *(leaf(rows, inputs), leaf(outputs, inputs), leaf(outputs), leaf(rows, outputs)),
    )


@pytest.mark.parametrize("rank", [1, 8, 19])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SHAPES, (5, 9, 1100)])
def test_project_with_loras(rank, rows, inputs, outputs):
    frozen = _core.PackedWeight(bw.randn(outputs, inputs), "bf16")
    assert_twins(
        lambda x, w, b, *factors: _core.project(
            x, [(frozen, b, 0, (*factors[:2], 0.7)), (frozen, None, 1, None), (w, None, 2, (*factors[2:], 2))]
        ),
        lambda x, w, b, *factors: [
            x @ (frozen.unpack() + 0.7 * factors[1] @ factors[0]).T + b,
            x @ frozen.unpack().T,
            x @ (w + 2 * factors[3] @ factors[2]).T,
        ],
        *(leaf(rows, inputs), leaf(outputs, inputs), leaf(outputs)),
        *(leaf(rank, inputs), leaf(outputs, rank), leaf(3, inputs), leaf(outputs, 3)),
    )


def test_a_lora_gives_the_same_bits_frozen_and_in_any_batch():
    weight, x = _core.PackedWeight(bw.randn(67, 130), "int8"), bw.randn(29, 130)
    down, up = bw.randn(11, 130), bw.randn(67, 11)
    batch = _core.Batch([[0] * 29], adapters=[_core.Adapter([(0, down, up * 0.3, None)])])
    (frozen,) = _core.project(x, [(weight, None, 0, None)], None, batch)
    for start, stop in [(0, 29), (28, 29), (3, 8)]:
        (live,) = _core.project(x[start:stop], [(weight, None, 0, (down, up, 0.3))])
        assert bw.equal(live, frozen[start:stop])


@pytest.mark.parametrize("rank", [1, 8, 19])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_add_low_rank(rank, rows, inputs, outputs):
    assert_twins(
        lambda y, x, down, up: _core.add_low_rank(y, x, down, up, 0.7),
        lambda y, x, down, up: y + 0.7 * (x @ down.T) @ up.T,
        *(leaf(2, rows, outputs), leaf(2, rows, inputs), leaf(rank, inputs), leaf(outputs, rank)),
    )


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(("rows", "width", "vocabulary"), [(1, 8, 3), (9, 37, 101), (300, 32, 5003)])
def test_head_loss(format, rows, width, vocabulary):
    table = (bw.randn(vocabulary, width) * width**-0.5).requires_grad_()
    packed = format and _core.PackedWeight(table.detach(), format)
    targets = bw.randint(vocabulary, (rows,))
    assert_twins(
        lambda h, w: _core.head_loss(h, packed or w, targets),
        lambda h, w: (
            -(h @ (packed.unpack() if packed else w).T).log_softmax(1).gather(1, targets[:, None]).sum()
        ),
        leaf(rows, width),
        table,
        tolerance=tolerance(format or "f32"),
    )


def visibility(lengths, starts, window):
    """[tokens, tokens]: which key each query sees, from the rule in plain words."""
    tokens = [
        (s, start + i) for s, (n, start) in enumerate(zip(lengths, starts, strict=True)) for i in range(n)
    ]
    seen = [
        (t == s or (t == 0 and q < starts[s])) and q <= p and (not window or p - q < window)
        for (s, p), (t, q) in itertools.product(tokens, repeat=2)
    ]
    return bw.tensor(np.reshape(seen, (len(tokens), -1)))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 4), (6, 2, 10), (2, 1, 64)])
@pytest.mark.parametrize("window", [0, 1, 8, 40])
@pytest.mark.parametrize(
    ("lengths", "starts"),
    [([1], [0]), ([7, 8, 9, 17], [0] * 4), ([140, 3], [0, 0]), ([45, 6, 37, 2], [0, 33, 5, 0])],
)
def test_attention(heads, kv_heads, head_dim, window, lengths, starts):
    batch = Batch([[0] * n for n in lengths], starts=starts)
    mask = visibility(lengths, starts, window)

    def twin(*qkv):
        q, k, v = (x.unflatten(1, (-1, head_dim)).transpose(0, 1) for x in qkv)
        return (
            F.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
            .transpose(0, 1)
            .flatten(1)
        )

    assert_twins(
        lambda q, k, v: nn.causal_attention(q, k, v, batch, head_dim=head_dim, scale=0.2, window=window),
        twin,
        *(leaf(sum(lengths), count * head_dim) for count in (heads, kv_heads, kv_heads)),
    )


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 4), (6, 2, 10), (2, 1, 72)])
@pytest.mark.parametrize(("window", "biased"), [(0, False), (0, True), (1, False), (8, True), (40, False)])
@pytest.mark.parametrize("lengths", [[1], [7, 0, 16, 17], [140, 3, 33]])
def test_bidirectional_attention(heads, kv_heads, head_dim, window, biased, lengths):
    batch, reach = Batch([[0] * n for n in lengths]), max(lengths) + 1
    sequence, position = np.repeat(range(len(lengths)), lengths), batch.positions.numpy()
    distance = position - position[:, None]
    seen = (sequence == sequence[:, None]) & (abs(distance) < (window or reach))
    mask = bw.tensor(np.where(seen, 0, -np.inf).astype(np.float32))

    def twin(q, k, v, bias=None):
        q, k, v = (x.unflatten(1, (-1, head_dim)).transpose(0, 1) for x in (q, k, v))
        added = mask if bias is None else mask + bias[:, bw.tensor(distance + reach)]
        mixed = F.scaled_dot_product_attention(q, k, v, added, scale=0.2, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)

    assert_twins(
        lambda q, k, v, *bias: _core.bidirectional_attention(q, k, v, batch, head_dim, 0.2, window, *bias),
        twin,
        *(leaf(sum(lengths), count * head_dim) for count in (heads, kv_heads, kv_heads)),
        *[leaf(heads, 2 * reach + 1)] * biased,
    )


def test_ragged_embeddings_and_row_selection():
    batch = Batch([[3, 1, 3], [4]], starts=[0, 2], logit_rows=[1, 3])
    assert_twins(
        lambda w: [
            _core.embed_tokens(w, batch, 0),
            _core.select_logit_rows(_core.embed_positions(w, batch, 0), batch),
        ],
        lambda w: [w[[3, 1, 3, 4]], w[[1, 2]]],
        leaf(5, 7),
    )


def test_losses():
    logits, other, targets = leaf(9, 37), leaf(9, 37), bw.randint(37, (9,))
    assert_twins(
        lambda x: F.cross_entropy(x, targets),
        lambda x: (x.exp().sum(1).log() - x[bw.arange(9), targets]).mean(),
        logits,
    )
    assert_twins(F.mse_loss, lambda a, b: ((a - b) ** 2).mean(), logits, other)
    assert_close(F.cross_entropy(logits + 1000, targets), F.cross_entropy(logits, targets), tolerance=1e-4)


def test_a_layer_with_a_lora_gives_the_same_bits_with_and_without_a_batch():
    layer, x = bw.nn.Linear(40, 50), bw.randn(5, 40)
    bw.nn.init.normal_(layer.add_lora().lora_B)
    assert bw.equal(layer(x), bw.nn.project(x, [layer], bw.Batch([[0] * 5]))[0])


def test_experts_flush_denormals_however_many_are_in_use():
    gate, up, down = (_core.PackedWeight(bw.ones(1, 1) * value, "f32") for value in (1e-20, 1e-19, 1e5))
    x, gates = bw.ones(64, 1), bw.eye(64)
    mixed = [
        _core.mix_experts(x[:rows], gates[:rows], [(gate, up, down)] * 64, _core.Unary.silu)
        for rows in (1, 64)
    ]
    assert mixed[0].item() == mixed[1][0].item()
