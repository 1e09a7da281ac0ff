"""`budwood finetune`."""

from pathlib import Path

from click import option

from budwood.cli import data_options, options, training_options
from budwood.cli.declaring import Values, flag, subcommand
from budwood.errors import InvalidArgumentError


@subcommand("finetune")
@options.model
@option(
    "--data", required=True, help="A file of rows, or a folder or hub data set with train and valid files."
)
@options.out("out", "The folder for the result, metrics and checkpoint.", required=False)
@option("--valid", help="A file of validation rows.")
@option("--valid-fraction", type=float, help="The share of the rows to hold out for validation.")
@flag("--dry-run", help="Check the data, show a row and its loss tokens, and stop.")
@training_options.length
@training_options.trained
@data_options.rows
@options.prompting
@data_options.objective
@training_options.samples
@training_options.saving
@options.compute
@training_options.resources
def command(
    model: str,
    data: str,
    out: Path | None,
    valid: str | None,
    valid_fraction: float | None,
    dry_run: bool,
    **groups: Values,
) -> None:
    """Train a LoRA adapter, or a whole model, on your own data.

    Rows hold `text`, `prompt` and `completion`, `messages`, ShareGPT's `conversations` or Alpaca's
    `instruction` and `output`, in JSONL, JSON, CSV, TSV, Parquet or plain text. Under --objective dpo
    they hold `prompt`, `chosen` and `rejected`; grpo and distill need only prompts. Under mpiexec, the ranks
    share each batch.

    Example: budwood finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data rows.jsonl --out adapter
    """
    from budwood import training

    settings = {name: value for group in groups.values() for name, value in group.items()}
    settings["valid_fraction"] = valid_fraction
    settings["target_modules"] = ",".join(settings["target_modules"] or ()) or None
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
