"""Comparing two computations of the same thing, in value and in gradient."""

import numpy as np

import budwood as bw


def values(tensor):
    """A tensor of Budwood's or PyTorch's as a NumPy array, with 16-bit floats widened."""
    tensor = tensor.detach()
    return (tensor.float() if "float16" in str(tensor.dtype) else tensor).numpy()


def assert_close(actual, expected, tolerance=2e-5):
    """Equal shapes, and values within `tolerance` of the larger of 1 and the largest expected."""
    actual, expected = (x if isinstance(x, np.ndarray) else values(x) for x in (actual, expected))
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected) & (np.abs(expected) < 1e30)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=tolerance * scale)


def cotangents(outputs):
    """A fixed random weight for each element of each output."""
    rng = np.random.default_rng(0)
    return [np.asarray(rng.standard_normal(tuple(y.shape)), np.float32) for y in outputs]


def gradients(library, outputs, leaves):
    """The gradient of the outputs' weighted sum for each leaf, with zeros for none."""
    pairs = [(y, w) for y, w in zip(outputs, cotangents(outputs), strict=True) if y.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    if pairs:
        library.autograd.backward([y for y, _ in pairs], [library.tensor(w).to(y.dtype) for y, w in pairs])
    return [np.zeros(tuple(x.shape), np.float32) if x.grad is None else values(x.grad).copy() for x in leaves]


def assert_twins(fused, composed, *leaves, tolerance=2e-5):
    """Two functions of the leaves give the same tensor, or list of tensors, and the same gradients."""
    results = []
    for function in (fused, composed):
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        results.append([*map(values, outputs), *gradients(bw, outputs, leaves)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)


def leaf(*shape):
    """Normal values that need a gradient."""
    return bw.randn(shape, requires_grad=True)
