"""What commands are declared with: kinds of option, groups of options, and the layout of their help."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]
Values = dict[str, Any]

flag = functools.partial(click.option, is_flag=True)
repeated = functools.partial(click.option, multiple=True)
count = functools.partial(click.option, type=click.IntRange(min=1))
path_option = functools.partial(click.option, type=click.Path(path_type=Path))


def choice(name: str, values: list[str], **settings: Any) -> Decorator:
    """An option that takes one of `values`."""
    return click.option(name, type=click.Choice(values), **settings)


def switch(name: str, help: str, default: bool | None = True) -> Decorator:
    """A flag --NAME with its opposite, --no-NAME."""
    return click.option(f"{name}/--no-{name[2:]}", default=default, help=help)


class OptionGroup:
    """A decorator that adds options, or groups of them, to a command, which gets `make(**values)` as `name`.

    A repeatable option's value is a list, or None if it was not given.
    """

    def __init__(self, name: str, heading: str, *members: Decorator, make: Callable[..., Any] = dict) -> None:
        self.name, self.heading, self.members, self.make = name, heading, members, make

    def __call__(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wrap a command's function."""
        keys = list(map(_parameter_name, self.members))

        @functools.wraps(function)
        def call(**values: Any) -> None:
            given = {key: values.pop(key) for key in keys}
            own = {key: (list(x) or None) if isinstance(x, tuple) else x for key, x in given.items()}
            function(**values, **{self.name: self.make(**own)})

        vars(call)["headings"] = getattr(function, "headings", {}) | dict.fromkeys(keys, self.heading)
        return functools.reduce(lambda inner, member: member(inner), reversed(self.members), call)


def _parameter_name(member: Decorator) -> str:
    return member.name if isinstance(member, OptionGroup) else member(click.Command(None)).params[0].name


class Command(click.Command):
    """A command whose help lists its own options first, then each group's under its heading."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        text = inspect.cleandoc(self.help or "")
        self.short_help = " ".join(text.partition("\n\n")[0].split())  # or it is cut at the terminal's width
        self.help = text.replace("\nExample:", "\n\b\nExample:")  # kept on one line, to be copied

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the sections."""
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(headings.get(parameter.name, "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


class Group(click.Group, Command):
    """Commands that are listed in the order of their declaration."""

    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Their names."""
        return list(self.commands)


subcommand = functools.partial(click.command, cls=Command)
