"""Option groups: options that several commands share, which each takes as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it: each parameter that is a dataclass becomes an option for each field."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {}
    headings: dict[str, str] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in signature.parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            fields = inspect.signature(groups[name]).parameters
            parameters += fields.values()
            headings |= dict.fromkeys(fields, (groups[name].__doc__ or "").partition(".")[0])
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(*(values.pop(field.name) for field in dataclasses.fields(group)))
        command(**values)

    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    call.__signature__ = signature.replace(parameters=flat)  # type: ignore[attr-defined]
    call.headings = headings  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


class GroupedCommand(TyperCommand):
    """A command whose help lists its own options first, then each group's under its docstring."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the sections."""
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(headings.get(parameter.name, own), []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
