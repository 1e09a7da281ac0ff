"""Setting up a batch job: its model, its settings, its input, and the output that it continues."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from budwood.errors import FormatError, InvalidArgumentError
from budwood.generation import LLM, GenerateConfig, SchedulerLimits
from budwood.generation.config import with_defaults
from budwood.generation.engine.runner import KVFormat
from budwood.io.atomic import protect_inputs
from budwood.io.companions import PROMPT_FILE
from budwood.io.paths import StrPath, as_path
from budwood.io.tables import Table, find_column, find_data
from budwood.io.tables.table import FormatName
from budwood.models import Tokenizer
from budwood.models.loading.weights import WeightFormat
from budwood.mpi import join_ranks
from budwood.progress import show_progress
from budwood.server.batch.coordinator import BatchSummary, Coordinator, run_rounds
from budwood.server.batch.fingerprint import changes_since_first_release, job_digest, model_files, renewed
from budwood.server.batch.output import open_output
from budwood.server.batch.rows import FIELDS, LABELS, RowDefaults, makes_turns, prompt_columns
from budwood.server.batch.source import SPLITS, open_table, read_rows
from budwood.server.batch.worker import Worker
from budwood.server.model import ServedModel

_UNWRITABLE_SETTINGS = ("logits_processors", "prompt_logprobs", "prompt_logits")


def run_batch(
    model: StrPath,
    input: StrPath,
    output: StrPath,
    config: GenerateConfig | None = None,
    *,
    adapters: Mapping[str, StrPath] | None = None,
    adapter: str | None = None,
    keep: Sequence[str] = (),
    overwrite: bool = False,
    weights: WeightFormat = "auto",
    kv: KVFormat = "f16",
    draft: StrPath | None = None,
    threads: int | None = None,
    limits: SchedulerLimits | None = None,
    progress: bool = False,
    format: FormatName = "auto",
    prompt_column: str | None = None,
    **options: Any,
) -> BatchSummary:
    """Answer each row of a table, in order, going on from whatever the output holds already.

    Under `mpiexec` every rank calls this, and the output is the same, byte for byte.

    Args:
        model: A Hugging Face model's name, or its folder.
        input: Rows with `prompt` or `messages`, and any settings of their own, in any format of `finetune`'s.
        output: Gets a line for each row: its answer, or its error.
        config: Settings for the rows that leave them out. Its seed is the source of the rows' seeds.
        adapters: PEFT folders, by the names that rows use.
        adapter: The name of the adapter for rows that name none.
        keep: Fields of the rows to copy to the output, under `kept`.
        overwrite: Discard what the output holds.
        progress: Report on stderr.
        format: The input's; by default it is told from its name and its first lines.
        prompt_column: The column that holds each row's message to the model.
        weights, kv, draft, threads, limits, options: Those of `LLM`, such as `system` and `compute`.
    """
    target, adapters = as_path(output), dict(adapters or {})
    config = with_defaults(config, None)
    for name in _UNWRITABLE_SETTINGS:
        if getattr(config, name) is not None:
            raise InvalidArgumentError(f"a batch job cannot use {name}; call LLM.generate instead")
    defaults = RowDefaults(config, adapter, (keep,) if isinstance(keep, str) else tuple(keep), prompt_column)
    limits = dataclasses.replace(limits or SchedulerLimits(), max_queued=sys.maxsize)
    with join_ranks() as ranks, contextlib.ExitStack() as stack:
        if ranks.is_first:
            protect_inputs(target, find_data(input, *SPLITS))
        options |= {"weights": weights, "kv": kv, "draft": draft, "threads": ranks.threads(threads)}
        llm = LLM(model, adapters=adapters, limits=limits, **options)
        scheduler = llm.scheduler()
        # A mistake in the job's own settings is one error now, not an error in every row.
        scheduler.inputs.make_request([0], config, adapter, stream=False)
        served = ServedModel(llm, str(model), scheduler, config)

        layouts = [
            prompt_columns(llm.tokenizer_for(name).templates.format, prompt_column)
            for name in (adapter, *adapters)
        ]
        layouts = [*filter(None, layouts), *([] if prompt_column else (["prompt"], ["messages"]))]
        digest, coordinator, columns = "", None, []
        if ranks.is_first:
            table = open_table(input, format, layouts)
            rows, columns = read_rows(table), _check_columns(table, layouts, defaults.keep)
            files = model_files(llm, adapters)
            protect_inputs(target, files.values())
            chosen = options | {"prompt_column": prompt_column, "header": table.header}
            first_digest = job_digest(files, chosen, served.max_length, defaults)
            changes = changes_since_first_release(llm, scheduler.inputs.defaults, defaults)
            digest = renewed(first_digest) if changes else first_digest
            written = stack.enter_context(open_output(target, overwrite))
            if written.resume({digest, first_digest}, rows) - {digest} and written.rows < len(table):
                message = f"version 0.1.0 began this job, and the rest may come out differently: {changes[0]}"
                warnings.warn(message, stacklevel=2)
            if not prompt_column:
                _warn_of_bare_prompts(table, llm.tokenizer_for(adapter))
            display = stack.enter_context(show_progress(progress))
            coordinator = Coordinator(rows, len(table), written, limits.max_running * ranks.size, display)
        return run_rounds(ranks, Worker(served, defaults, *ranks.broadcast((digest, columns))), coordinator)


def _warn_of_bare_prompts(table: Table, tokenizer: Tokenizer) -> None:
    """A `prompt` is a user's message in training, but here a text to continue."""
    format = tokenizer.templates.format
    was_tuned_to_chat = format.chat_template and (tokenizer.folder / PROMPT_FILE).is_file()
    with contextlib.suppress(FormatError):
        if was_tuned_to_chat and not makes_turns(format) and isinstance(row := table[0].value(), dict):
            wanted = format.columns.get("prompt")
            is_turn = (wanted and find_column(row, wanted)) or row.get("system")
            if find_column(row, "prompt") and not is_turn:
                warnings.warn(
                    "each `prompt` is continued as plain text, without the chat template that the model "
                    "was tuned with; --prompt-column prompt makes it a user's message",
                    stacklevel=3,
                )


def _check_columns(table: Table, layouts: list[list[str]], keep: Sequence[str]) -> list[str]:
    """The table's spellings of the columns that make messages. It warns of those that nothing reads."""
    wanted = [column for layout in layouts for column in layout if column != "messages"]
    header = table.header or []
    known = (*FIELDS, *LABELS, *wanted, *keep)
    if unused := [name for name in header if name and not find_column(known, name)]:
        message = f"{table.path}: not used: {', '.join(f'{name!r:.40}' for name in unused[:8])}"
        warnings.warn(f"{message}; --keep copies a column to the output", stacklevel=3)
    return [find_column(header, column) or column for column in wanted if column != "prompt"]
