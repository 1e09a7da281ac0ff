"""One line for each tensor operation: code that runs under Budwood and under PyTorch, and its inputs.

In the code, `m` is the library and `F` its `nn.functional`. An input is a string with a letter for each
dimension, which gets a seeded random size, or a digit for a fixed one. It may start with a kind:
"+" positive, "%" between 0 and 1, "#" integers, "?" bools, or "@a:" indices below the size of `a`.
"""

import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    code: str
    inputs: dict[str, str]

    def __str__(self):
        return f"{self.code} {'|'.join(self.inputs.values())}"

    def arrays(self, trial, sizes, empty=False):
        """Seeded inputs, with each letter's size taken from `sizes`; `empty` makes one of them zero."""
        rng = np.random.default_rng([zlib.crc32(str(self).encode()), trial])
        letters = sorted({c for spec in self.inputs.values() for c in spec if c.isalpha()})
        size = {letter: int(rng.choice(sizes)) for letter in letters}
        if empty and letters:
            size[letters[trial % len(letters)]] = 0
        return {name: _draw(spec, size, rng) for name, spec in self.inputs.items()}

    def run(self, library, tensors):
        """The value of the code's last expression, as a list of tensors."""
        scope = {"m": library, "F": library.nn.functional, "inf": np.inf, "nan": np.nan, **tensors}
        statements, _, expression = self.code.rpartition("; ")
        exec(statements, scope)
        result = eval(expression, scope)
        return list(result) if isinstance(result, (tuple, list)) else [result]


def _draw(spec, size, rng):
    shape = [size.get(c) if c.isalpha() else int(c) for c in spec.rpartition(":")[2] if c.isalnum()]
    match spec[:1]:
        case "@":
            values = rng.integers(max(size[spec[1]], 1), size=shape)
        case "#":
            values = rng.integers(1, 10, size=shape) * rng.choice([-1, 1], size=shape)
        case "?":
            values = rng.random(shape) < 0.5
        case "+":
            values = rng.uniform(0.5, 2.5, shape).astype(np.float32)
        case "%":
            values = rng.uniform(0.1, 0.9, shape).astype(np.float32)
        case _:
            values = rng.standard_normal(shape).astype(np.float32)
    return np.asarray(values)


def case(code, x=None, y=None, z=None, **more):
    inputs = {"x": x, "y": y, "z": z, **more}
    return Case(code, {name: spec for name, spec in inputs.items() if spec is not None})


