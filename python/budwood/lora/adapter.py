"""The one adapter type: every convention is read into it and written from it, and models run it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from budwood.errors import FormatError, UnsupportedError
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.wording import some


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with an adapter. An error fails `check`; a warning does not."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.message}: {some(self.modules)}" if self.modules else self.message

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {
            "severity": self.severity,
            "code": self.code,
            "message": str(self),
            "modules": list(self.modules),
        }


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter in any convention. Only headers and alphas have been read; the rest is read on demand.

    `tensors` is the file's whole content by key, and `unrecognised` lists the keys that no module took.
    `obstacles` are settings under which the modules' weight changes are not the whole story.
    """

    path: Path
    container: str
    convention: str
    modules: dict[str, Module] = field(repr=False)
    tensors: Mapping[str, LazyTensor] = field(default_factory=dict, repr=False)
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    unrecognised: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    obstacles: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        modules: Iterable[Module],
        config: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Self:
        """An adapter that is held in memory. `config` has those of PEFT's fields that no module implies."""
        by_name = {module.name: module for module in modules}
        return cls(Path("the adapter"), "memory", "none", by_name, {}, metadata or {}, config or {})

    @property
    def parameters(self) -> int:
        """The number of trained values in the whole file."""
        loose = sum(self.tensors[key].size for key in self.unrecognised)
        return loose + sum(module.parameters for module in self.modules.values())

    def with_modules(self, modules: Iterable[Module]) -> Self:
        """The same adapter with other modules."""
        return replace(self, modules={module.name: module for module in modules})

    @property
    def folder(self) -> Path | None:
        """The folder that holds its config, unless it is a lone file or was never saved."""
        return self.path.parent if self.config and self.container != "memory" else None

    @property
    def base_model(self) -> str | None:
        """The base model that the config names."""
        name = self.config.get("base_model_name_or_path") or self.config.get("model")
        return name if isinstance(name, str) else None

    def require_usable(self, action: str) -> None:
        """Raise unless the adapter is sound and every module's change is all that it does."""
        for problem in self.problems:
            if problem.severity == "error":
                raise FormatError(f"cannot {action} {self.path}: {problem}")
        if self.obstacles:
            raise UnsupportedError(f"cannot {action} {self.path}: {'; '.join(self.obstacles)}")
        others = [module for module in self.modules.values() if not module.is_computed]
        if others:
            raise UnsupportedError(
                f"cannot {action} {self.path}: {', '.join(sorted({module.kind for module in others}))} is "
                f"recognised but not computed ({some([module.name for module in others])})"
            )
