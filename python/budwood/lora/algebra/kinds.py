"""Each kind of module: the tensors that make it up, the shapes they must have, and how they combine."""

import math
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from budwood.lora.algebra.changes import Array, Change, Dense, Hadamard, Kronecker, Product

Shape = tuple[int, ...]

COMPUTED_KINDS = ("lora", "locon", "tucker", "loha", "lokr", "full", "replacement")

# Roles that give away a kind which is recognised but not computed.
OTHER_KINDS = {
    "oft_blocks": "oft",
    "oft_diag": "oft",
    "oft_R": "oft",
    "boft_R": "boft",
    "boft_s": "boft",
    "on_input": "ia3",
    "ia3_l": "ia3",
    "a1": "glora",
    "a2": "glora",
    "b1": "glora",
    "b2": "glora",
    "bm": "glora",
    "lambda_layer": "tlora",
    "q_layer": "tlora",
    "p_layer": "tlora",
    "lora_E": "adalora",
    "vera_lambda_b": "vera",
    "vera_lambda_d": "vera",
    "trainable_tokens_delta": "trainable-tokens",
}

_PRODUCT_ROLES = {"down", "up", "mid"}


class Layout(NamedTuple):
    """What a module's tensors amount to. `shape` is None if they leave the weight alone."""

    algorithm: str
    shape: Shape | None = None
    rank: int | None = None


class HalfPairedError(Exception):
    """A module lacks one of its tensors."""

    code = "half-paired"


class MisshapenError(Exception):
    """A module's tensors do not fit one another."""

    code = "misshapen"


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A weight's shape with every axis after the first flattened."""
    return (shape[0] if shape else 1), math.prod(shape[1:])


def spans_inputs(magnitude: Shape) -> bool:
    """Whether a DoRA magnitude of this shape has a value for each input, and not for each output."""
    return len(magnitude) > 1 and magnitude[0] == 1 and magnitude[1] == math.prod(magnitude) > 1


def find_layout(shapes: Mapping[str, Shape]) -> Layout:
    """Work out a module's kind, rank and weight shape from its tensors' shapes, keyed by role."""
    if other := next((OTHER_KINDS[role] for role in shapes if role in OTHER_KINDS), None):
        return Layout("boft" if len(shapes.get("oft_blocks", ())) == 4 else other)
    present = [
        layout
        for layout, found in (
            (_product_layout, not _PRODUCT_ROLES.isdisjoint(shapes)),
            (_hadamard_layout, any(role.startswith("hada_") for role in shapes)),
            (_kronecker_layout, any(role.startswith("lokr_") for role in shapes)),
            (lambda shapes: Layout("full", shapes["diff"]), "diff" in shapes),
            (lambda shapes: Layout("replacement", shapes["set_weight"]), "set_weight" in shapes),
        )
        if found
    ]
    if len(present) > 1:
        raise MisshapenError(f"it mixes the tensors of several kinds ({', '.join(shapes)})")
    if not present and (not shapes or not {"diff_b", "set_bias"}.issuperset(shapes)):
        raise HalfPairedError(f"it has {', '.join(shapes) or 'an alpha'} but no factors")
    if any(0 in shape for shape in shapes.values()):
        raise MisshapenError("one of its tensors has no elements")
    if not present:
        return Layout("replacement" if "set_bias" in shapes else "full")
    layout = present[0](shapes)
    assert layout.shape is not None
    _check_vectors(shapes, layout.shape)
    return layout


def _require(shapes: Mapping[str, Shape], *roles: str) -> list[Shape]:
    if missing := [role for role in roles if role not in shapes]:
        raise HalfPairedError(f"it lacks its {' and '.join(missing)} factor")
    if flat := [role for role in roles if len(shapes[role]) < 2]:
        raise MisshapenError(f"its {flat[0]} factor has fewer than two axes")
    return [shapes[role] for role in roles]


