"""The command table, and the one place where errors become messages."""

import os
import sys

import typer

from budwood.cli import batch, bench, chat, eval, finetune, generate, info, lora, serve
from budwood.cli.groups import with_groups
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

for module in (generate, chat, finetune, eval, serve, batch, bench, info):
    app.command(module.__name__.rpartition(".")[2])(with_groups(module.command))
app.add_typer(lora.command, name="lora")


def main() -> None:
    """Run the command line. A user's mistake ends in a message and status 1, not a traceback."""
    try:
        app(prog_name="budwood")
    except BrokenPipeError:
        # The reader has left; without this, Python's last flush would complain too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BudwoodError, OSError) as error:
        sys.exit(f"error: {printable(str(error), multiline=True)}")
