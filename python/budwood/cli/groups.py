"""Option groups: options that several commands share, which each takes as one parameter."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

from typer.core import TyperCommand

_WORDY_TYPE = re.compile(r"<list\[(\w+)\]>|<(\w+) range>")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it: each parameter that is a dataclass becomes an option for each field."""

    @functools.wraps(command)
    def call(**values: Any) -> None:
        _call(command, values)

    options = list(_options(command, heading=None))
    call.__signature__ = inspect.Signature([option for option, _ in options])  # type: ignore[attr-defined]
    call.headings = {option.name: heading for option, heading in options}  # type: ignore[attr-defined]
    call.__annotations__ = {option.name: option.annotation for option, _ in options}
    return call


def _options(owner: Any, heading: str | None) -> Iterator[tuple[inspect.Parameter, str | None]]:
    """Each option, with the first sentence of its group's docstring."""
    for parameter in inspect.signature(owner).parameters.values():
        if is_dataclass(group := parameter.annotation):
            yield from _options(group, (group.__doc__ or "").partition(".")[0])
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY), heading


def _call(owner: Any, values: dict[str, Any]) -> Any:
    """Call a command, or make a group, with the values of its options."""
    arguments = {
        name: _call(parameter.annotation, values) if is_dataclass(parameter.annotation) else values[name]
        for name, parameter in inspect.signature(owner).parameters.items()
    }
    return owner(**arguments)


class GroupedCommand(TyperCommand):
    """A command whose help lists its own options first, then each group's under its heading."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the sections."""
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = "Arguments" if parameter.param_type_name == "argument" else "Options"
                section = sections.setdefault(headings.get(parameter.name) or own, [])
                section.append((_WORDY_TYPE.sub(r"<\1\2>", record[0]), record[1]))
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
