"""`budwood eval`."""

import json
from typing import Any

from click import option

from budwood.cli import data_options, options
from budwood.cli.declaring import Values, choice, count, flag, path_option, subcommand


@subcommand("eval")
@options.model
@option(
    "--data", required=True, help="A file of rows, or a folder or hub data set with a test or valid file."
)
@options.adapter
@choice(
    "--split",
    ["train", "valid", "test"],
    help="Which of a folder's files to use.  [default: test, or else valid]",
)
@flag("--exact-match", help="Also generate each last reply, and compare it with the row's.")
@path_option("--predictions", help="Write each row with its answer to this CSV, TSV or JSON Lines file.")
@flag("--compare-base", help="Also measure the model without its adapter.")
@count("--max-rows", help="Use only so many rows, spread evenly over the data.")
@count("--max-tokens", help="Most tokens of an answer.  [default: a few more than the rows' replies]")
@data_options.rows
@data_options.objective
@options.prompting
@options.form
@options.compute
@options.as_json
def command(
    rows: Values,
    objective: Values,
    prompting: Values,
    form: Values,
    compute: Values,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure a model's loss on rows, and if you ask, judge its answers.

    Example: budwood eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --data test.jsonl
    """
    from budwood import training

    result = training.evaluate(**settings, **rows, **objective, **prompting, **form, **compute)
    if result.is_first_rank:
        print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)
