"""`budwood batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from budwood.cli import options, serving_options
from budwood.errors import InvalidArgumentError


def command(
    model: options.Model,
    input: Annotated[str, Option(help="A table whose rows have `prompt` or `messages`, and any settings.")],
    output: Annotated[Path, options.out("Gets a line for each row. An unfinished file is continued.")],
    prompt_column: Annotated[str | None, Option(help="The column of messages to the model.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A PEFT adapter for rows to choose; may be repeated. One with no name is their default.",
        ),
    ] = None,
    keep: Annotated[list[str] | None, Option(help="A field to copy to the output; may be repeated.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard what the output holds.")] = False,
    seed: Annotated[int, Option(help="Gives a seed to each row that has none.")] = 0,
    strict: Annotated[bool, Option("--strict", help="End with status 1 if any row has an error.")] = False,
    format: options.Format = "auto",
    reply_format: serving_options.ReplyFormat = None,
    max_running: serving_options.MaxRunning = 64,
    *,
    generation: options.Generation,
) -> None:
    """Answer every row of a file, in order. Run it again to resume, or under mpiexec to share the rows.

    A row's own settings win over the options.

    Example: budwood batch --model HuggingFaceTB/SmolLM2-135M-Instruct --input rows.jsonl --output out.jsonl
    """
    from budwood.io.atomic import protect_inputs
    from budwood.server import run_batch

    adapters = serving_options.named_adapters(adapter)
    unnamed = [name for name, text in zip(adapters, adapter or (), strict=True) if "=" not in text]
    if len(unnamed) > 1:
        raise InvalidArgumentError("only one adapter can be the default; give the others as NAME=PATH")
    protect_inputs(output, generation.output.files)
    try:
        summary = run_batch(
            model,
            input,
            output,
            generation.config(seed or None),
            adapters=adapters,
            adapter=unnamed[0] if unnamed else None,
            keep=keep or (),
            overwrite=overwrite,
            progress=True,
            format=format,
            prompt_column=prompt_column,
            reply_format=reply_format,
            **generation.settings(max_running=max_running),
        )
    except KeyboardInterrupt:
        print("stopped; run the same command again, without --overwrite, to go on", file=sys.stderr)
        raise Exit(130) from None
    if strict and summary.errors:
        raise Exit(1)
