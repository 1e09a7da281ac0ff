"""LoRA, rsLoRA and DoRA against the full adapted weight, over plain and packed layers."""

import pytest

import budwood as bw
from budwood import nn
from budwood.nn.parameter import dense
from budwood.tensors.random import keyed
from support.gradients import assert_close, assert_twins, leaf

VARIANTS = [{}, {"use_rslora": True}, {"use_dora": True}]


@pytest.fixture(autouse=True)
def seeded():
    bw.manual_seed(0)


def adapted(layer, format=None, **options):
    lora = (layer.pack(format) if format else layer).add_lora(4, 6, **options)
    for parameter in lora.parameters():
        parameter.data += bw.randn_like(parameter) * 0.2
    return layer


def full_weight(layer, scale):
    """[out, in], formed in full and differentiable."""
    lora, base = layer.lora, dense(layer.weight)
    weight = (base.T if lora.embedding else base) + scale * lora.lora_B @ lora.lora_A
    return (
        weight if lora.magnitude is None else weight * (lora.magnitude / weight.norm(dim=1).detach())[:, None]
    )


@pytest.mark.parametrize("format", [None, "bf16"])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_branch_equals_the_full_weight(options, format):
    scale = 3 if "use_rslora" in options else 1.5
    linear, table = (
        adapted(nn.Linear(19, 11), format, **options),
        adapted(nn.Embedding(13, 7), format, **options),
    )
    x, ids = leaf(2, 5, 19), bw.randint(13, (2, 5))
    assert_twins(
        lambda x, *_: linear(x),
        lambda x, *_: x @ full_weight(linear, scale).T + linear.bias,
        x,
        *linear.lora.parameters(),
    )
    assert_twins(lambda *_: table(ids), lambda *_: full_weight(table, scale).T[ids], *table.lora.parameters())


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_new_lora_changes_nothing_and_merging_keeps_the_output(options):
    for layer, x in [(nn.Linear(9, 5), bw.randn(3, 9)), (nn.Embedding(9, 5), bw.arange(9))]:
        before = layer(x)
        layer.add_lora(2, **options)
        assert_close(layer(x), before)
        assert all(name.startswith("lora.") == p.requires_grad for name, p in layer.named_parameters())
        layer.lora = None
        after = adapted(layer, **options)(x)
        assert_close(layer.merge_lora()(x), after)
        assert layer.lora is None


def test_dora_s_worked_example():
    layer = nn.Linear.from_weight(bw.eye(2))
    lora = layer.add_lora(1, 1, use_dora=True)
    lora.load_state_dict({"lora_A": [[2.0, 4.0]], "lora_B": [[1.0], [0.0]], "magnitude": [5.0, 1.0]})
    assert_close(layer(bw.eye(2)).T, bw.tensor([[3.0, 4.0], [0.0, 1.0]]))


def test_dora_follows_a_base_weight_that_changes():
    layer, x = adapted(nn.Linear(6, 4, bias=False), use_dora=True), bw.randn(3, 6)
    layer(x)
    layer.weight.data *= 3
    assert_close(layer(x), x @ full_weight(layer, 1.5).T)


def test_a_dora_step_forms_nothing_as_large_as_the_weight():
    for layer, x in [(nn.Linear(1024, 1024), bw.randn(2, 1024)), (nn.Embedding(1024, 1024), bw.arange(2))]:
        layer.pack("bf16").add_lora(4, use_dora=True)
        bw.memory.reset_stats()
        before = bw.memory.stats().live_bytes
        layer(x).sum().backward()
        assert bw.memory.stats().peak_bytes - before < 1024 * 1024


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_ragged_functions_apply_the_lora(options):
    batch = nn.Batch([[1, 2, 1], [0]])
    layer, plain = adapted(nn.Linear(6, 6), "f32", **options), nn.Linear(6, 3)
    table = adapted(nn.Embedding(4, 6), **options)
    assert_twins(
        lambda x, *_: [*nn.project(x, [layer], batch, x), *nn.project(x, [plain, layer], batch)],
        lambda x, *_: [layer(x) + x, plain(x), layer(x)],
        leaf(4, 6),
        *layer.lora.parameters(),
    )
    assert_close(nn.embed_tokens(table, batch), table(bw.tensor([1, 2, 1, 0])))
    assert_close(nn.embed_positions(table, batch), table(bw.tensor([0, 1, 2, 0])))


def test_dropout_follows_a_token_into_the_logit_rows():
    layer, x = adapted(nn.Linear(32, 4), dropout=0.5), bw.randn(4, 32)
    batch = nn.Batch([[0] * 4], logit_rows=[1, 3])

    def run(rows):
        with keyed(0, row_keys=bw.tensor([5, 6, 7, 8])):
            return nn.project(rows, [layer], batch)[0]

    assert_close(run(x[[1, 3]]), run(x)[[1, 3]])
    assert not bw.allclose(run(x), layer.eval()(x))


@pytest.mark.parametrize("arguments", [{"rank": 0}, {"rank": 1.5}, {"dropout": 2}, {"alpha": float("nan")}])
def test_bad_settings_leave_the_layer_as_it_was(arguments):
    layer = nn.Linear(2, 2)
    with pytest.raises(bw.errors.InvalidArgumentError):
        layer.add_lora(**arguments)
    assert layer.lora is None
    assert layer.weight.requires_grad
