"""Cholesky, QR, symmetric eigenvalues and the SVD. The signs of vectors are LAPACK's choice."""

from typing import Literal, NamedTuple

import numpy as np

from budwood.checks import one_of
from budwood.errors import UnsupportedError
from budwood.linalg.lapack import Array, Differentiated, mT, run
from budwood.tensors import Tensor


class QR(NamedTuple):
    """Orthonormal columns, and an upper triangle."""

    Q: Tensor
    R: Tensor


class Eigen(NamedTuple):
    """Ascending eigenvalues, and a column for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    """A = U diag(S) Vh, with S descending."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _diagonal(values: Array) -> Array:
    matrices: Array = values[..., None] * np.eye(values.shape[-1])
    return matrices


def _ratio(x: Array, y: Array) -> Array:
    """x / y, where no gradient stays none even if y is zero, as it is between equal eigenvalues."""
    return np.where(x == 0, 0, x / y)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangle L with A = L L^T, or its transpose."""

    def routine(a: Array) -> Differentiated:
        lower = np.linalg.cholesky(a)

        def backward(grad: Array) -> list[Array]:
            inner, inverse = np.tril(mT(lower) @ grad), np.linalg.inv(lower)
            return [mT(inverse) @ (inner + mT(np.tril(inner, -1))) @ inverse / 2]

        return [lower], backward

    factor = run("cholesky", routine, A.mT if upper else A, square=True)[0]
    return factor.mT if upper else factor


def qr(A: Tensor, mode: Literal["reduced", "complete", "r"] = "reduced") -> QR:
    """A = Q R. With mode "r", Q is empty."""
    one_of("mode", mode, ("reduced", "complete", "r"))

    def routine(a: Array) -> Differentiated:
        q, r = np.linalg.qr(a, "complete" if mode == "complete" else "reduced")

        def backward(dq: Array, dr: Array) -> list[Array]:
            if r.shape[-1] != r.shape[-2]:
                raise UnsupportedError("linalg.qr has a gradient only where R is square")
            inner = np.tril(r @ mT(dr) - mT(dq) @ q)
            return [mT(np.linalg.solve(r, mT(dq + q @ (inner + mT(np.tril(inner, -1))))))]

        return [q, r], backward

    q, r = run("qr", routine, A)
    return QR(A.new_empty(0) if mode == "r" else q, r)


def eigh(A: Tensor, UPLO: Literal["L", "U"] = "L") -> Eigen:
    """The eigenvalues and eigenvectors of a symmetric matrix, of which only one triangle is read."""
    one_of("UPLO", UPLO, ("L", "U"))

    def routine(a: Array) -> Differentiated:
        values, vectors = np.linalg.eigh(a, UPLO)

        def backward(dvalues: Array, dvectors: Array) -> list[Array]:
            turn = mT(vectors) @ dvectors
            inner = _ratio((turn - mT(turn)) / 2, values[..., None, :] - values[..., None])
            return [vectors @ (inner + _diagonal(dvalues)) @ mT(vectors)]

        return [values, vectors], backward

    return Eigen(*run("eigh", routine, A, square=True))


def eigvalsh(A: Tensor, UPLO: Literal["L", "U"] = "L") -> Tensor:
    """The eigenvalues of a symmetric matrix, ascending."""
    return eigh(A, UPLO).eigenvalues


def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """The singular value decomposition. The vectors that only `full_matrices` adds carry no gradient."""

    def routine(a: Array) -> Differentiated:
        left, s, right = np.linalg.svd(a, full_matrices)
        rank = s.shape[-1]

        def backward(du: Array, ds: Array, dvh: Array) -> list[Array]:
            u, du, vh, dvh = left[..., :rank], du[..., :rank], right[..., :rank, :], dvh[..., :rank, :]
            row, column = s[..., None, :], s[..., None]
            u_turn, v_turn = mT(u) @ du, vh @ mT(dvh)
            turns = (u_turn - mT(u_turn)) * row + column * (v_turn - mT(v_turn))
            within = u @ (_ratio(turns, row**2 - column**2) + _diagonal(ds)) @ vh
            return [within + _ratio(du - u @ u_turn, row) @ vh + u @ _ratio(dvh - mT(v_turn) @ vh, column)]

        return [left, s, right], backward

    return SVD(*run("svd", routine, A))


def svdvals(A: Tensor) -> Tensor:
    """The singular values, descending."""
    return svd(A, full_matrices=False).S
