"""The arithmetic of one weight change, done on its factors wherever that is exact.

A change to a weight `[out, in, *kernel]` is handled as the matrix `[out, in * kernel]`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from budwood.errors import UnsupportedError

Array = NDArray[np.floating]

# Small LoHa and LoKr factors can stand for a matrix of any size. Flux's largest layer is a quarter of this.
_MOST_EXPANDED = 1 << 28


class Change(ABC):
    """A matrix, held in whichever form is cheapest."""

    @abstractmethod
    def dense(self) -> Array:
        """The matrix itself, in f32."""

    @abstractmethod
    def factored(self) -> "Product":
        """The same matrix as a product of two, with no approximation."""

    def singular_values(self) -> Array:
        """Singular values in f64, largest first. Zeros that the form implies may be left out."""
        matrix = self.dense().astype(np.float64)
        gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
        values: Array = np.sqrt(np.linalg.eigvalsh(gram)[::-1].clip(min=0))
        return values

    def svd(self) -> tuple[Array, Array, Array]:
        """The thin decomposition `u, values, vt`, in f64."""
        return np.linalg.svd(self.dense().astype(np.float64), full_matrices=False)

    def inner(self, other: "Change") -> float:
        """The Frobenius inner product."""
        return float(np.einsum("ij,ij->", self.dense(), other.dense(), dtype=np.float64))

    def norm(self) -> float:
        """The Frobenius norm."""
        return float(np.sqrt(np.maximum(self.inner(self), 0)))

    def distance(self, other: "Change") -> float:
        """The Frobenius norm of the difference."""
        return Dense(self.dense() - other.dense()).norm()


@dataclass(frozen=True, eq=False)
class Dense(Change):
    """A matrix given in full."""

    matrix: Array

    def dense(self) -> Array:
        """The matrix itself."""
        return self.matrix

    def factored(self) -> "Product":
        """The matrix times an identity, on its shorter side."""
        rows, columns = self.matrix.shape
        identity = np.eye(min(rows, columns), dtype=np.float32)
        return Product(identity, self.matrix) if rows < columns else Product(self.matrix, identity)


@dataclass(frozen=True, eq=False)
class Product(Change):
    """`scale * up @ down`."""

    up: Array
    down: Array
    scale: float = 1.0

    @property
    def size(self) -> int:
        """The number of values in the product."""
        return len(self.up) * int(self.down.shape[1])

    def dense(self) -> Array:
        """The product, multiplied out."""
        return (self.up * np.float32(self.scale)) @ self.down

    def factored(self) -> "Product":
        """This product."""
        return self

    def singular_values(self) -> Array:
        """Those of a rank-by-rank core; the product is never formed."""
        shorter_side = min(len(self.up), self.down.shape[1])
        if len(self.down) >= shorter_side:
            return super().singular_values()
        core = _gram_root(self.up.T) @ _gram_root(self.down).T
        return abs(self.scale) * np.linalg.svd(core, compute_uv=False)

    def svd(self) -> tuple[Array, Array, Array]:
        """From the factors' QR decompositions and the SVD of the small core between them."""
        left, left_core = np.linalg.qr(self.up.astype(np.float64))
        right, right_core = np.linalg.qr(self.down.T.astype(np.float64))
        u, values, vt = np.linalg.svd(self.scale * left_core @ right_core.T, full_matrices=False)
        return left @ u, values, vt @ right.T

    def inner(self, other: Change) -> float:
        """The trace of two small products, when the other is a product too."""
        if not isinstance(other, Product):
            return other.inner(self)  # the other is expanded first, since it checks that there is room
        ups = self.up.T.astype(np.float64) @ other.up.astype(np.float64)
        downs = self.down.astype(np.float64) @ other.down.T.astype(np.float64)
        return self.scale * other.scale * float(np.sum(ups * downs))

    def distance(self, other: Change) -> float:
        """From inner products in f64, when the other is a product too."""
        if not isinstance(other, Product):
            return other.distance(self)
        return float(np.sqrt(np.maximum(self.inner(self) + other.inner(other) - 2 * self.inner(other), 0)))


