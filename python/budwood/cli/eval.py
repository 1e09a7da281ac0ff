"""`budwood eval`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from budwood.cli import options
from budwood.cli.data_options import Rows


def command(
    context: typer.Context,
    model: options.Model,
    data: Annotated[Path, Option(help="A file of rows, or a folder with a test or valid file.")],
    adapter: Annotated[str | None, Option(help="A PEFT adapter to apply.")] = None,
    split: Annotated[
        Literal["train", "valid", "test"] | None,
        Option(help="Which of a folder's files to use.  [default: test, or else valid]"),
    ] = None,
    exact_match: Annotated[
        bool, Option("--exact-match", help="Also generate each last reply, and compare it with the row's.")
    ] = False,
    *,
    rows: Rows,
    compute: options.Compute,
    as_json: options.Json = False,
) -> None:
    """Measure a model's loss and perplexity on rows, read and masked as `finetune` does.

    \b
    Example: budwood eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --data test.jsonl
    """
    from budwood import training

    result = training.evaluate(**{name: value for name, value in context.params.items() if name != "as_json"})
    if result.is_first_rank:
        print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)
