"""Inverses, linear systems, determinants and rank."""

from typing import NamedTuple

import numpy as np

from budwood.errors import ShapeError
from budwood.linalg.factorizations import svdvals
from budwood.linalg.lapack import Array, Differentiated, check_matrices, mT, run
from budwood.tensors import Tensor, eye, finfo, from_numpy
from budwood.tensors.arguments import broadcast_shape
from budwood.tensors.interop import readable_array


class LogDeterminant(NamedTuple):
    """A determinant as sign * exp(logabsdet)."""

    sign: Tensor
    logabsdet: Tensor


class LeastSquares(NamedTuple):
    """What `lstsq` finds. As by PyTorch's default driver, the residuals and singular values are empty."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def inv(A: Tensor) -> Tensor:
    """The inverse."""

    def routine(a: Array) -> Differentiated:
        inverse = np.linalg.inv(a)
        return [inverse], lambda grad: [-mT(inverse) @ grad @ mT(inverse)]

    return run("inv", routine, A, square=True)[0]


def _right_sides(name: str, A: Tensor, B: Tensor) -> tuple[Tensor, bool]:
    """B as matrices, and whether it was vectors."""
    check_matrices(name, A)
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    columns = B.unsqueeze(-1) if vectors else B
    if columns.shape[-2:-1] != A.shape[-2:-1]:
        raise ShapeError(f"linalg.{name}: a right side of shape {B.shape} does not fit shape {A.shape}")
    broadcast_shape(f"linalg.{name}", (A.shape[:-2], columns.shape[:-2]))
    return columns, vectors


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X with A X = B, or if not `left` with X A = B."""
    if not left:
        return solve(A.mT, B.mT).mT

    def routine(a: Array, b: Array) -> Differentiated:
        x = np.linalg.solve(a, b[(None,) * (a.ndim - b.ndim)])  # or NumPy 1 would take b for vectors

        def backward(grad: Array) -> list[Array]:
            db = np.linalg.solve(mT(a), grad)
            return [-db @ mT(x), db]

        return [x], backward

    columns, vectors = _right_sides("solve", A, B)
    solution = run("solve", routine, A, columns, square=True)[0]
    return solution.squeeze(-1) if vectors else solution


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` for one triangle of A, whose diagonal is taken as ones if it is `unitriangular`."""
    check_matrices("solve_triangular", A, square=True)
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    return solve(triangle + eye(A.shape[-1]) if unitriangular else triangle, B, left=left)


def det(A: Tensor) -> Tensor:
    """The determinant."""

    def routine(a: Array) -> Differentiated:
        def backward(grad: Array) -> list[Array]:
            # The cofactors by way of the SVD, which a singular matrix has too.
            u, s, vh = np.linalg.svd(a)
            others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
            return [(grad * np.linalg.det(u @ vh))[..., None, None] * (u * others[..., None, :]) @ vh]

        return [np.linalg.det(a)], backward

    return run("det", routine, A, square=True)[0]


def slogdet(A: Tensor) -> LogDeterminant:
    """The determinant's sign, and the logarithm of its magnitude."""

    def routine(a: Array) -> Differentiated:
        return np.linalg.slogdet(a), lambda _, grad: [grad[..., None, None] * mT(np.linalg.inv(a))]

    return LogDeterminant(*run("slogdet", routine, A, square=True))


def _significant(A: Tensor, values: Array, atol: float | None, rtol: float | None) -> Array:
    """Which singular values of A are more than rounding."""
    if rtol is None:
        rtol = 0.0 if atol else finfo(A.dtype).eps * max(A.shape[-2:])
    mask: Array = values > np.maximum(atol or 0.0, rtol * values[..., :1])
    return mask


def matrix_rank(A: Tensor, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    """The number of singular values above `atol`, and above `rtol` times the largest."""
    return from_numpy(np.asarray(_significant(A, readable_array(svdvals(A)), atol, rtol).sum(-1)))


def pinv(
    A: Tensor, rcond: float | None = None, *, atol: float | None = None, rtol: float | None = None
) -> Tensor:
    """The Moore-Penrose inverse, from the singular values that `matrix_rank` counts. `rcond` is `rtol`."""
    rtol = rcond if rtol is None else rtol

    def routine(a: Array) -> Differentiated:
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        p = mT(vh) @ (np.where(_significant(A, s, atol, rtol), 1 / s, 0)[..., None] * mT(u))

        def backward(grad: Array) -> list[Array]:
            columns, rows = mT(grad) @ (p @ mT(p)), mT(p) @ p @ mT(grad)
            return [columns - a @ (p @ columns) + rows - (rows @ p) @ a - mT(p) @ grad @ mT(p)]

        return [p], backward

    return run("pinv", routine, A)[0]


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None) -> LeastSquares:
    """The X of least norm among those that bring A X closest to B."""
    columns, vectors = _right_sides("lstsq", A, B)

    def product(p: Array, b: Array) -> Differentiated:  # in NumPy, so that float64 works too
        return [p @ b], lambda grad: [grad @ mT(b), mT(p) @ grad]

    solution = run("lstsq", product, pinv(A, rtol=rcond), columns)[0]
    empty = A.new_empty(0)
    return LeastSquares(
        solution.squeeze(-1) if vectors else solution, empty, matrix_rank(A, rtol=rcond), empty
    )
