"""The command table, and the one place where errors become messages."""

import gc
import inspect
import io
import os
import sys
import warnings
from typing import Annotated

import typer

from budwood import __version__
from budwood.cli import (
    batch,
    bench,
    chat,
    embed,
    eval,
    export,
    finetune,
    generate,
    info,
    lora,
    quantize,
    serve,
)
from budwood.cli.groups import GroupedCommand, with_groups
from budwood.errors import BudwoodError
from budwood.terminal import printable

app = typer.Typer(
    help="Fine-tune, inspect and serve small language models on an ordinary CPU.",
    epilog='Example: budwood generate "What is grafting?" --model HuggingFaceTB/SmolLM2-135M-Instruct',
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help would double the start-up time
    pretty_exceptions_enable=False,
)

for module in (generate, chat, embed, finetune, eval, serve, batch, export, quantize, bench, info):
    app.command(module.__name__.rpartition(".")[2], cls=GroupedCommand)(with_groups(module.command))
app.add_typer(lora.command, name="lora")
for command in (*app.registered_commands, *lora.command.registered_commands):
    text = inspect.getdoc(command.callback) or ""
    command.short_help = " ".join(text.partition("\n\n")[0].split())  # or it is cut at the terminal's width
    command.help = text.replace("\nExample:", "\n\b\nExample:")  # kept on one line, to be copied
app.registered_groups[0].short_help = lora.command.info.help


def _print_version(asked: bool) -> None:
    if asked:
        print(f"budwood {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main() -> None:
    """Run the command line. A user's mistake ends in a message and status 1, not a traceback."""
    gc.set_threshold(50_000)  # at the default of 700, the imports alone set off hundreds of collections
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