@dataclass(frozen=True, eq=False)
class Hadamard(Change):
    """The elementwise product of two low-rank matrices (LoHa)."""

    first: Product
    second: Product

    def dense(self) -> Array:
        """The elementwise product, multiplied out."""
        _require_room(self.first.size)
        return self.first.dense() * self.second.dense()

    def factored(self) -> Product:
        """One component for each pair of the two matrices' components."""
        if not self._is_thin():
            return Dense(self.dense()).factored()
        first, second = self.first, self.second
        _require_room(len(first.down) * len(second.down), len(first.up) + first.down.shape[1])
        up = (first.up[:, :, None] * second.up[:, None, :]).reshape(len(first.up), -1)
        down = (first.down[:, None, :] * second.down[None, :, :]).reshape(up.shape[1], -1)
        return Product(up, down, first.scale * second.scale)

    def singular_values(self) -> Array:
        """From the paired factors, if they are smaller than the matrix."""
        return self.factored().singular_values() if self._is_thin() else super().singular_values()

    def svd(self) -> tuple[Array, Array, Array]:
        """From the paired factors, if they are smaller than the matrix."""
        return self.factored().svd() if self._is_thin() else super().svd()

    def _is_thin(self) -> bool:
        shorter_side = min(len(self.first.up), self.first.down.shape[1])
        return len(self.first.down) * len(self.second.down) < shorter_side


@dataclass(frozen=True, eq=False)
class Kronecker(Change):
    """The Kronecker product of two matrices (LoKr)."""

    outer: Product
    block: Product

    def dense(self) -> Array:
        """The Kronecker product, multiplied out."""
        _require_room(self.outer.size, self.block.size)  # either side alone may be too large
        return np.kron(self.outer.dense(), self.block.dense())

    def factored(self) -> Product:
        """By the mixed-product rule: (BA) x (DC) = (B x D)(A x C)."""
        outer, block = self.outer, self.block
        up, down = _kron(outer.up, block.up), _kron(outer.down, block.down)
        return Product(up, down, outer.scale * block.scale)

    def singular_values(self) -> Array:
        """Every pairwise product of the two matrices' own."""
        products = _kron(self.outer.singular_values(), self.block.singular_values())
        return np.sort(products, axis=None)[::-1]

    def svd(self) -> tuple[Array, Array, Array]:
        """The Kronecker product of the two matrices' own, reordered."""
        u, values, vt = (_kron(a, b) for a, b in zip(self.outer.svd(), self.block.svd(), strict=True))
        order = np.argsort(-values, kind="stable")
        return u[:, order], values[order], vt[order]

    def norm(self) -> float:
        """The product of the two matrices' norms."""
        return self.outer.norm() * self.block.norm()


def _kron(first: Array, second: Array) -> Array:
    _require_room(first.size, second.size)
    return np.kron(first, second)


def _require_room(*sizes: int) -> None:
    if (size := math.prod(sizes)) > _MOST_EXPANDED:
        raise UnsupportedError(
            f"a module's factors expand to {size:,} values, and the limit is {_MOST_EXPANDED:,}"
        )


def _gram_root(rows: Array) -> Array:
    """A square R with R.T @ R == rows @ rows.T: what QR would give, several times faster.

    Squaring costs half the digits, and in f64 the half that is left is more than f32 holds. Rows are
    brought to unit length first, so that a short one keeps its digits beside a long one.
    """
    wide = rows.astype(np.float64)
    gram = wide @ wide.T
    lengths = np.sqrt(np.diag(gram))
    divisors = np.where(lengths > 0, lengths, 1)
    values, vectors = np.linalg.eigh(gram / np.outer(divisors, divisors))
    root: Array = np.sqrt(values.clip(min=0))[:, None] * vectors.T * lengths
    return root


def rank_holding(values: Array, energy: float) -> int:
    """The fewest leading singular values whose squares reach this share of the total; 0 for no change."""
    held = np.cumsum(np.square(values))
    if not len(held) or held[-1] == 0:
        return 0
    # What lies below f32's precision, squared, is rounding and not energy.
    return int(np.searchsorted(held, (energy - 1e-12) * held[-1])) + 1


def frobenius(values: Array) -> float:
    """The norm of an array of any shape, summed in f64."""
    return Dense(values.reshape(1, -1)).norm()
