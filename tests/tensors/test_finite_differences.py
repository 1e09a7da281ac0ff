"""Every operation's gradient against differences of its own values, which needs no other library."""

import numpy as np
import pytest

import budwood as bw
from support.gradients import cotangents, gradients
from support.op_cases import CASES

STEP = 2.0**-9


def has_true_gradient(case):
    """`detach` hides a dependence from the tape on purpose, and at a tie there is no derivative."""
    floats = any(spec[:1] not in ("#", "?", "@") for spec in case.inputs.values())
    return floats and "detach" not in case.code


@pytest.mark.parametrize("case", list(filter(has_true_gradient, CASES)), ids=str)
def test_gradient(case):
    arrays = case.arrays(0, (2, 3))
    names = [name for name, array in arrays.items() if array.dtype == np.float32]
    tensors = {name: bw.tensor(array, requires_grad=name in names) for name, array in arrays.items()}
    outputs = case.run(bw, tensors)
    weights = cotangents(outputs)
    analytic = gradients(bw, outputs, [tensors[name] for name in names])

    def objective(name, index, shift):
        moved = {key: bw.tensor(array) for key, array in arrays.items()}
        moved[name].numpy()[index] += shift
        results = zip(case.run(bw, moved), weights, strict=True)
        floats = [(y.numpy().astype(np.float64), w) for y, w in results if y.dtype.is_floating_point]
        return sum((y * w).sum() if y.shape == w.shape else np.nan for y, w in floats)

    for name, gradient in zip(names, analytic, strict=True):
        for index in list(np.ndindex(gradient.shape))[:12]:
            left, centre, right = (objective(name, index, shift) for shift in (-STEP, 0, STEP))
            # Beside a kink or a jump, only one side shows the slope.
            slopes = np.array([(right - left) / 2, right - centre, centre - left]) / STEP
            assert np.nanmin(np.abs(slopes - gradient[index])) <= 0.01 * max(abs(gradient[index]), 1), (
                name,
                index,
            )
