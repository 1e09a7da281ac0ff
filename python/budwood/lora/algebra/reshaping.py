"""Exact rewrites of modules: into plain factors, another shape or some of their rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from budwood.errors import UnsupportedError
from budwood.lora.algebra.changes import Array, Product
from budwood.lora.algebra.kinds import Shape, matrix_shape
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module

_ROLES_BESIDE_THE_FACTORS = ("magnitude", "up_bias", "diff_b", "set_bias", "base")
_ROLES_BY_OUTPUT = (
    *("up", "hada_w1_a", "hada_w2_a", "diff", "set_weight"),
    *("magnitude", "up_bias", "diff_b", "set_bias"),
)


def with_factors(module: Module, up: LazyTensor, down: LazyTensor, scale: float) -> Module:
    """The module with two matrices in place of its own factors. Its magnitude and bias stay."""
    assert module.shape is not None
    rank, (rows, *inputs) = down.shape[0], module.shape
    tensors = {role: module.tensors[role] for role in _ROLES_BESIDE_THE_FACTORS if role in module.tensors}
    if "up_bias" in tensors:
        tensors["up_bias"] = tensors["up_bias"].scaled((module.scale or 0) / scale)
    tensors["up"] = up.reshaped(rows, rank, *[1] * len(inputs[1:]))
    tensors["down"] = down.reshaped(rank, *inputs)
    algorithm = "locon" if len(inputs) > 1 else "lora"
    return replace(module, algorithm=algorithm, tensors=tensors, rank=rank, scale=scale, alpha=None)


def with_product(module: Module, rank: int, compute: Callable[[], Product]) -> Module:
    """The module with factors that are computed only when they are read."""
    assert module.shape is not None
    rows, columns = matrix_shape(module.shape)

    def up() -> Array:
        product = compute()
        return product.up * np.float32(product.scale)

    down = LazyTensor("F32", (rank, columns), lambda: compute().down)
    return with_factors(module, LazyTensor("F32", (rows, rank), up), down, 1.0)


def can_factor(module: Module) -> bool:
    """Whether the module adds a matrix to its weight, which a norm's vector or a replaced weight is not."""
    return module.algorithm != "replacement" and len(module.shape or ()) > 1


def factored_rank(module: Module) -> int:
    """The rank of the exact factors that `factored` gives."""
    assert module.shape is not None
    shorter_side = min(matrix_shape(module.shape))
    tensors = module.tensors
    match module.algorithm:
        case "full":
            return shorter_side
        case "loha":
            return min(_inner(module, "hada", 1) * _inner(module, "hada", 2), shorter_side)
        case "lokr":
            first, second = (
                min(matrix_shape(tensors[f"lokr_w{i}"].shape))
                if f"lokr_w{i}" in tensors
                else _inner(module, "lokr", i)
                for i in (1, 2)
            )
            return first * second
        case _:
            return tensors["up"].shape[1]


def _inner(module: Module, prefix: str, side: int) -> int:
    return module.tensors.get(f"{prefix}_t{side}", module.tensors[f"{prefix}_w{side}_b"]).shape[0]


def factored(module: Module) -> Module:
    """Any kind as a plain pair of factors, at whatever rank that takes."""
    if module.algorithm in ("lora", "locon") or not can_factor(module):
        return module
    return with_product(module, factored_rank(module), lambda: module.stored_change().factored())


def with_shape(module: Module, shape: Shape) -> Module:
    """The module with the weight's true shape, where its own had the kernel folded away."""
    if module.shape is None or len(shape) <= len(module.shape) or not module.fits(shape):
        return module
    module = replace(module, shape=shape)
    if module.algorithm == "lora":
        reshaped = with_factors(module, module.tensors["up"], module.tensors["down"], module.scale or 1)
        return replace(reshaped, scale=module.scale, alpha=module.alpha)
    if module.algorithm == "full":
        return module.with_tensors(diff=module.tensors["diff"].reshaped(*shape))
    return module


def select_rows(module: Module, rows: np.ndarray) -> Module:
    """The change to some of the weight's rows, in the given order."""
    if module.is_dora and module.magnitude_axis:
        raise UnsupportedError(f"{module.name} cannot be split: its DoRA magnitude spans all of its rows")
    if module.algorithm == "lokr":
        module = factored(module)
    tensors = {
        role: tensor.rows(rows) if role in _ROLES_BY_OUTPUT else tensor
        for role, tensor in module.tensors.items()
    }
    return replace(module, tensors=tensors, shape=module.shape and (len(rows), *module.shape[1:]))
