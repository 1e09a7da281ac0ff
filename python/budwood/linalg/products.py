"""Powers, chains and cross products."""

import functools
from collections.abc import Sequence

from budwood.errors import ShapeError
from budwood.linalg.lapack import check_matrices
from budwood.linalg.solvers import inv
from budwood.tensors import Tensor, eye, matmul


def matrix_power(A: Tensor, n: int) -> Tensor:
    """A times itself `n` times, by repeated squaring."""
    check_matrices("matrix_power", A, square=True)
    if n == 0:
        return eye(A.shape[-1], dtype=A.dtype).expand(A.shape).clone()
    if n < 0:
        return matrix_power(inv(A), -n)
    if n == 1:
        return A.clone()
    half = matrix_power(A, n // 2)
    return half @ half @ A if n % 2 else half @ half


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of a chain of matrices, from left to right."""
    if len(tensors) < 2:
        raise ShapeError(f"linalg.multi_dot needs at least two tensors, got {len(tensors)}")
    return functools.reduce(matmul, tensors)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of vectors of three elements."""
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        raise ShapeError(f"linalg.cross: shapes {input.shape} and {other.shape} need 3 at dimension {dim}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)
