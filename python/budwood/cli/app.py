"""The command table, and the one place where errors become messages."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.exceptions import Exit, NoArgsIsHelpError

from budwood import __version__
from budwood.cli.declaring import Group
from budwood.errors import BudwoodError
from budwood.terminal import printable

_COMMANDS = ("generate", "chat", "embed", "finetune", "eval", "serve", "batch", "export", "quantize", "bench",
             "info", "lora")  # fmt: skip


@contextmanager
def _endings() -> Iterator[None]:
    """Ctrl-C ends in status 130, where Click's is 1, and the words in a usage error stay text."""
    try:
        yield
    except KeyboardInterrupt:
        raise Exit(130) from None
    except click.NoSuchCommand as error:  # Click suggests only among the commands that are loaded
        if error.ctx and error.ctx.parent:
            raise
        raise click.NoSuchCommand(error.command_name, possibilities=_COMMANDS, ctx=error.ctx) from None
    except click.UsageError as error:
        vars(error)["message"] = printable(error.message, multiline=isinstance(error, NoArgsIsHelpError))
        raise


class _LazyGroup(Group):
    """Imports a command, `command` in the module of its name, only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"budwood.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _endings():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _endings():
            return super().invoke(ctx)


@click.group(
    "budwood",
    cls=_LazyGroup,
    context_settings={"show_default": True},
    epilog='Example: budwood generate "What is grafting?" --model HuggingFaceTB/SmolLM2-135M-Instruct',
)
@click.version_option(__version__, message="budwood %(version)s")
def app() -> None:
    """Fine-tune, inspect and serve small language models on an ordinary CPU."""


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main() -> None:
    """Run the command line. A user's mistake ends in a message and status 1, not a traceback."""
    gc.set_threshold(50_000)  # at the default of 700, the imports alone set off hundreds of collections
    # NumPy's idle threads would spin for 2^28 cycles after its import, while the weights are being packed.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    warnings.showwarning = _print_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="budwood")
    except BrokenPipeError:
        # The reader has left; without this, Python's last flush would complain too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BudwoodError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError as error:
        sys.exit(f"error: out of memory ({error or 'size unknown'}); free some, or use smaller inputs")
