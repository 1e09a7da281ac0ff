"""`budwood eval`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from budwood.cli import options
from budwood.cli.data_options import Objective, Rows


def command(
    context: typer.Context,
    model: options.Model,
    data: Annotated[
        str, Option(help="A file of rows, or a folder or hub data set with a test or valid file.")
    ],
    adapter: options.Adapter = None,
    split: Annotated[
        Literal["train", "valid", "test"] | None,
        Option(help="Which of a folder's files to use.  [default: test, or else valid]"),
    ] = None,
    exact_match: Annotated[
        bool, Option("--exact-match", help="Also generate each last reply, and compare it with the row's.")
    ] = False,
    predictions: Annotated[
        Path | None, Option(help="Write each row with its answer to this CSV, TSV or JSON Lines file.")
    ] = None,
    compare_base: Annotated[
        bool, Option("--compare-base", help="Also measure the model without its adapter.")
    ] = False,
    max_rows: Annotated[
        int | None, Option(min=1, help="Use only so many rows, spread evenly over the data.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="Most tokens of an answer.  [default: a few more than the rows' replies]"),
    ] = None,
    *,
    rows: Rows,
    goal: Objective,
    prompting: options.Prompting,
    output: options.Output,
    compute: options.Compute,
    as_json: options.Json = False,
) -> None:
    """Measure a model's loss on rows, and if you ask, judge its answers.

    Example: budwood eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --data test.jsonl
    """
    from budwood import training

    settings = {
        name: value for name, value in context.params.items() if name not in ("as_json", "choices_file")
    }
    result = training.evaluate(**settings | prompting.settings() | goal.settings() | output.settings())
    if result.is_first_rank:
        print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)
