"""`bw.linalg` against PyTorch's, in value and gradient, and against its definitions."""

import numpy as np
import pytest

import budwood as bw
from budwood.errors import DTypeError, ShapeError
from support.gradients import assert_close, gradients
from support.op_cases import case

SQUARE = "L = m.linalg; a = x + 4 * m.eye(4); s = x @ x.mT + m.eye(4); "
CASES = [
    case(SQUARE + "(L.inv(a), L.det(x), *L.slogdet(x), L.matrix_power(a, -3), L.matrix_power(x, 0))", "b44"),
    case(SQUARE + "(L.solve(a, y), L.solve(a, z), L.solve(a, y.T, left=False))", "244", "43", "24"),
    case(SQUARE + "L.solve_triangular(x, y, upper=False, unitriangular=True)", "44", "43"),
    case(SQUARE + "(L.cholesky(s), L.cholesky(s, upper=True), L.cond(a), L.cond(a.detach(), 1))", "b44"),
    case(SQUARE + "w, v = L.eigh(s); (w, v * v, L.eigvalsh(x, 'U'))", "b44"),
    *(
        case("u, s, v = m.linalg.svd(x, False); (u * u, s, v * v, u @ v, m.linalg.svd(x).S)", shape)
        for shape in ("b53", "35", "44")
    ),
    case("(*m.linalg.qr(x), m.linalg.pinv(x), m.linalg.pinv(x.mT), m.linalg.matrix_rank(x))", "b53"),
    case("r = m.linalg.lstsq(x, y); (r.solution, r.rank, m.linalg.lstsq(x, y[:, 0])[0])", "73", "72"),
    case(
        "[m.linalg.matrix_norm(x, p, (2, 0), True) for p in ('fro', 'nuc', 1, -1, 2, -2, inf, -inf)]", "345"
    ),
    case("L = m.linalg; (L.norm(x), L.norm(x, 1), L.norm(x, 1, 0), L.vector_norm(x, inf))", "ab"),
    case("(m.linalg.cross(x, y), m.linalg.multi_dot([x, y.T, x]))", "a3", "a3"),
]


@pytest.mark.compare
@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_pytorch(case):
    results = []
    for library in (bw, pytest.importorskip("torch")):
        tensors = {name: library.tensor(a, requires_grad=True) for name, a in case.arrays(0, (2, 3)).items()}
        outputs = case.run(library, tensors)
        results.append([*outputs, *gradients(library, outputs, list(tensors.values()))])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_factors_multiply_back():
    bw.manual_seed(0)
    a = bw.randn(2, 5, 3)
    u, s, vh = bw.linalg.svd(a, full_matrices=False)
    assert_close(u * s[:, None] @ vh, a)
    assert_close(bw.matmul(*bw.linalg.qr(a, "complete")), a)
    lower = bw.linalg.cholesky(a.mT @ a)
    assert_close(lower @ lower.mT @ bw.linalg.solve(a.mT @ a, a.mT), a.mT)


def test_a_singular_matrix():
    a = bw.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    bw.linalg.det(a).backward()
    assert_close(a.grad, bw.tensor([[4.0, -2.0], [-2.0, 1.0]]))
    assert bw.linalg.matrix_rank(a).item() == 1
    assert_close(bw.linalg.pinv(a), a / 25)
    with pytest.raises(bw.linalg.LinAlgError, match=r"linalg\.inv: singular"):
        bw.linalg.inv(a)
    with pytest.raises(RuntimeError, match="not positive definite"):
        bw.linalg.cholesky(-a)


def test_float64_keeps_its_precision():
    a = bw.from_numpy(np.array([[1, 1], [1, 1 + 2.0**-40]]))
    assert bw.linalg.det(a).item() == pytest.approx(2.0**-40)
    assert bw.linalg.matrix_rank(a).item() == 2


def test_bad_arguments_are_named():
    with pytest.raises(ShapeError, match=r"square matrices, got shape \(2, 3\)"):
        bw.linalg.inv(bw.ones(2, 3))
    with pytest.raises(DTypeError, match="floats, not int64"):
        bw.linalg.svd(bw.tensor([[1]]))
    with pytest.raises(ShapeError, match="right side"):
        bw.linalg.solve(bw.eye(2), bw.ones(3))