POINTWISE = [
    *(
        case(f"x.{name}()", "abc")
        for name in ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "relu")
    ),
    *(
        case(f"m.{name}(x)", "abc")
        for name in ("exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "square")
    ),
    *(
        case(f"x.{name}()", "+ab")
        for name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal")
    ),
    *(
        case(f"x {op} y", x, y)
        for op in "+-*/"
        for x, y in [("abc", "+abc"), ("a1c", "+b1"), ("", "+ab"), ("#ab", "+b")]
    ),
    *(case(f"(x {op} 1.5, 2 {op} x)", "+ab") for op in ("+", "-", "*", "/", "**")),
    *(
        case(f"(x {op} y, x {op} 3, 7 {op} y)", "#ab", "#b")
        for op in ("+", "-", "*", "/", "//", "%", "&", "|", "^")
    ),
    *(
        case(f"(x {op} y, x {op} 0.5, x.floor() {op} 0)", "ab", "b")
        for op in ("==", "!=", "<", "<=", ">", ">=")
    ),
    case("(x & y, x | y, x ^ y, ~x, x + y, x * y, x * 2, x * 0.5)", "?ab", "?b"),
    case("(~x, -x, abs(x), x.sign(), x**2, x * 0.5, x.exp())", "#ab"),
    case("(x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not())", "#ab", "?b"),
    case("(x**y, x**2, x**0, x**-1, x.pow(0.5))", "+ab", "b"),
    case("(x**2, x**3)", "ab"),
    case("(x % y, x % 1.5, x.detach() // y.detach(), 2 // y.detach(), 2 % y.detach())", "ab", "+b"),
    case("x.tan()", "%ab"),
    case("x.round(decimals=1)", "ab"),
    case("(x.div(y, rounding_mode='trunc'), x.div(y, rounding_mode='floor'))", "#ab", "#b"),
    case("(m.add(x, y, alpha=2), m.sub(x, y, alpha=0.5))", "ab", "b"),
    case("(m.maximum(x, y), m.minimum(x, y), m.max(x, y), x.min(y))", "ab", "a1"),
    case("m.maximum(x, x * 1)", "ab"),
    case("(x.clamp(-0.5, 0.5), x.clamp_min(0), x.clamp_max(1), x.clip(max=y))", "ab", "b"),
    case("(x.clamp(-2, 3), x.clamp(max=0.5))", "#ab"),
    case("(m.where(x, y, z), m.where(x, y, 0.0), y.where(x, z), m.where(x, 1, 2))", "?ab", "b", "a1"),
    case("(x.masked_fill(y, 2.5), x.masked_fill(y, -inf).exp())", "abc", "?bc"),
    case("(x.masked_fill(y, 2), y.masked_fill(y, False))", "#ab", "?b"),
    case("(x.lerp(y, 0.25), x.addcmul(y, z, value=2), x.addcdiv(y, z))", "ab", "b", "+ab"),
    case(
        "z = (x / x.relu() / y - 1 / y).detach(); (z.isnan(), z.isinf(), z.isfinite(), z.nan_to_num())",
        "ab",
        "?ab",
    ),
    case("m.isclose(x, x.round(), atol=0.25)", "ab"),
    case("m.isclose(x + 2**30, x.abs() + 2**30, 0, 0)", "#ab"),
    case("(x.lerp(y, 0.75), (x.detach() * 1e8).lerp(y, 1.0))", "ab", "b"),
    *(
        case(f"y = x * 1; F.{name}(y, inplace=True); y", "ab")
        for name in ("relu", "leaky_relu", "elu", "silu", "mish")
    ),
    case("(x.long(), x.int(), x.bool(), x.abs().byte(), x.double(), x.double().float())", "ab"),
    case("(x.type(m.float), x.half(), x.bfloat16(), x.to(m.int8), x.to(m.int16), x.bool())", "#ab"),
    case("x = x.detach(); (x.half(), x.bfloat16(), x.half().float(), x.half() * 2, x.bfloat16() + x)", "ab"),
    case(
        "(x.int() + x, x.int() * 2, x.to(m.int8) + x.byte(), x.half() + x.bfloat16(), x.int() + x.sum())",
        "#ab",
    ),
]

REDUCTIONS = [
    *(
        case(f"x.{name}({dims})", "abc")
        for name in ("sum", "mean", "amax", "amin")
        for dims in ("", "1", "(0, -1), keepdim=True")
    ),
    *(
        case(f"x.{name}(0)", "")
        for name in ("sum", "mean", "max", "argmax", "softmax", "cumsum", "sort", "logsumexp")
    ),
    *(case(f"(*x.{name}(1), *x.{name}(-1, keepdim=True), x.{name}())", "abc") for name in ("max", "min")),
    *(
        case(f"(x.{name}(), x.{name}(0), x.{name}(dim=1, keepdim=True))", "#abc")
        for name in ("argmax", "argmin")
    ),
    *(
        case(f"(x.{name}(), x.{name}(1), x.{name}((0, 2), unbiased=False, keepdim=True))", "a4c")
        for name in ("var", "std")
    ),
    *(
        case(f"(x.{name}(), x.{name}(0), x.{name}(-1, keepdim=True))", "?a2")
        for name in ("any", "all", "sum")
    ),
    *(
        case(f"x.{name}({dim})", "abc")
        for name in ("softmax", "log_softmax", "logsumexp", "cumsum")
        for dim in (0, 1, -1)
    ),
    *(case(f"(x.norm({p}), x.norm({p}, dim=1, keepdim=True))", "ab") for p in ("2", "1", "3", "inf")),
    case("(x * 0).norm()", "ab"),
    case("(x.sum(axis=0, keepdims=True), x.argmax(axis=-1), *x.max(axis=1), m.concat([x, x], axis=1))", "ab"),
    case("(x.median(), *x.median(1), *x.median(0, keepdim=True))", "43"),
    case("(x.unique(), *x.unique(return_inverse=True, return_counts=True), *m.where(x > 0))", "#ab"),
    case("(x.prod(), x.prod(0), x.prod(1, keepdim=True))", "+32"),
    case("x.relu().prod(1)", "a3"),
    case("m.cat([x, x], 1).amax(1)", "ab"),
    case("(x.sum(), x.sum(0), x.amax(1), x.cumsum(1), x.count_nonzero(), x.sum(dtype=m.float32))", "#ab"),
    case("(x * 100).softmax(-1).detach()", "ab"),
    case("m.cat([x, x.detach() - inf], 1).softmax(1)", "ab"),
    case("(*x.sort(), *x.sort(0, descending=True), x.argsort(1))", "abc"),
    case("(*x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True))", "#ab"),
    case("(*x.topk(3), *x.topk(1, largest=False), *x.T.topk(2, 0, False), *x.topk(5), *x.topk(0))", "a5"),
]

