"""`budwood batch`."""

import sys
from pathlib import Path
from typing import Any

from click import get_current_context, option

from budwood.cli import options, serving_options
from budwood.cli.declaring import flag, repeated, subcommand
from budwood.errors import InvalidArgumentError


@subcommand("batch")
@options.model
@option("--input", required=True, help="A table whose rows have `prompt` or `messages`, and any settings.")
@options.out("output", "Gets a line for each row. An unfinished file is continued.")
@option("--prompt-column", help="The column of messages to the model.")
@repeated(
    "--adapter",
    metavar="[NAME=]PATH",
    help="A PEFT adapter for rows to choose; may be repeated. One with no name is their default.",
)
@repeated("--keep", help="A field to copy to the output; may be repeated.")
@flag("--overwrite", help="Discard what the output holds.")
@option("--seed", default=0, help="Gives a seed to each row that has none.")
@flag("--strict", help="End with status 1 if any row has an error.")
@options.format
@serving_options.reply_format
@serving_options.max_running
@options.generation
def command(
    model: str,
    input: str,
    output: Path,
    adapter: tuple[str, ...],
    seed: int,
    strict: bool,
    max_running: int,
    generation: options.Generation,
    **settings: Any,
) -> None:
    """Answer every row of a file, in order. Run it again to resume, or under mpiexec to share the rows.

    A row's own settings win over the options.

    Example: budwood batch --model HuggingFaceTB/SmolLM2-135M-Instruct --input rows.jsonl --output out.jsonl
    """
    from budwood.io.atomic import protect_inputs
    from budwood.server import run_batch

    adapters = serving_options.named_adapters(adapter)
    unnamed = [name for name, text in zip(adapters, adapter, strict=True) if "=" not in text]
    if len(unnamed) > 1:
        raise InvalidArgumentError("only one adapter can be the default; give the others as NAME=PATH")
    form_files = map(get_current_context().params.get, ("json_schema", "choices_file", "grammar"))
    protect_inputs(output, filter(None, form_files))
    try:
        summary = run_batch(
            model,
            input,
            output,
            generation.config(seed or None),
            adapters=adapters,
            adapter=unnamed[0] if unnamed else None,
            progress=True,
            **settings,
            **generation.settings(max_running=max_running),
        )
    except KeyboardInterrupt:
        print("stopped; run the same command again, without --overwrite, to go on", file=sys.stderr)
        raise
    if strict and summary.errors:
        sys.exit(1)
