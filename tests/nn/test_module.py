"""Modules: what they list, save and load; containers; initialisers; fitting and predicting."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import budwood as bw
from budwood import inference, nn
from budwood.nn.module import revision
from support.gradients import assert_close


@pytest.fixture(autouse=True)
def seeded():
    bw.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.gain = nn.Parameter(bw.ones(4))
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Dropout())])
        self.head = nn.Linear.from_weight(self.table.weight)
        self.register_buffer("shift", bw.randn(4))
        self.register_buffer("scratch", bw.zeros(1), persistent=False)

    def forward(self, ids):
        return self.head(self.blocks[0](self.table(ids) * self.gain + self.shift))


IDS = [0, 3, 4]


def test_listing():
    net = Net()
    inner = ["blocks.0.0.weight", "blocks.0.0.bias"]
    assert [name for name, _ in net.named_parameters()] == ["gain", "table.weight", *inner]
    assert list(net.state_dict()) == ["gain", "shift", "table.weight", *inner, "head.weight"]
    assert [name for name, _ in net.named_buffers()] == ["shift", "scratch"]
    assert list(dict(net.named_modules())) == [
        "",
        "table",
        "blocks",
        "blocks.0",
        "blocks.0.0",
        "blocks.0.1",
        "head",
    ]
    assert net.get_submodule("blocks.0.1") is net.blocks[0][-1]
    assert not any(module.training for module in net.eval().modules())
    assert "      (0): Linear(in_features=4, out_features=4, bias=True)\n      (1): Dropout(p=0.5)\n" in repr(
        net
    )


@pytest.mark.parametrize("packed", [False, True])
def test_state_survives_loading_copying_and_pickling(packed):
    source, target = Net().eval(), Net().eval()
    if packed:
        for net in (source, target):
            net.head.weight = net.table.pack("bf16").weight
    before = revision()
    target.load_state_dict({name: value.numpy() for name, value in source.state_dict().items()})
    assert (revision() != before) == packed
    for twin in (target, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert bw.equal(twin(bw.tensor(IDS)), source(bw.tensor(IDS)))
        assert twin.head.weight is twin.table.weight is not source.table.weight
        assert twin.head.site != source.head.site
        assert type(twin.gain) is nn.Parameter
        assert twin.gain.requires_grad


def test_a_state_that_does_not_fit_changes_nothing():
    net, state = Net(), Net().state_dict()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(bw.errors.ShapeError, match=r"head.weight has shape \(5, 4\), not \(4,\)"):
        net.load_state_dict({**state, "head.weight": bw.zeros(4)})
    state["extra"] = state.pop("gain")
    with pytest.raises(RuntimeError, match="missing keys gain; unexpected keys extra"):
        net.load_state_dict(state)
    assert all(bw.equal(value, before[name]) for name, value in net.state_dict().items())
    assert net.load_state_dict(state, strict=False) == (["gain"], ["extra"])


def test_common_slips_are_explained():
    net = Net()
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        net.gain = net.gain * 2
    with pytest.raises(TypeError, match="must be a Module"):
        nn.Sequential([nn.ReLU()])
    with pytest.raises(TypeError, match=r"budwood\.tensor"):
        net.head(np.zeros((1, 4)))
    with pytest.raises(NotImplementedError, match="ModuleList has no forward"):
        net.blocks(1)
    with pytest.raises(ValueError, match="int3"):
        net.head.pack("int3")
    with pytest.warns(UserWarning, match=r"broadcast to \(3, 3\)"):
        nn.MSELoss()(bw.zeros(3, 1), bw.zeros(3))


def test_containers():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Linear(1, 1)
    modules = nn.ModuleList([a])
    modules += [c]
    modules.insert(1, b)
    assert list(modules) == list(modules.children()) == [a, b, c]
    del modules[0]
    assert (list(modules[::-1]), list(modules.state_dict())) == ([c, b], ["1.weight", "1.bias"])
    named = nn.ModuleDict({"first": a})
    named["second"] = c
    assert (named.keys(), named.second, "first" in named, len(named)) == (["first", "second"], c, True, 2)
    chain = nn.Sequential({"act": a, "out": c})
    chain.act = b
    assert bw.equal(chain(bw.ones(1)), c(chain[:1](bw.ones(1)))) and chain[0] is b
    assert list(nn.ParameterList([bw.ones(1)]).state_dict()) == ["0"]
    assert nn.ParameterDict({"w": bw.ones(1)})["w"].requires_grad


def test_hooks_apply_and_casting():
    layer, visited = nn.Identity(), []
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: args[0] + 1),
        layer.register_forward_hook(lambda _, args, y: y * 10),
    ]
    assert layer(1) == 20
    for hook in hooks:
        hook.remove()
    assert layer(1) == 1
    net = Net().apply(lambda module: visited.append(type(module).__name__)).to("cpu").to(bw.bfloat16)
    assert visited == ["Embedding", "Linear", "Dropout", "Sequential", "ModuleList", "Linear", "Net"]
    assert {value.dtype for value in net.state_dict().values()} == {bw.bfloat16}


@pytest.mark.parametrize(
    ("fill", "std"),
    [
        (nn.init.xavier_uniform_, math.sqrt(2 / 500)),
        (nn.init.xavier_normal_, math.sqrt(2 / 500)),
        (nn.init.kaiming_uniform_, math.sqrt(2 / 200)),
        (lambda w: nn.init.kaiming_normal_(w, mode="fan_out", nonlinearity="tanh"), 5 / 3 / math.sqrt(300)),
        (nn.init.trunc_normal_, 0.8796),
        (nn.init.orthogonal_, math.sqrt(1 / 300)),
        (lambda w: nn.Linear(200, 300).weight, math.sqrt(1 / 600)),
    ],
)
def test_initialisers(fill, std):
    weight = fill(nn.Parameter(bw.empty(300, 200)))
    assert weight.is_leaf
    assert weight.std().item() == pytest.approx(std, rel=0.02)
    assert abs(weight.mean().item()) < std / 50


@pytest.mark.parametrize("kv", ["f32", "f16"])
def test_attention_steps_through_a_cache_as_it_runs_whole(kv):
    attention, x = nn.MultiheadAttention(24, 3), bw.randn(40, 24)
    nn.init.normal_(attention.in_proj_bias)
    expected, _ = attention(x, x, x, is_causal=True)
    assert_close(attention.step(x, nn.Batch([[0] * 40])), expected)
    cache = nn.KVCache(attention.kv_spec(layers=2), max_bytes=1 << 20, dtype=kv)
    sequence, pieces = cache.sequence(), []
    with bw.no_grad():
        for piece in x.split([30, 1, 1, 8]):
            batch = nn.Batch([[0] * len(piece)], sequences=[sequence])
            pieces.append(attention.step(piece, batch, cache, layer=1))
            batch.commit()
    assert_close(bw.cat(pieces), expected, tolerance=2e-5 if kv == "f32" else 2**-10)


def test_fit_learns_classes_and_values():
    x = np.random.default_rng(0).standard_normal((256, 2))
    classifier = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))
    labels = (x[:, 0] * x[:, 1] > 0).astype(np.int64)
    history = classifier.fit(x, labels, epochs=30, lr=0.02)
    assert len(history) == 30
    assert (classifier(bw.tensor(x)).argmax(1) == labels).float().mean() > 0.95
    line = nn.Sequential(nn.Linear(2, 1))
    line.fit(x, x @ [2, -1] + 3, epochs=20, optimizer=bw.optim.SGD(line.parameters(), 0.1))
    assert_close(bw.cat([line[0].weight[0], line[0].bias]), bw.tensor([2.0, -1.0, 3.0]))


def test_predict_batches_and_its_metrics():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout(), nn.Dropout().eval()), bw.randn(10, 3)
    loader = bw.data.DataLoader(bw.data.TensorDataset(x, bw.arange(10)), batch_size=4)
    model.predict_batches([x.numpy(), {"input": x}])
    earlier = inference.get_phase_metrics()
    outputs = bw.cat(model.predict_batches(loader))
    assert not outputs.requires_grad
    assert_close(outputs, model[0](x))
    assert [module.training for module in model.modules()] == [True, True, True, False]

    metrics = inference.since(earlier)
    phases = [metrics.data_loading, metrics.graph_setup, metrics.forward]
    assert (metrics.batches, metrics.samples, metrics.total.calls) == (3, 10, 1)
    assert all(phase.calls == 3 and phase.seconds > 0 for phase in phases)
    assert sum(phase.seconds for phase in phases) <= metrics.total.seconds
    assert metrics.device_transfer == inference.Phase(0, 0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(inference.get_phase_metrics).result() == inference.PhaseMetrics()
    inference.reset_phase_metrics()
    with pytest.raises(bw.errors.ShapeError):
        model.predict_batches([x, x.T])
    assert (inference.get_phase_metrics().batches, model.training, bw.is_grad_enabled()) == (1, True, True)


def test_a_container_takes_in_members_assigned_as_attributes():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Identity())
            self.activation = nn.ReLU()
            self.note = "not a member"

    block = Block()
    assert (len(block), block(bw.tensor([-1.0, 1.0])).tolist()) == (2, [0, 1])
    del block.activation
    assert (len(block), block(bw.tensor([-1.0, 1.0])).tolist()) == (1, [-1, 1])

    heads = nn.ModuleDict()
    heads.first = nn.ReLU()
    assert heads.keys() == ["first"]
    with pytest.raises(KeyError):
        heads.eval()["training"]


def test_a_module_casts_by_method():
    layer = nn.Linear(2, 2)
    for cast, dtype in ((layer.half, bw.float16), (layer.bfloat16, bw.bfloat16), (layer.float, bw.float32)):
        assert cast() is layer
        assert (layer.weight.dtype, layer.bias.dtype) == (dtype, dtype)