SHAPES = [
    case("(x.reshape(-1), x.flatten(1), x.flatten(0, 1), x.contiguous().view(-1), x.clone())", "abc"),
    case("(x.unflatten(1, (2, -1)), x.reshape(len(x), 3, 2))", "a6"),
    case("(x.permute(2, 0, 1), x.transpose(0, -1), x.mT, x.movedim(0, 2), x.movedim((0, 1), (2, 0)))", "abc"),
    case("(x.T, x.t(), x.T.reshape(-1))", "ab"),
    case("(x.unsqueeze(0), x.unsqueeze(-1), x.squeeze(), x.squeeze(1), x.squeeze((0, 1)))", "a1b"),
    case("(x.expand(2, -1, 3), x.expand_as(y), *m.broadcast_tensors(x, y))", "a1", "?ab"),
    case("(x.repeat(2, 1, 3), x.tile((2,)), x.repeat_interleave(2, 1), x.repeat_interleave(2))", "ab"),
    case("x.repeat_interleave(m.tensor([2, 0, 1]), dim=0)", "3b"),
    case("(x.flip(0), x.flip((0, 1)), x.roll(2, 1), x.roll(-1), x.roll((1, 1), (0, 1)))", "ab"),
    case("(*x.split(2, 1), *x.chunk(3), *x.unbind(1))", "ab"),
    case("(*x.split([1, 0, 4], -1), x.narrow(1, -3, 2), x.select(1, -1))", "a5"),
    case("(m.cat([x, y, x], 1), m.cat((x, x)), m.stack([x, x * 2], -1), m.stack([x, x]))", "ab", "ac"),
    case("(m.vstack([x, y]), m.hstack([x, x]), m.hstack([y, y]))", "a3", "3"),
    case("m.cat([x, y, m.empty(0)])", "ab", "#cb"),
    case("(*m.meshgrid(x, y, indexing='ij'), *m.meshgrid(x, y, indexing='xy'))", "a", "b"),
    case("(x.tril(), x.triu(1), x.tril(-1), x.diagonal(), x.diagonal(1, 2, 0), x.diagonal(-2, 1, 2))", "abc"),
    case("(x.diag(), x.diag(1), x.diag(-2), y.diag(), y.diag(1), y.trace())", "a", "ab"),
]

PRODUCTS = [
    *(case("x @ y", x, y) for x, y in [("ab", "bc"), ("b", "bc"), ("ab", "b"), ("b", "b"), ("dab", "bc")]),
    *(
        case("x @ y", x, y)
        for x, y in [("dab", "dbc"), ("ab", "dbc"), ("21ab", "3bc"), ("b", "dbc"), ("dab", "b")]
    ),
    case("(x.mm(x.T), x.mv(y), y.dot(y), m.outer(y, y), x[None].bmm(x.T[None]))", "ab", "b"),
    case("m.einsum('bij,bjk->bik', x, y)", "abc", "acd"),
    case("m.einsum('...qd,...kd->...qk', x, y)", "2abc", "1dc"),
    case("(m.einsum('ii', x), m.einsum('ii->i', x), m.einsum('ji', x), m.einsum('ij->', x))", "aa"),
    case(
        "(m.einsum('i,ij,j', x, y, z), m.einsum('i,j->ji', [x, z]), m.einsum('ij,k->i', y, z))",
        "a",
        "ab",
        "b",
    ),
]

