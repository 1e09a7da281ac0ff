"""Layers against PyTorch's, and LoRA against PEFT's, with the state carried over by name."""

import numpy as np
import pytest

import budwood as bw
from budwood.tensors.random import keyed
from support.gradients import assert_close, gradients
from support.op_cases import case

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]

PLAIN = [
    "ReLU",
    "LeakyReLU",
    "ELU",
    "GELU",
    "SiLU",
    "Mish",
    "Softplus",
    "Sigmoid",
    "LogSigmoid",
    "Tanh",
    "Flatten",
    "Identity",
]
MASKS = "attn_mask=m.ones(3, 4).triu(2).bool(), key_padding_mask=m.eye(2, 4).flip(1).bool()"
LAYERS = [
    *((f"{name}()", case("layer(x)", "abc")) for name in PLAIN),
    ("Softmax(1)", case("layer(x)", "abc")),
    ("LogSoftmax(dim=0)", case("layer(x)", "abc")),
    ("GLU(0)", case("layer(x)", "4b")),
    ("HuberLoss(delta=0.5)", case("layer(x, y)", "ab", "ab")),
    ("KLDivLoss(reduction='batchmean')", case("layer(x, y)", "ab", "%ab")),
    ("Embedding.from_pretrained(m.ones(9, 2), False, -9)", case("layer(x)", "@a:bc")),
    *(
        (
            f"{norm}, device='cpu', dtype=m.float32)",
            case("layer(x); layer.reset_parameters(); layer.eval()(x)", "a4"),
        )
        for norm in ("LayerNorm(4", "RMSNorm(4", "GroupNorm(1, 4", "BatchNorm1d(4")
    ),
    ("AvgPool2d(3, 2, 1, True, False, 5)", case("layer(x)", "ab76")),
    ("MaxPool2d(2, None, 1, 2, True, True)", case("layer(x)", "ab76")),
    ("Linear(5, 3)", case("layer(x)", "ab5")),
    ("Embedding(9, 4, padding_idx=-9)", case("layer(x)", "@a:bc")),
    ("LayerNorm(5)", case("layer(x)", "ab5")),
    ("LayerNorm((2, 5), 0.1, bias=False)", case("layer(x)", "a25")),
    ("RMSNorm(5)", case("layer(x)", "ab5")),
    ("BatchNorm1d(3)", case("(layer(x), layer(y), layer.eval()(x))", "53", "a3b")),
    ("BatchNorm1d(3, momentum=None)", case("(layer(x), layer(x * 2), layer.eval()(x))", "53")),
    *((f"{name}()", case("layer(x, y)", "%ab", "%ab")) for name in ("MSELoss", "L1Loss", "BCELoss")),
    ("SmoothL1Loss(beta=0.5, reduction='sum')", case("layer(x, y)", "ab", "ab")),
    ("BCEWithLogitsLoss(pos_weight=m.ones(3))", case("layer(x, y)", "a3", "%a3")),
    ("CrossEntropyLoss(m.ones(5), label_smoothing=0.1)", case("layer(x, y)", "b5", "@a:b")),
    ("NLLLoss(ignore_index=0, reduction='none')", case("layer(x, y)", "b5", "@a:b")),
    ("MultiheadAttention(8, 2)", case("layer(x, x, x)", "ab8")),
    ("MultiheadAttention(8, 2)", case(f"layer(x, y, z, {MASKS})", "328", "428", "428")),
    (
        "MultiheadAttention(8, 4, bias=False, batch_first=True)",
        case(f"layer(x, y, y, {MASKS})", "238", "248"),
    ),
    (
        "MultiheadAttention(8, 2, kdim=3, vdim=5)",
        case("layer(x, y, z, average_attn_weights=False)", "a8", "b3", "b5"),
    ),
    ("MultiheadAttention(8, 2)", case("layer(x, x, x, attn_mask=y, need_weights=False)[0]", "a38", "6aa")),
    ("BatchNorm2d(3)", case("(layer(x), layer(x + 100), layer.eval()(x))", "a3b7")),
    ("BatchNorm3d(3, affine=False, track_running_stats=False)", case("layer.eval()(x)", "a3bc2")),
    ("GroupNorm(2, 6)", case("(layer(x), layer(y))", "a6bc", "a6")),
    ("Conv1d(3, 4, 2, padding='same', padding_mode='circular')", case("layer(x)", "a3b")),
    ("Conv2d(4, 6, (3, 2), 2, 1, groups=2, bias=False, padding_mode='reflect')", case("layer(x)", "a4bc")),
    # Large enough for several shards, slabs and blocks, and for threads.
    ("Conv2d(40, 35, 3, padding=1)", case("layer(x.repeat(1, 8, 4, 3) * y.view(-1)[:27])", "7559", "39")),
    ("Conv2d(40, 40, 3, groups=40)", case("F.max_pool2d(layer(x.repeat(1, 8, 1, 1)), 2)", "9599")),
    *(
        (f"{kind}Pool{axes}d{arguments}", case("layer(x)", "ab76"[: 2 + axes]))
        for kind, arguments in [
            ("Max", "(3, 2, 1)"),
            ("Avg", "(2)"),
            ("AdaptiveMax", "(2)"),
            ("AdaptiveAvg", "(4)"),
        ]
        for axes in (1, 2)
    ),
    ("Unfold(2, padding=1)", case("layer(x)", "abcd")),
    ("Fold(3, 2)", case("layer(x)", "a84")),
    ("Unflatten(1, (2, 3))", case("layer(x)", "a6")),
    ("LSTM(3, 5)", case("o, (h, c) = layer(x); (o, h, c)", "ab3")),
    ("LSTM(3, 5, bias=False)", case("layer(x, (y, z))[1]", "a3", "15", "15")),
    (
        "LSTM(3, 5, 2, batch_first=True, bidirectional=True)",
        case("o, (h, c) = layer(x, (y, z)); (o, h, c)", "ab3", "4a5", "4a5"),
    ),
    ("LSTM(9, 70, 2)", case("layer(x.flatten(1, 2))[0]", "9579")),
    ("GRU(9, 70, 2, bidirectional=True)", case("layer(x.flatten(1, 2))", "9579")),
    ("GRU(3, 5, bias=False)", case("layer(x, y)", "1b3", "1b5")),
    ("RNN(3, 5, 2, 'relu', batch_first=True)", case("layer(x)", "ab3")),
    ("RNN(3, 5, bidirectional=True)", case("layer(x)[1]", "ab3")),
    (
        "LSTM(3, 5, 2, bidirectional=True)",
        case(
            "r = m.nn.utils.rnn; p = r.pack_padded_sequence(x, [2, 5, 1, 4], True, False); "
            "o, (h, c) = layer(p, (y, z)); (*o, *r.pad_packed_sequence(o, True, 0.5, 7), h, c)",
            "463",
            "445",
            "445",
        ),
    ),
    (
        "GRU(3, 5)",
        case(
            "r = m.nn.utils.rnn; o, h = layer(r.pack_sequence([x, y])); "
            "(*r.pad_packed_sequence(o), h, r.pad_sequence([y, x], True, 2.0, 'left'))",
            "43",
            "23",
        ),
    ),
    ("LSTMCell(3, 5)", case("(*layer(x, layer(x)), *layer(x[0]))", "a3")),
    ("GRUCell(3, 5)", case("layer(x, y)", "a3", "a5")),
    ("RNNCell(3, 5)", case("layer(x)", "a3")),
    ("TransformerEncoderLayer(8, 2, 6, 0.0)", case("layer(x, y)", "ab8", "aa")),
    (
        "TransformerEncoder(m.nn.TransformerEncoderLayer(8, 2, 6, 0.0, 'gelu', 0.1, True, True, False), 2, "
        "m.nn.LayerNorm(8))",
        case("layer(x, m.ones(4, 4).triu(1).bool(), m.eye(2, 4).flip(1).bool())", "248"),
    ),
    (
        "Transformer(8, 2, 1, 2, 6, 0.0, device='cpu')",
        case("layer(x, y, tgt_mask=layer.generate_square_subsequent_mask(3))", "ab8", "3b8"),
    ),
]


