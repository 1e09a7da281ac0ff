"""`resize`: each module's best approximation at a lower rank, and what that costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from budwood.checks import whole_number
from budwood.errors import InvalidArgumentError
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.changes import Product, rank_holding
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.measures import relative_error
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import can_factor, with_factors
from budwood.lora.formats.output import rounded, stored_dtype
from budwood.lora.formats.writing import Options, Written, open_inputs, write_adapter
from budwood.lora.targets.base import open_base
from budwood.lora.text import number, percent, table, wrapped
from budwood.progress import tracked
from budwood.wording import counted

_WORST_SHOWN = 8


class Truncation(NamedTuple):
    """One module's old and new rank, the norm of its change, and the norm of what was lost of it."""

    name: str
    old_rank: int | None
    rank: int | None
    norm: float
    lost: float

    @property
    def error(self) -> float:
        """What was lost, relative to the change."""
        return relative_error(self)


@dataclass(frozen=True)
class Resized:
    """An adapter that has been written with its modules cut to a rank. Errors include rounding."""

    written: Written
    modules: Sequence[Truncation]

    @property
    def error(self) -> float:
        """The Frobenius norm of all that was lost, relative to that of the whole change."""
        return relative_error(*self.modules)

    def __str__(self) -> str:
        if not self.modules:
            return str(self.written)
        worst = sorted(self.modules, key=lambda module: -module.error)[:_WORST_SHOWN]
        rows = [(m.name, number(m.old_rank), number(m.rank), percent(m.error)) for m in worst]
        summary = f"Relative error {percent(self.error)}: {percent(1 - self.error**2)} of the energy is kept."
        lines = [str(self.written), *wrapped(summary)]
        if self.error:
            lines += ["", *table(("Largest errors", "Rank", "New rank", "Error"), rows)]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        modules = [
            {"name": m.name, "old_rank": m.old_rank, "rank": m.rank, "norm": m.norm, "error": m.error}
            for m in self.modules
        ]
        return {**self.written.to_dict(), "error": self.error, "modules": modules}


def resize(
    adapter: Adapter | StrPath,
    output: StrPath,
    *,
    rank: int | None = None,
    energy: float | None = None,
    **options: Unpack[Options],
) -> Resized:
    """Cut every module to at most `rank`, or to the rank that holds a share `energy` of its energy.

    Energy is the sum of squared singular values. Given both, the lower rank wins. No rank is ever raised.
    """
    check_limits(rank, energy, needed_by="resize")
    (source,), path = open_inputs([adapter], output, "resize", options)
    if (base := options.get("base")) is not None:
        source = source.with_modules(open_base(base).locate(source.modules.values()))
    smaller, truncations = truncate(source, rank, energy, options)
    notes = []
    if dora := sum(module.is_dora for module in source.modules.values()):
        notes.append(
            f"the error of {counted(dora, 'DoRA module')} is that of the factors; magnitudes are kept"
        )
    if smaller.parameters > source.parameters:
        notes.append(
            f"plain factors of this rank are larger than the input's {source.parameters:,} parameters"
        )
    return Resized(write_adapter(smaller, path, options, expand=False).with_notes(notes), truncations)


def check_limits(rank: int | None, energy: float | None, needed_by: str | None = None) -> None:
    """Raise unless the rank and the energy, where given, can be met."""
    if needed_by and rank is None and energy is None:
        raise InvalidArgumentError(
            f"{needed_by} needs a rank or an energy, such as --rank 8 or --energy 0.99"
        )
    if rank is not None:
        whole_number("the rank", rank, least=1)
    if energy is not None and not 0 < energy <= 1:
        raise InvalidArgumentError(f"the energy is a share above 0 and at most 1, such as 0.99, not {energy}")


def truncate(
    adapter: Adapter, rank: int | None, energy: float | None, options: Options
) -> tuple[Adapter, list[Truncation]]:
    """The adapter with its modules cut, held in memory."""
    modules, truncations = {}, []
    for name, module in tracked(adapter.modules.items(), "Decomposing", options.get("progress")):
        modules[name] = module
        if can_factor(module):
            modules[name], truncation = _truncate(module, rank, energy, stored_dtype(options.get("dtype")))
            truncations.append(truncation)
    metadata = dict(adapter.metadata)
    for key, values in (
        ("ss_network_dim", {m.rank for m in modules.values() if m.rank}),
        ("ss_network_alpha", {m.rank * (m.scale or 0) for m in modules.values() if m.rank}),
    ):
        if key in metadata:
            metadata[key] = f"{values.pop():g}" if len(values) == 1 else "Dynamic"
    return replace(adapter, modules=modules, metadata=metadata), truncations


def _truncate(
    module: Module, rank: int | None, energy: float | None, dtype: str | None
) -> tuple[Module, Truncation]:
    change = module.stored_change()
    norm = module.checked_norm(change)
    u, values, vt = change.svd()
    kept = min(
        len(values), rank or len(values), max(rank_holding(values, energy), 1) if energy else len(values)
    )
    if module.is_product and kept == module.rank and dtype is None:
        return module, Truncation(module.name, kept, kept, norm, 0.0)

    if dtype is None:
        dtypes = {
            tensor.dtype
            for role, tensor in module.tensors.items()
            if len(tensor.shape) > 1 and role != "magnitude"
        }
        dtype = dtypes.pop() if dtypes in ({"F16"}, {"BF16"}) else "F32"
    # Each factor takes half of every singular value, which keeps both well within a narrow type's range.
    roots = np.sqrt(values[:kept])
    up = rounded((u[:, :kept] * roots).astype(np.float32), dtype, module.name)
    down = rounded((roots[:, None] * vt[:kept]).astype(np.float32), dtype, module.name)
    smaller = with_factors(module, LazyTensor.of(up, dtype), LazyTensor.of(down, dtype), 1.0)
    return smaller, Truncation(module.name, module.rank, kept, norm, change.distance(Product(up, down)))