INDEXING = [
    case(
        "(x[0], x[-1, :, 0], x[1:], x[:, ::2], x[..., -2:], x[None, :, None], x[9:2], x[...], x[()])", "abc"
    ),
    case("(x[y], x[y - len(x)], x[y, 0], x[[0, 0, -1]], x[[]])", "ab", "@a:cd"),
    case("(x[:, y], x[..., y, :], x[0, y], x[None, :, y.int()])", "abc", "@b:d"),
    case("(x[y, z], x[y[:, None], z], x.mT[y, :, z], x[None][:, y, z])", "abc", "@a:d", "@b:d"),
    case("(x[0, :, y], x[m.tensor(0)], x[True], x[False])", "abc", "@c:d"),
    case("(x[y], x[x > 0], x[:, y[0]], x.masked_select(y[..., None]))", "abc", "?ab"),
    case(
        "(x.index_select(1, y), x.gather(1, z), x.nonzero(), *(x > 0).nonzero(as_tuple=True))",
        "ab",
        "@b:c",
        "@b:ad",
    ),
    case("x.gather(0, y)", "a4", "@a:c2"),
    case("(x.scatter(1, y, z), x.scatter(1, y, 2.0), x.scatter(1, y, value=1))", "ab", "@b:a1", "a1"),
    case("x.scatter_add(1, y, z)", "ab", "@b:ac", "ac"),
    case("x.index_add(1, y, z, alpha=2)", "abd", "@b:c", "acd"),
    case("(x.bincount(), x.bincount(y.detach(), minlength=9))", "@a:9", "9"),
]

_WRITES = [
    "x[0] = y",
    "x[:, 0] = 2",
    "x[1:] = y[None]",
    "x[-1] += y",
    "x[::2] *= y",
    "x[0][:] = y",
    "x[z] = y",
    "x[x > 0] = 0",
]
_WRITES += [
    "x[[0], [-1]] = y[0]",
    "x[:, [0]] = 1.5",
    "x[z] *= 2",
    "x[0].mul_(y)",
    "x += y",
    "x *= x",
    "x /= 2",
    "x -= x.mean(0)",
]
_WRITES += [
    "x.relu_()",
    "x.clamp_(max=0.5)",
    "x.masked_fill_(z[:, None], 1)",
    "x.copy_(y)",
    "x.exp_()",
    "x.zero_()",
    "x.fill_(3)",
]
_WRITES += ["x.add_(y, alpha=2).mul_(y)", "x.addcmul_(y, y)", "x.tril_()"]
IN_PLACE = [
    *(case(f"x = x * 1; {write}; x * 2", "ab", "b", "?a") for write in _WRITES if write != "x *= x"),
    *(
        case(f"x, y = x.detach(), y.detach(); x = x.clone(); {write}; x", "ab", "b", "?a")
        for write in _WRITES
    ),
    case("s = m.einsum('ij,kj->ki', x, x); s += 1; s.masked_fill_(y, 0); s[0] *= 2; s", "ab", "?a"),
    case("out = m.zeros(3, len(x)); out[0] = x; out[2] = out[0] + x * x; out", "a"),
    case("x = x.clone(); x[[0], :, [-1]] = 7; x[0] = 2.9; x //= 2; x", "#abc"),
    case("x = x.detach().clone(); x[1:] = x[:-1].clone(); x.T[0] = 5; x", "ab"),
]