def assert_same_run(ours, theirs, case, pairs):
    """Two layers give the same outputs, and the same gradients for the inputs and the paired parameters."""
    arrays, results = case.arrays(0, (2, 3, 5)), []
    for side, (library, layer) in enumerate([(bw, ours), (torch, theirs)]):
        tensors = {name: library.tensor(a, requires_grad=a.dtype == np.float32) for name, a in arrays.items()}
        outputs = case.run(library, {**tensors, "layer": layer})
        leaves = [x for x in tensors.values() if x.requires_grad] + [pair[side] for pair in pairs]
        results.append([*outputs, *gradients(library, outputs, leaves)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("constructor", "case"), LAYERS, ids=str)
def test_layer(constructor, case):
    ours, theirs = (eval(f"m.nn.{constructor}", {"m": library}) for library in (bw, torch))
    torch.manual_seed(0)
    for value in theirs.state_dict().values():
        if value.is_floating_point():
            value.add_(torch.rand_like(value) / 2)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_same_run(ours, theirs, case, list(zip(ours.parameters(), theirs.parameters(), strict=True)))


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize(("kind", "dropout"), [("Linear", 0.0), ("Linear", 0.5), ("Embedding", 0.5)])
def test_lora(kind, dropout, options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = (7, 5) if kind == "Linear" else (7, 5, 1)  # with a padding index
    model, ours = torch.nn.Sequential(getattr(torch.nn, kind)(*sizes)), getattr(bw.nn, kind)(*sizes)
    ours.load_state_dict(model[0].state_dict())
    config = peft.LoraConfig(r=3, lora_alpha=5, lora_dropout=dropout, target_modules=["0"], **options)
    theirs = peft.inject_adapter_in_model(config, model)[0]
    ours.pack("f32").add_lora(3, 5, dropout=dropout, **options)
    pairs = list(
        zip(ours.lora.parameters(), (p for p in theirs.parameters() if p.requires_grad), strict=True)
    )
    for mine, other in pairs:
        other.data += torch.randn_like(other) / 4
        mine.data.copy_(other)

    with keyed(0):
        mask = torch.from_dlpack(bw.nn.functional.dropout(bw.ones(4, 7), dropout))
    if dropout:
        theirs.lora_dropout["default"].forward = lambda x: x * mask
    with keyed(0):
        assert_same_run(ours, theirs, case("layer(x)", "47" if kind == "Linear" else "@a:9c"), pairs)