def _pair(shapes: Mapping[str, Shape], up_role: str, down_role: str, core_role: str) -> tuple[Shape, int]:
    """The shape and rank of `up @ down`, or of their Tucker product if there is a core."""
    up, down = _require(shapes, up_role, down_role)
    rank = down[0]
    if core_role not in shapes:
        fits, shape = matrix_shape(up)[1] == up[1] == rank, (up[0], *down[1:])
    else:
        (core,) = _require(shapes, core_role)
        # Beside a core, LoHa and LoKr store the up factor as [rank, out].
        rows, columns = matrix_shape(up) if up_role == "up" else matrix_shape(up)[::-1]
        fits = core[:2] == (columns, rank) and matrix_shape(down)[1] == down[1]
        shape = (rows, down[1], *core[2:])
    if not fits:
        roles = [role for role in (up_role, core_role, down_role) if role in shapes]
        raise MisshapenError(" does not fit ".join(f"{role} {list(shapes[role])}" for role in roles))
    return shape, rank


def _product_layout(shapes: Mapping[str, Shape]) -> Layout:
    shape, rank = _pair(shapes, "up", "down", "mid")
    return Layout("tucker" if "mid" in shapes else "locon" if len(shape) > 2 else "lora", shape, rank)


def _hadamard_layout(shapes: Mapping[str, Shape]) -> Layout:
    if "hada_t1" in shapes or "hada_t2" in shapes:
        _require(shapes, "hada_t1", "hada_t2")
    (first, rank), (second, _) = (_pair(shapes, f"hada_w{i}_a", f"hada_w{i}_b", f"hada_t{i}") for i in "12")
    if first != second:
        raise MisshapenError(f"its two products are {list(first)} and {list(second)}")
    return Layout("loha", first, rank)


def _kronecker_layout(shapes: Mapping[str, Shape]) -> Layout:
    sides, rank = [], None
    for i in "12":
        whole, parts = f"lokr_w{i}", (f"lokr_w{i}_a", f"lokr_w{i}_b", f"lokr_t{i}")
        if whole not in shapes:
            shape, rank = _pair(shapes, *parts)
        elif any(part in shapes for part in parts):
            raise MisshapenError(f"it holds {whole} both whole and factored")
        else:
            (shape,) = _require(shapes, whole)
        sides.append(shape)
    (rows, columns), block = matrix_shape(sides[0]), sides[1]
    return Layout("lokr", (rows * block[0], columns * block[1], *block[2:]), rank)


def _check_vectors(shapes: Mapping[str, Shape], weight: Shape) -> None:
    rows, columns = matrix_shape(weight)
    for role in ("up_bias", "diff_b"):
        if role in shapes and math.prod(shapes[role]) != rows:
            raise MisshapenError(f"its bias {list(shapes[role])} does not fit {rows} outputs")
    if (magnitude := shapes.get("magnitude")) is not None:
        size = math.prod(magnitude)
        if columns % size if spans_inputs(magnitude) else size != rows:
            raise MisshapenError(f"its magnitude {list(magnitude)} does not fit a weight {list(weight)}")


def build_change(algorithm: str, read: Callable[[str], Array], roles: Container[str], scale: float) -> Change:
    """Combine a module's tensors, which `find_layout` has accepted."""

    def matrix(role: str) -> Array:
        array = read(role)
        return array.reshape(matrix_shape(array.shape))

    def pair(up_role: str, down_role: str, core_role: str, scale: float) -> Product:
        up, down = matrix(up_role), matrix(down_role)
        if core_role in roles:
            core = read(core_role)
            down = (down.T @ core.reshape(*core.shape[:2], -1)).reshape(len(core), -1)
            up = up if up_role == "up" else up.T
        return Product(up, down, scale)

    def kronecker_side(i: int, scale: float) -> Product:
        if f"lokr_w{i}" in roles:
            return Dense(matrix(f"lokr_w{i}") * np.float32(scale)).factored()
        return pair(f"lokr_w{i}_a", f"lokr_w{i}_b", f"lokr_t{i}", scale)

    match algorithm:
        case "loha":
            return Hadamard(
                pair("hada_w1_a", "hada_w1_b", "hada_t1", scale), pair("hada_w2_a", "hada_w2_b", "hada_t2", 1)
            )
        case "lokr":
            return Kronecker(kronecker_side(1, scale), kronecker_side(2, 1))
        case "full":
            return Dense(matrix("diff"))
        case "replacement":
            return Dense(matrix("set_weight"))
        case _:
            return pair("up", "down", "mid", scale)