FUNCTIONAL = [
    *(
        case(f"F.{name}(x * 3)", "ab")
        for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "logsigmoid", "mish")
    ),
    *(
        case(f"F.{name}(x * 60)", "ab")
        for name in ("gelu", "silu", "softplus", "logsigmoid", "sigmoid", "tanh")
    ),
    case("(F.gelu(x, approximate='tanh'), F.softplus(x, beta=2), F.glu(x), F.elu(x, 0.5))", "a4"),
    *(case("(F.linear(x, y, z), F.linear(x, y))", x, "cb", "c") for x in ("ab", "dab", "b")),
    case("h = F.linear(x, y); h += 1; h = h @ y; h *= 2; h", "dab", "cb"),
    case("F.embedding(x, y)", "@a:cd", "ab"),
    case(
        "(F.layer_norm(x, (5,), y, z), F.layer_norm(x, (5,)), F.rms_norm(x, (5,), y, 1e-6))",
        "ab5",
        "5",
        "5",
    ),
    case("(F.layer_norm(x, y.shape, y, z), F.rms_norm(x, y.shape, y))", "a4b", "4b", "4b"),
    case("F.batch_norm(x, None, None, y, z, training=True)", "5bc", "b", "b"),
    case("(F.normalize(x), F.normalize(x, 1, -1), F.cosine_similarity(x, y))", "a3", "13"),
    case("(F.one_hot(x), F.one_hot(x, 80))", "@a:bc"),
    case("(F.pad(x, (1, 2)), F.pad(x, (0, -1, 2, 0), value=3))", "a3"),
    *(
        case(f"F.{name}(x, y, reduction='{reduction}')", x, y)
        for reduction in ("mean", "sum", "none")
        for name, x, y in [
            ("mse_loss", "ab", "ab"),
            ("l1_loss", "ab", "ab"),
            ("smooth_l1_loss", "ab", "ab"),
            ("huber_loss", "ab", "ab"),
            ("cross_entropy", "ab", "@b:a"),
            ("cross_entropy", "abc", "@b:ac"),
            ("cross_entropy", "a3", "%a3"),
            ("cross_entropy", "b", "@b:"),
            ("nll_loss", "abc", "@b:ac"),
            ("binary_cross_entropy", "%ab", "%ab"),
            ("binary_cross_entropy_with_logits", "ab", "%ab"),
        ]
    ),
    case("F.cross_entropy(x, m.tensor([0, -100, 2, 1]))", "43"),
    case(
        "F.cross_entropy(x, m.tensor([0, 1, 2, 1]), y.detach(), ignore_index=1, label_smoothing=0.1)",
        "43",
        "+3",
    ),
    case(
        "(F.cross_entropy(x, y, z.detach(), label_smoothing=0.2), F.nll_loss(x, y, z.detach()))",
        "ab",
        "@b:a",
        "+b",
    ),
    case("F.cross_entropy(x, y, z.detach(), label_smoothing=0.2)", "a3c", "%a3c", "+3"),
    case(
        "F.binary_cross_entropy_with_logits(x * 20, y, z.detach(), pos_weight=z.detach())", "ab", "%ab", "+b"
    ),
    case(
        "(F.kl_div(x, y, reduction='batchmean'), F.kl_div(x, y, reduction='sum', log_target=True))",
        "ab",
        "%ab",
    ),
    case("F.scaled_dot_product_attention(x, y, z)", "2ac", "2bc", "2bd"),
    case(
        "F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.3, enable_gqa=True)", "14ac", "12bc"
    ),
    case(
        "(F.scaled_dot_product_attention(x, y, y, z), F.scaled_dot_product_attention(x, y, y, z * 0.5))",
        "2ac",
        "2bc",
        "?ab",
    ),
]

SLIDING = [
    case("(F.conv2d(x, y, z), F.conv2d(x[0], y, padding='same'))", "a367", "c332", "c"),
    case("F.conv2d(x, y, z, (2, 3), (4, 1), (1, 2))", "a278", "c233", "c"),
    case("F.conv2d(x, y, z, padding=1, groups=2)", "a4bc", "6233", "6"),
    case("F.conv2d(x, y, z, 2, 2, (2, 1), groups=5)", "a5bc", "5133", "5"),
    case("F.conv2d(x, y, groups=3)", "a3bc", "6111"),
    case("(F.conv1d(x, y, z, 2, 1, 2), F.conv1d(x[0], y, padding='same'))", "a29", "c24", "c"),
    case("(F.max_pool2d(x, 2), *F.max_pool2d(x, 3, (2, 1), 1, (1, 2), True, True))", "ab67"),
    case("F.max_pool1d(x, 3, 2, 1, ceil_mode=True, return_indices=True)", "ab8"),
    case(
        "(F.avg_pool2d(x, (2, 3)), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False))",
        "ab67",
    ),
    case("(F.avg_pool1d(x, 2, 1), F.avg_pool2d(x, 1, divisor_override=3))", "ab5"),
    case(
        "(F.adaptive_avg_pool2d(x, (3, None)), F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 3))",
        "ab57",
    ),
    case("(F.adaptive_avg_pool1d(x, 7), *F.adaptive_max_pool1d(x, 2, True))", "ab5"),
    case("(F.unfold(x, (2, 3), 2, 1, (1, 2)), F.unfold(x[0], 2), x.unfold(2, 3, 2))", "ab57"),
    case("F.fold(x, (4, 5), 2, 1, (1, 0), 2)", "a86"),
    case("[F.pad(x, (2, 3, 1, 0), mode) for mode in ('reflect', 'replicate', 'circular')]", "ab34"),
    case("F.group_norm(x, 2, y, z)", "a6b3", "6", "6"),
    case("F.batch_norm(x, None, None, y, z, True)", "3ab2", "a", "a"),
]

CASES = POINTWISE + REDUCTIONS + SHAPES + PRODUCTS + INDEXING + IN_PLACE + FUNCTIONAL + SLIDING
