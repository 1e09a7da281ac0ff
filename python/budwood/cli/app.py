"""The command table, and the one place where errors become messages."""

import importlib.util
import os
import sys

import typer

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


@app.callback()
def _group() -> None:
    pass


for _name in ("generate", "chat", "finetune", "eval", "serve", "batch", "bench", "info", "lora"):
    if importlib.util.find_spec(f"budwood.cli.{_name}"):
        _command = importlib.import_module(f"budwood.cli.{_name}").command
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, name=_name)
        else:
            app.command(_name)(_command)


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
