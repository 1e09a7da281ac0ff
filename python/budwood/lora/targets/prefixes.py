"""Modules whose names start otherwise than the model's: finding the prefix that fits, and applying it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from budwood.errors import InvalidArgumentError
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.module import Module
from budwood.lora.names import parse_target

_FIELDS_OF_NAMES = ("target_modules", "exclude_modules", "layers_to_transform")
_INDEX = re.compile(r"(^|[._])\d+[._]")


class Prefix(NamedTuple):
    """A change of prefix, and how many modules match under it."""

    old: str
    new: str
    matched: int
    total: int

    def change(self) -> str:
        """The change in words."""
        if self.old and self.new:
            return f"with the prefix {self.new!r} in place of {self.old!r}"
        return f"with the prefix {self.new!r}" if self.new else f"without the prefix {self.old!r}"

    def advice(self) -> str:
        """What to do about it."""
        option = f"--prefix {self.old}={self.new}"
        return f"{self.change()}, {self.matched} of {self.total} would match: pass {option}"


def find_prefix(
    modules: Sequence[Module], layers: Iterable[str], fits: Callable[[Module], bool]
) -> Prefix | None:
    """The change of prefix under which most of the modules would fit these layers, if there is one."""
    prefixes: dict[str, list[str]] = defaultdict(list)
    for name in layers:
        for start in _segment_starts(name, r"\."):
            prefixes[name[start:].replace(".", "_")].append(name[:start])
    unmatched = [module.target for module in modules if not fits(module)]
    votes: Counter[tuple[str, str]] = Counter()
    for target in unmatched:
        for start in _segment_starts(target.name, r"\." if target.dotted else "[._]"):
            if found := prefixes.get(target.name[start:].replace(".", "_")):
                votes.update((target.name[:start], new) for new in found)
                break
    # A change of layer number is no change of prefix: that adapter is for a deeper model.
    changes = [
        pair for pair, _ in votes.most_common() if pair[0] != pair[1] and not all(map(_INDEX.search, pair))
    ]
    candidates = [
        Prefix(old, new, sum(map(fits, _reprefixed(modules, old, new))), len(modules))
        for old, new in changes[:3]
    ]
    best = max(candidates, key=lambda prefix: prefix.matched, default=None)
    return best if best and best.matched > max(len(modules) - len(unmatched), len(modules) / 2) else None


def with_prefix(adapter: Adapter, change: str | None) -> Adapter:
    """The adapter with its names' prefix changed, by `OLD=NEW`; `NEW` alone is put in front."""
    if not change:
        return adapter
    old, _, new = change.rpartition("=")
    if not any(module.target.name.startswith(old) for module in adapter.modules.values()):
        raise InvalidArgumentError(f"no module of {adapter.path} starts with {old!r}")
    modules = {module.name: module for module in _reprefixed(adapter.modules.values(), old, new)}
    if len(modules) < len(adapter.modules):
        raise InvalidArgumentError(f"the prefix change {change!r} gives two modules the same name")
    config = {field: value for field, value in adapter.config.items() if field not in _FIELDS_OF_NAMES}
    return replace(adapter, modules=modules, config=config)


def _reprefixed(modules: Iterable[Module], old: str, new: str) -> list[Module]:
    renamed = []
    for module in modules:
        if module.target.name.startswith(old):
            name = new + module.target.name.removeprefix(old)
            target = parse_target(name, literal=not name.startswith("text_encoder"))
            module = module.renamed(target._replace(dotted=module.target.dotted))
        renamed.append(module)
    return renamed


def _segment_starts(name: str, separator: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer(separator, name))]
