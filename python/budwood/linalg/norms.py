"""Norms of vectors and of matrices."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from budwood.checks import refusal
from budwood.errors import ShapeError
from budwood.linalg.factorizations import svdvals
from budwood.linalg.solvers import inv
from budwood.tensors import Tensor
from budwood.tensors.arguments import Dims, axes_of, numpy_keywords

Order: TypeAlias = float | Literal["fro", "nuc"]


@numpy_keywords
def vector_norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The `ord`-norm of the elements along `dim`."""
    if isinstance(ord, str):
        raise refusal("a vector norm's ord", "a number", ord)
    return x.norm(ord, dim, keepdim)


@numpy_keywords
def matrix_norm(
    A: Tensor, ord: Order = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Tensor:
    """Frobenius's or the nuclear norm, or the greatest column sum (1), singular value (2) or row sum (inf).

    A negative `ord` takes the least.
    """
    if A.ndim < 2 or len(dim) != 2:
        raise ShapeError(f"linalg.matrix_norm: dimensions {dim} of shape {A.shape} are not matrices")
    axes = axes_of("linalg.matrix_norm", dim, A.ndim)
    x = A.movedim(axes, (-2, -1))
    if ord == "fro":
        result = x.norm(2, (-2, -1))
    elif ord == "nuc":
        result = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        values = svdvals(x) if abs(ord) == 2 else x.abs().sum(-2 if abs(ord) == 1 else -1)
        result = values.amax(-1) if ord > 0 else values.amin(-1)
    else:
        raise refusal("a matrix norm's ord", "'fro', 'nuc', or plus or minus 1, 2 or inf", ord)
    return result[..., None, None].movedim((-2, -1), axes) if keepdim else result


@numpy_keywords
def norm(A: Tensor, ord: Order | None = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`vector_norm` along one dimension and `matrix_norm` along two; by default the 2-norm of everything."""
    axes = axes_of("linalg.norm", dim, A.ndim)
    if ord is None:
        return vector_norm(A, 2, dim, keepdim)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(A, ord, dim, keepdim)
    return matrix_norm(A, ord, axes, keepdim)


def cond(A: Tensor, p: Order | None = None) -> Tensor:
    """The condition number in a matrix norm, by default the 2-norm."""
    if p is None or p in (2, -2):
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return matrix_norm(A, p) * matrix_norm(inv(A), p)
