"""Weights that arrive quantised, against the gguf package's decoding and plain NumPy."""

import gguf
import numpy as np
import pytest

import budwood as bw
from budwood._core import PackedWeight, linear
from budwood.errors import InvalidArgumentError

# Each type's narrowest format, where its f16 scales lie in a block, and whether the values stay exact.
TYPES = {
    "Q8_0": ("scaled8", [0], True),
    "Q4_0": ("scaled4", [0], True),
    "Q5_0": ("scaled5", [0], True),
    "IQ4_NL": ("table4", [0], True),
    "IQ4_XS": ("table4", [0], False),
    "Q4_1": ("int4", [0, 2], False),
    "Q5_1": ("scaled5", [0, 2], False),
    "Q2_K": ("scaled2", [80, 82], False),
    "Q3_K": ("scaled3", [108], False),
    "Q4_K": ("int4", [0, 2], False),
    "Q5_K": ("scaled5", [0, 2], False),
    "Q6_K": ("scaled6", [208], False),
}


def random_rows(name, outputs=37, inputs=512):
    """Random codes under scales of either sign, and the values that they stand for."""
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    depth, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (outputs, inputs // depth, size), np.uint8)
    for at in TYPES[name][1]:
        scales = rng.uniform(0.01, 0.02, (*blocks.shape[:2], 1)) * rng.choice([-1, 1], (*blocks.shape[:2], 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    rows = blocks.reshape(outputs, -1)
    return bw.from_numpy(rows), gguf.dequantize(rows, kind)


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_decoded_as_the_gguf_package_does(name):
    rows, values = random_rows(name)
    assert np.array_equal(PackedWeight.from_ggml(rows, name, "f32").unpack().numpy(), values)
    format, scales, exact = TYPES[name]
    kept = PackedWeight.from_ggml(rows, name, format).unpack().numpy()
    # With a minimum, many of these grids lie beside zero, as no real one does, and are rounded again.
    bound = 0 if exact else 2**-11 if len(scales) == 1 else 0.15 if name == "Q2_K" else 0.04
    assert np.linalg.norm(kept - values) <= bound * np.linalg.norm(values)


@pytest.mark.parametrize("name", TYPES)
def test_products_and_gradients_are_the_same_in_any_batch(name):
    weight = PackedWeight.from_ggml(random_rows(name, outputs=70)[0], name, TYPES[name][0])
    values = weight.unpack().numpy()
    x = bw.tensor(np.random.default_rng(1).normal(size=(40, 512)), dtype=bw.float32, requires_grad=True)
    y = linear(x, weight, None)
    expected = x.detach().numpy() @ values.T
    assert np.linalg.norm(y.detach().numpy() - expected) < 1e-3 * np.linalg.norm(expected)
    for count in (1, 2, 13):
        assert bw.equal(linear(x[:count], weight, None), y[:count])
    y.sum().backward()
    assert np.allclose(x.grad.numpy()[3], values.sum(0), atol=1e-4 * np.abs(values).max())


def test_q4_0_keeps_its_codes_in_int4():
    rows, values = random_rows("Q4_0")
    kept = PackedWeight.from_ggml(rows, "Q4_0", "int4").unpack().numpy()
    assert np.abs(kept - values).max() < 0.1 * 0.02  # of the widest step


def test_feedback_rounds_each_column_to_the_level_nearest_its_target():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(35, 96)).astype("f")
    order = np.concatenate([32 * group + rng.permutation(32) for group in (2, 0, 1)])
    lower = (np.eye(96) + np.tril(rng.normal(0, 0.1, (96, 96)), -1)).astype("f")
    factors = map(bw.from_numpy, (order, lower, np.ones(96, "f")))
    rounded = PackedWeight.calibrated_int4(bw.from_numpy(weights), *factors).unpack().numpy()[:, order]
    targets = weights[:, order] + (weights[:, order] - rounded) @ np.tril(lower, -1).T
    for levels, wanted in zip(rounded.reshape(-1, 32), targets.reshape(-1, 32), strict=True):
        assert len(set(levels)) <= 16
        assert np.allclose(abs(wanted - levels), abs(wanted[:, None] - levels).min(1), atol=1e-4)


def test_feedback_that_grows_the_weights_cannot_overflow_a_sum():
    weights = bw.from_numpy(np.random.default_rng(0).normal(size=(3, 2048)).astype("f"))
    lower = bw.eye(2048) + 32 * bw.from_numpy(np.eye(2048, k=-1024, dtype="f"))
    packed = PackedWeight.calibrated_int4(weights, bw.arange(2048), lower, bw.ones(2048))
    rows = packed.unpack()
    assert rows.norm() > 1.3 * weights.norm()
    assert bw.allclose(linear(rows, packed, None).diagonal(), (rows * rows).sum(1), rtol=1e-3)


@pytest.mark.parametrize("cost", [0, -1, np.nan, np.inf])
def test_a_cost_that_is_not_positive_is_refused(cost):
    with pytest.raises(InvalidArgumentError, match="positive and finite"):
        PackedWeight.calibrated_int4(bw.ones(2, 32), bw.arange(32), bw.eye(32), bw.ones(32) * cost)


@pytest.mark.parametrize("order", [[0] * 64, [*range(1, 64), 0], [*range(63), 64]])
def test_an_order_that_splits_a_group_is_refused(order):
    with pytest.raises(InvalidArgumentError, match="each column once"):
        PackedWeight.calibrated_int4(bw.ones(2, 64), bw.tensor(order), bw.eye(64), bw.ones(64))


def test_panels_of_this_width_are_not_copied():
    weight = PackedWeight(bw.ones(40, 50), "int4")
    panels = weight.panels().clone()
    view = PackedWeight.from_panels(panels, (40, 50), "int4", weight.panel_width)
    assert bw.equal(view.unpack(), weight.unpack())
    panels.zero_()
    assert not view.unpack().any()
