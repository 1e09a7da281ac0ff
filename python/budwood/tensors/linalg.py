"""Products of tensors, and the triangles and diagonals of matrices."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from budwood import _core
from budwood.errors import InvalidArgumentError, ShapeError
from budwood.tensors.arguments import broadcast_shape
from budwood.tensors.creation import arange, eye
from budwood.tensors.pointwise import masked_fill, operand, where

if TYPE_CHECKING:
    from budwood.tensors.core import Tensor


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The product of vectors, matrices or broadcast batches of matrices."""
    return _core.matmul(operand("matmul", input), operand("matmul", other))


def _checked(name: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> tuple[Tensor, Tensor]:
    if (a.ndim, b.ndim) != ranks:
        raise ShapeError(
            f"{name}: expected {ranks[0]} and {ranks[1]} dimensions, got {a.shape} and {b.shape}"
        )
    return a, b


def dot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return matmul(*_checked("dot", input, other, (1, 1)))


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    return matmul(*_checked("mv", input, vec, (2, 1)))


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return matmul(*_checked("mm", input, mat2, (2, 2)))


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    return matmul(*_checked("bmm", input, mat2, (3, 3)))


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The product of each element of one vector with each of another."""
    column, row = _checked("outer", input, vec2, (1, 1))
    return column.unsqueeze(1) * row


def _diagonal_numbers(name: str, input: Tensor) -> Tensor:
    """Column minus row, for each element of the last two dimensions."""
    if input.ndim < 2:
        raise ShapeError(f"{name}: expected at least 2 dimensions, got shape {input.shape}")
    return arange(input.shape[-1]) - arange(input.shape[-2]).unsqueeze(1)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies above a diagonal."""
    return masked_fill(input, _diagonal_numbers("tril", input) > diagonal, 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies below a diagonal."""
    return masked_fill(input, _diagonal_numbers("triu", input) < diagonal, 0)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two dimensions, as the last dimension. It is a view if the two can be merged."""
    planes = input.movedim((dim1, dim2), (-2, -1))
    rows, columns = planes.shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    return planes.flatten(-2)[..., row * columns + column :: columns + 1][..., :length]


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The diagonal of a matrix, or a matrix with a vector on its diagonal."""
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    if input.ndim != 1:
        raise ShapeError(f"diag: expected a vector or a matrix, got shape {input.shape}")
    padded = _core.cat([input, input.new_zeros(abs(diagonal))], 0)
    matrix = where(eye(len(padded)).bool(), padded, input.new_zeros(()))
    return matrix.roll(abs(diagonal), 1 if diagonal > 0 else 0)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"trace: expected a matrix, got shape {input.shape}")
    return diagonal(input).sum()


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """A sum of products in Einstein's notation, contracted from left to right with `matmul`."""
    tensors = [x for each in operands for x in (each if isinstance(each, Sequence) else (each,))]
    terms, output = _parse(equation, tensors)
    result, labels = _distinct(tensors[0], terms[0])
    for position in range(1, len(tensors)):
        needed = output + "".join(terms[position + 1 :])
        result, labels = _contract(result, labels, *_distinct(tensors[position], terms[position]), needed)
    return _arranged(result, labels, output)


def _parse(equation: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """A label for each dimension of each operand and of the output. Digits stand for an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    written = inputs.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*written, output))
    if not well_formed or len(written) != len(tensors):
        raise InvalidArgumentError(f"einsum: {equation!r} is not an equation of {len(tensors)} operands")
    terms = []
    for term, tensor in zip(written, tensors, strict=True):
        hidden = tensor.ndim - len(term.replace("...", ""))
        terms.append(term.replace("...", "9876543210"[10 - hidden :]))
        if len(terms[-1]) != tensor.ndim:
            raise ShapeError(f"einsum: {term!r} does not describe shape {tensor.shape}")
    counts = Counter("".join(terms))
    for label in counts:
        pairs = (
            pair for term, x in zip(terms, tensors, strict=True) for pair in zip(term, x.shape, strict=True)
        )
        if len({size for name, size in pairs if name == label} - {1}) > 1:
            raise ShapeError(f"einsum: shapes {[x.shape for x in tensors]} do not fit {equation!r}")
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    output = output.replace("...", "".join(sorted(filter(str.isdigit, counts), reverse=True)))
    if len(set(output)) != len(output) or not set(output) <= counts.keys():
        raise InvalidArgumentError(f"einsum: the output of {equation!r} repeats or invents a label")
    return terms, output


def _distinct(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """Take the diagonal of each repeated label."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            x = diagonal(x, 0, first, labels.index(label, first + 1))
            labels = labels.replace(label, "", 2) + label
    return x, labels


def _arranged(x: Tensor, labels: str, wanted: str) -> Tensor:
    """Sum over the labels that are not wanted, and put the rest in the wanted order."""
    unwanted = [axis for axis, label in enumerate(labels) if label not in wanted]
    kept = [label for label in labels if label in wanted]
    return (x.sum(unwanted) if unwanted else x).permute([kept.index(label) for label in wanted])


def _contract(a: Tensor, a_labels: str, b: Tensor, b_labels: str, needed: str) -> tuple[Tensor, str]:
    shared = "".join(label for label in a_labels if label in b_labels)
    batch = "".join(label for label in shared if label in needed)
    inner = "".join(label for label in shared if label not in needed)
    rows = "".join(label for label in a_labels if label in needed and label not in shared)
    columns = "".join(label for label in b_labels if label in needed and label not in shared)
    a, b = _arranged(a, a_labels, batch + rows + inner), _arranged(b, b_labels, batch + columns + inner)
    a_kept, b_kept = a.shape[: len(batch + rows)], b.shape[: len(batch + columns)]
    summed = broadcast_shape("einsum", (a.shape[len(a_kept) :], b.shape[len(b_kept) :]))

    def matrices(x: Tensor, kept: tuple[int, ...]) -> Tensor:
        return x.expand(kept + summed).reshape(
            *kept[: len(batch)], math.prod(kept[len(batch) :]), math.prod(summed)
        )

    product = matmul(matrices(a, a_kept), matrices(b, b_kept).mT)
    shape = product.shape[:-2] + a_kept[len(batch) :] + b_kept[len(batch) :]
    return product.reshape(shape), batch + rows + columns
