"""What a package offers, and what it says of a name that it lacks.

A large package names each export once, as `import name as name`, which type checkers follow.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NoReturn

# What to do about the names that PyTorch programs most often stop on.
_HINTS = {
    name: hint
    for names, hint in {
        "compile jit": "run the module as it is",
        "amp autocast GradScaler": "arithmetic is float32, so leave mixed precision out",
        "backends mps xpu": "it runs on the CPU only",
        "distributed DataParallel parallel": "one process uses all the cores",
        "fft complex64 complex128 eig eigvals": "it has no complex numbers; use NumPy on `x.numpy()`",
        "FloatTensor LongTensor IntTensor BoolTensor": "use `budwood.tensor(data, dtype=...)`",
        "inverse det svd qr cholesky cross": "it is in `budwood.linalg`",
        "distributions": "draw with `multinomial`, `normal` or `bernoulli`",
    }.items()
    for name in names.split()
}


def exported_names(namespace: Mapping[str, object]) -> list[str]:
    """A package's `__all__`, from its `globals()`: the public names that are not modules."""
    return sorted(
        name
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, ModuleType) and name != "TYPE_CHECKING"
    )


def lacking(package: str, name: str) -> AttributeError:
    """The error for a name that a part of the tensor library does not have."""
    message = f"module {package!r} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    hint = _HINTS.get(name, "docs/tensors.md lists what there is")
    return AttributeError(f"{message}. Budwood has only the everyday part of PyTorch: {hint}")


def refusing(package: str) -> Callable[[str], NoReturn]:
    """A package's `__getattr__`, which raises `lacking`."""

    def refuse(name: str) -> NoReturn:
        raise lacking(package, name)

    return refuse
