"""What a package offers, and what it says of a name that it lacks.

A large package names each export once, as `import name as name`, which type checkers follow.
"""

from types import ModuleType
from typing import Any, NoReturn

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


def lacking(package: str, name: str) -> AttributeError:
    """The error for a name that a part of the tensor library does not have."""
    message = f"module {package!r} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    hint = _HINTS.get(name, "docs/tensors.md lists what there is")
    return AttributeError(f"{message}. Budwood has only the everyday part of PyTorch: {hint}")


def publish(namespace: dict[str, Any], modules: tuple[str, ...] = ()) -> None:
    """Finish a module, given its `globals()`. Type checkers do not see this, so they still catch typos.

    A name that is not there raises `lacking`. Unless the module has an `__all__`, it exports `modules` and
    its public names that are not modules.
    """

    def refuse(name: str) -> NoReturn:
        raise lacking(namespace["__name__"], name)

    names = [
        name for name, x in namespace.items() if not name.startswith("_") and not isinstance(x, ModuleType)
    ]
    namespace.setdefault("__all__", [*sorted(names), *modules])
    namespace["__getattr__"] = refuse
