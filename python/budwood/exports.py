"""A large package names each export once, as `import name as name`, which type checkers follow."""

from collections.abc import Mapping
from types import ModuleType


def exported_names(namespace: Mapping[str, object]) -> list[str]:
    """A package's `__all__`, from its `globals()`: the public names that are not modules."""
    return sorted(
        name
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, ModuleType) and name != "TYPE_CHECKING"
    )
