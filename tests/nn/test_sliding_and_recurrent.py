"""Convolutions, pools and recurrent layers: plain twins, the same bits under any batching, and refusals."""

import pytest

import budwood as bw
from budwood import nn
from budwood.errors import BudwoodError
from budwood.nn import functional as F
from budwood.nn.utils import rnn
from support.gradients import assert_twins, gradients, leaf


@pytest.fixture(autouse=True)
def seeded():
    bw.manual_seed(0)


def test_a_convolution_is_a_product_with_patches():
    def composed(x, weight, bias):
        return (weight.flatten(1) @ F.unfold(x, 3, padding=1) + bias[:, None]).unflatten(-1, (20, 19))

    leaves = leaf(5, 33, 20, 19), leaf(37, 33, 3, 3), leaf(37)
    assert_twins(lambda *leaves: F.conv2d(*leaves, padding=1), composed, *leaves)


def test_an_lstm_follows_its_equations():
    layer = nn.LSTM(7, 19)

    def composed(x, weight_ih, weight_hh, bias_ih, bias_hh):
        h = c = bw.zeros(17, 19)
        outputs = []
        for step in x:
            i, f, g, o = (F.linear(step, weight_ih, bias_ih) + F.linear(h, weight_hh, bias_hh)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return bw.stack(outputs)

    assert_twins(lambda x, *_: layer(x)[0], composed, leaf(6, 17, 7), *layer.parameters())


def test_stepping_gives_the_bits_of_a_whole_sequence():
    layer, x, state = nn.GRU(5, 40, 2), bw.randn(4, 3, 5), None
    for step, expected in zip(x, layer(x)[0], strict=True):
        output, state = layer(step[None], state)
        assert bw.equal(output[0], expected)


def test_a_packed_sequence_gets_what_it_gets_alone():
    layer, sequences = nn.LSTM(3, 20, 2, bidirectional=True), [bw.randn(n, 3) for n in [2, 7, 1, 7, 4] * 4]
    output, (last, _) = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    padded, lengths = rnn.pad_packed_sequence(output, batch_first=True)
    for index, x in enumerate(sequences):
        alone, (hidden, _) = layer(x)
        assert bw.equal(padded[index, : lengths[index]], alone)
        assert bw.equal(last[:, index], hidden)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv2d(20, 24, 3, padding=1), (19, 20, 9, 9)),
        (lambda: nn.Conv1d(20, 20, 5, groups=20), (19, 20, 300)),
        (lambda: nn.GroupNorm(4, 20), (19, 20, 300)),
        (lambda: nn.GRU(20, 64, batch_first=True), (19, 9, 20)),
    ],
)
def test_results_depend_on_neither_batch_nor_threads(build, shape):
    layer, x, runs = build(), leaf(*shape), []
    forward = (lambda x: layer(x)[0]) if isinstance(layer, nn.GRU) else layer
    before = bw.get_num_threads()
    try:
        for threads in (1, 3):
            bw.set_num_threads(threads)
            y = forward(x)
            runs.append([a.tobytes() for a in (y.numpy(), *gradients(bw, [y], [x, *layer.parameters()]))])
    finally:
        bw.set_num_threads(before)
    assert runs[0] == runs[1]
    assert bw.equal(forward(x[11:12]), y[11:12])


def test_a_maximum_is_the_first_of_equals_or_a_nan():
    x = bw.tensor([[[2.0, 2.0, -bw.inf, -bw.inf, bw.nan, 9.0]]])
    values, indices = F.max_pool1d(x, 2, return_indices=True)
    assert (indices.tolist(), values.nan_to_num(7, neginf=-1).tolist()) == ([[[0, 2, 4]]], [[[2, -1, 7]]])


def test_dropout_between_layers_and_of_whole_channels():
    layer, x = nn.LSTM(3, 8, 2, dropout=0.5), bw.randn(4, 2, 3)
    assert not bw.equal(layer(x)[0], layer(x)[0])
    assert bw.equal(layer.eval()(x)[0], layer(x)[0])
    planes = nn.Dropout2d()(bw.ones(8, 8, 3, 3)).flatten(2)
    assert bw.equal(planes.amax(2), planes.amin(2))
    assert planes.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3)(bw.ones(1, 2, 5, 5)), "takes 3 channels, but the input has 2"),
        (lambda: nn.Conv2d(3, 4, 3)(bw.ones(1, 3, 2, 5)), "larger than the padded input of 2"),
        (lambda: nn.Conv2d(3, 4, 3)(bw.ones(5, 5)), "channels, height, width"),
        (lambda: nn.Conv2d(3, 4, 3)(bw.ones(3, 5, 5).byte()), "needs floats"),
        (lambda: nn.Conv1d(3, 4, 3, groups=2), "divide into 2 groups"),
        (lambda: nn.Conv1d(3, 4, 3, 2, "same"), "stride of 1"),
        (lambda: nn.Conv2d(3, 4, (3, 0)), "kernel_size must be"),
        (lambda: nn.MaxPool2d(3)(bw.ones(1, 2, 2)), "larger than the padded input"),
        (lambda: nn.AvgPool1d(2, padding=2)(bw.ones(1, 9)), "over half"),
        (lambda: nn.BatchNorm2d(3)(bw.ones(2, 3)), "expected 4 dimensions"),
        (lambda: nn.GroupNorm(2, 4)(bw.ones(2, 6)), "do not fit the channels"),
        (lambda: nn.LSTM(3, 4)(bw.ones(2, 2, 5)), "input_size 3"),
        (lambda: nn.LSTM(3, 4)(bw.ones(0, 2, 3)), "no steps"),
        (lambda: nn.LSTM(3, 4)(bw.ones(2, 2, 3), bw.ones(1, 2, 4)), "a pair"),
        (lambda: nn.GRU(3, 4)(bw.ones(2, 5, 3), bw.ones(1, 2, 4)), r"state of shape \(1, 5, 4\)"),
        (lambda: nn.LSTM(3, 4, proj_size=2), "no proj_size"),
        (lambda: rnn.pack_padded_sequence(bw.ones(3, 2), [1, 2]), "enforce_sorted=False"),
        (lambda: rnn.pack_padded_sequence(bw.ones(3, 2), [4, 2]), "from 1 to 3"),
        (lambda: nn.TransformerEncoderLayer(8, 2, activation="swish"), "'relu', 'gelu' or a function"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(BudwoodError, match=message):
        call()
