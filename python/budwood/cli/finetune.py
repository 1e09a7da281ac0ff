"""`budwood finetune`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from budwood.cli import options
from budwood.cli.data_options import Objective, Rows
from budwood.cli.training_options import Resources, Samples, Saving, Steps, Trained
from budwood.errors import InvalidArgumentError


def command(
    context: typer.Context,
    model: options.Model,
    data: Annotated[
        str, Option(help="A file of rows, or a folder or hub data set with train and valid files.")
    ],
    out: Annotated[Path | None, options.out("The folder for the result, metrics and checkpoint.")] = None,
    valid: Annotated[str | None, Option(help="A file of validation rows.")] = None,
    valid_fraction: Annotated[
        float | None, Option(help="The share of the rows to hold out for validation.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data, show a row and its loss tokens, and stop.")
    ] = False,
    *,
    length: Steps,
    trained: Trained,
    rows: Rows,
    prompting: options.Prompting,
    goal: Objective,
    samples: Samples,
    saving: Saving,
    compute: options.Compute,
    resources: Resources,
) -> None:
    """Train a LoRA adapter, or a whole model, on your own data.

    Rows hold `text`, `prompt` and `completion`, `messages`, ShareGPT's `conversations` or Alpaca's
    `instruction` and `output`, in JSONL, JSON, CSV, TSV, Parquet or plain text. Under --objective dpo
    they hold `prompt`, `chosen` and `rejected`; grpo and distill need only prompts. Under mpiexec, the ranks
    share each batch.

    Example: budwood finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data rows.jsonl --out adapter
    """
    from budwood import training

    own = ("model", "data", "out", "valid", "dry_run")
    settings: dict[str, Any] = {name: value for name, value in context.params.items() if name not in own}
    settings["target_modules"] = ",".join(trained.target_modules or ()) or None
    settings |= prompting.settings() | goal.settings()
    if dry_run:
        print(training.preview_data(model, data, valid=valid, **settings))
        return
    if out is None:
        raise InvalidArgumentError(
            "name a folder for the result with --out, or look at the data with --dry-run"
        )
    result = training.finetune(model, data, out, valid=valid, **settings)
    if result.is_first_rank:
        print(result)
