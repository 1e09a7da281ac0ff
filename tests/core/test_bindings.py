"""Every binding, called with wrong shapes, dtypes, strides and indices, returns or raises. None may crash."""

import ast
import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood import _core

STUB = ast.parse(Path(bw.__file__).with_name("_core.pyi").read_text())
FUNCTIONS = {node.name: node for node in STUB.body if isinstance(node, ast.FunctionDef)}
CLASSES = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef)}
METHODS = {
    f"{name}.{node.name}": node
    for name, body in CLASSES.items()
    for node in body.body
    if isinstance(node, ast.FunctionDef) and name not in ("DType", "TensorBase")
}
# These change the whole process when they succeed, and have tests of their own.
GLOBAL = {"set_num_threads", "set_thread_limit", "set_grad_enabled", "set_tensor_class", "pool_configure"}
EXTREMES = (-(2**63), -(2**31), 2**40, 2**62, 2**63 - 1, 2**64)


def weights(*shape):
    return bw.ones(shape, requires_grad=True)


# Arguments that chance would hardly make fit each other. Each is still replaced now and then.
FITTING = {
    "calibrated_int4": lambda n: {
        "weight": bw.ones(n, 30),
        "order": bw.arange(32),
        "lower": bw.eye(32),
        "costs": bw.ones(32),
    },
    "from_ggml": lambda n: {"rows": bw.full((n, 144), 255, dtype=bw.uint8), "type": "Q4_K", "format": "int4"},
    "from_panels": lambda n: {
        "panels": bw.ones(-(-n // 8) * 8 * 22, dtype=bw.uint8),
        "shape": (n, 32),
        "format": "int4",
        "panel_width": 8,
    },
    "convolve": lambda n: {
        "x": weights(2, n, 3, n),
        "weight": weights(n, 1, 2, 1),
        "stride": (1, n),
        "padding": (n, 0),
        "dilation": (2, 1),
        "groups": n,
    },
    "max_pool": lambda n: {"x": weights(n, 3, n), "rows": [(0, 3, 2)], "columns": [(0, n, 1)]},
    "sum_pool": lambda n: {"x": weights(n, 3, n), "rows": [(0, 3, 2)], "columns": [(0, n, 1)]},
    "batch_norm": lambda n: {"weight": weights(n)},
    "group_norm": lambda n: {"weight": weights(n)},
    "short_conv": lambda n: {"x": weights(n, n), "weight": weights(n, 1, 2)},
    "gated_delta_rule": lambda n: {
        "qkv": weights(n, 2 * n + 1),
        **dict.fromkeys(["a", "b"], weights(n, 1)),
        **dict.fromkeys(["a_log", "dt_bias"], weights(1)),
        "key_heads": 1,
        "key_dim": n,
    },
    "mix_experts": lambda n: {"experts": [(weights(3, n), weights(3, n), weights(n, 3))] * n},
    "shared_attention": lambda n: {"q": bw.ones(n, 2 * n), "layer": 1},
    "recur": lambda n: {
        "cell": _core.Cell.lstm,
        "x": weights(n + 1, 4 * n),
        "batch_sizes": [n, 1],
        "hidden": weights(n, n),
        "weight": weights(4 * n, n),
    },
}


class Arguments:
    """Draws a value for any type in the stub. Sizes repeat within a call, so that many calls are valid."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.size = self.random.choice([0, 1, 2, 2, 2, 3, 4, 33])
        self.axes = self.random.choice([0, 1, 2, 2, 2, 3])
        size = max(self.size, 1)
        self.states = [
            _core.LayerState(kv_heads=1, head_dim=size, window=self.random.choice([0, 0, 1])),
            self.random.choice([_core.LayerState(source=0), _core.LayerState(conv_floats=size)]),
            _core.LayerState(matrix_rows=size, matrix_columns=1),
        ]
        self.layout = _core.CacheLayout(self.states, bw.float16)
        self.cache = _core.KVCache(self.layout, 1 << 18)
        self.sequences = []

    def rarely(self):
        return self.random.random() < 0.12

    def integer(self, name=""):
        if self.rarely():
            return self.random.choice([-3, -2, 5, *EXTREMES])
        return 1 << 16 if name == "max_bytes" else self.random.choice([-1, 0, 0, 1, 1, self.size, self.size])

    def tensor(self, name=""):
        pick = self.random.choice
        axes = pick(range(4)) if self.rarely() else self.axes
        if name in ("targets", "bias", "order", "offsets", "row_keys", "frequencies") and not self.rarely():
            axes = 1
        shape = [pick(range(4)) if self.rarely() else self.size for _ in range(axes)]
        dtype = (
            bw.int64 if name in ("index", "ids", "targets", "order", "offsets", "row_keys") else bw.float32
        )
        dtype = pick(list(_core.DType)) if self.rarely() else bw.bool if name == "condition" else dtype
        values = [0, 1, -1, 7, 1e30, np.nan, np.inf] if self.rarely() else [0, 1]
        x = bw.tensor(np.reshape([pick(values) for _ in range(int(np.prod(shape)))], shape), dtype=bw.float32)
        x = _core.cast(x, dtype)
        if axes and self.rarely():
            x = _core.permute(x, self.random.sample(range(axes), axes))
        if axes and x.shape[0] and self.rarely():
            x = _core.expand(_core.slice(x, 0, 0, 1, 1), x.shape)
        x.requires_grad = dtype.is_floating_point and self.random.random() < 0.4
        if name == "parameters" and not self.rarely():
            x.grad = _core.full(x.shape, 1, x.dtype)
        return x

    def sequence(self):
        self.sequences.append(self.cache.sequence())
        _core.Batch([[0] * self.random.choice([0, 5, 32])], sequences=self.sequences[-1:]).commit()
        return self.sequences[-1]

    def batch(self):
        tokens = [self.integer() % 2**62 if self.rarely() else 0 for _ in range(self.size)]
        sequences = self.random.choice([None, [self.sequence()]])
        return _core.Batch(
            [tokens], sequences=sequences, adapters=[self.adapter() if self.rarely() else None]
        )

    def adapter(self):
        return _core.Adapter([(site, bw.ones(2, self.size), bw.ones(self.size, 2), None) for site in (0, 1)])

    def draw(self, annotation, name):
        pick = self.random.choice
        match annotation:
            case ast.BinOp(left=left, right=right):
                return self.draw(pick([left, right]), name)
            case ast.Subscript(value=ast.Name("Sequence"), slice=item):
                return [self.draw(item, name) for _ in range(pick([0, 1, 1, 1, 2, self.axes]))]
            case ast.Subscript(value=ast.Name("tuple"), slice=items):
                return tuple(self.draw(item, name) for item in items.elts)
            case ast.Subscript(value=ast.Name("Literal"), slice=items):
                return "other" if self.rarely() else pick(items.elts).value
            case ast.Subscript(value=ast.Name("Callable")):
                result = pick([self.tensor(), [self.tensor()], [None], None])
                return lambda *_: result
            case ast.Constant(None):
                return None
        return self.named(annotation.id, name)

    def named(self, kind, name=""):
        pick = self.random.choice
        size = max(self.size, 1)
        makers = {
            "int": lambda: self.integer(name),
            "bool": lambda: pick([True, False]),
            "float": lambda: pick([0.0, 0.5, 0.5, 1.0, -1.0, 1e300, np.nan, np.inf]),
            "str": lambda: pick(["", "name"]),
            "Any": lambda: pick(
                [b"abcd", None, np.ones((3, 2), "f")[::-1], _core.to_dlpack(bw.ones(2), True, False)]
            ),
            "TensorBase": lambda: self.tensor(name),
            "DType": lambda: pick([bw.float32, pick(list(_core.DType))]),
            "_Operand": lambda: self.named(pick(["TensorBase", "TensorBase", "int", "float", "bool"])),
            "_Weight": lambda: self.named(pick(["TensorBase", "PackedWeight"])),
            "PackedWeight": lambda: _core.PackedWeight(bw.ones(size, size), pick(["f16", "int8", "int4"])),
            "Batch": self.batch,
            "Adapter": self.adapter,
            "KVCache": lambda: self.cache,
            "LayerState": lambda: pick(self.states),
            "CacheLayout": lambda: self.layout,
            "KVSnapshot": lambda: self.sequence().snapshot(pick([0, 32])),
            "KVSequence": self.sequence,
            "KVPage": lambda: self.sequence().page(0),
            "Sampler": lambda: _core.Sampler(
                pick([0, 1e-40, 1]), pick([0, 1, 9]), pick([0, 0.5, 1]), 0.1, 1, 2
            ),
            "SavedTensor": lambda: _core.SavedTensor(self.tensor()),
            "Recording": self.recording,
            "TensorBatches": lambda: _core.TensorBatches([bw.ones(4)], bw.arange(4), bw.arange(3)),
            "Prefetcher": lambda: _core.Prefetcher(int, 3, 1, 1),
        }
        return makers[kind]() if kind in makers else pick(list(getattr(_core, kind)))

    def recording(self):
        weight, batch = self.named("PackedWeight"), _core.Batch([[0]])
        return _core.Recording(lambda: _core.embed_tokens(weight, batch, 0))

    def call(self, function, node):
        fitting = FITTING[node.name](max(self.size, 1)) if node.name in FITTING else {}

        def value(argument):
            if argument.arg in fitting and not self.rarely():
                return fitting[argument.arg]
            return object() if self.random.random() < 0.01 else self.draw(argument.annotation, argument.arg)

        positional = [value(argument) for argument in node.args.args if argument.arg != "self"]
        return function(*positional, **{a.arg: value(a) for a in node.args.kwonlyargs if self.rarely()})


def use(result):
    """Read every element and run the gradient, so that a sanitizer sees any stray pointer."""
    for x in result if isinstance(result, list) else [result]:
        if isinstance(x, bw.Tensor) and np.prod(x.shape, dtype=float) < 1e6:
            _core.clone(x)
            if x.requires_grad:
                _core.backward([x], [_core.full(x.shape, 1, bw.float32)], isinstance(result, list))


def attempt(name, seed):
    arguments = Arguments(seed)
    if name in FUNCTIONS:
        return use(arguments.call(getattr(_core, name), FUNCTIONS[name]))
    owner, method = name.split(".")
    target = getattr(_core, owner) if method == "__init__" else getattr(arguments.named(owner), method)
    return use(arguments.call(target, METHODS[name]) if callable(target) else target)


@pytest.mark.parametrize("name", [*(name for name in FUNCTIONS if name not in GLOBAL), *METHODS])
def test_a_binding_returns_or_raises(name):
    returned = 0
    for seed in range(300):
        # pybind11 itself raises TypeError for an argument, and RuntimeError for a callback's result.
        with contextlib.suppress(bw.BudwoodError, TypeError, RuntimeError, MemoryError):
            attempt(name, f"{name} {seed}")
            returned += 1
    assert returned, "no call was valid, so only the first checks were tried"


def test_the_stub_lists_exactly_what_the_core_offers():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    assert public(dir(_core)) == public([*FUNCTIONS, *CLASSES])


def test_something_that_is_not_a_tensor_is_named():
    with pytest.raises(bw.errors.DTypeError, match=r"expected a Tensor, not numpy\.ndarray"):
        bw.exp(np.ones(2))
