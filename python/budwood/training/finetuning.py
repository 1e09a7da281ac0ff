"""`finetune`: from a model, data and settings to a folder with the result."""

import dataclasses
import functools
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from budwood.errors import StateError
from budwood.io.hub import find_adapter, find_model
from budwood.io.paths import StrPath, as_path
from budwood.models import load_model
from budwood.models.adapters import load_for_model
from budwood.mpi import Ranks, join_ranks
from budwood.progress import Progress
from budwood.tensors.threads import thread_limit
from budwood.training.adapters import add_adapter, continue_adapter, save_adapter
from budwood.training.artifacts.checkpoint import Checkpoint
from budwood.training.artifacts.metrics import Record
from budwood.training.artifacts.output import RunFolder
from budwood.training.artifacts.plot import plot_losses, will_plot
from budwood.training.config import FinetuneConfig
from budwood.training.data.batching import Steps
from budwood.training.data.corpus import Corpus
from budwood.training.data.inputs import model_fingerprint, open_corpora, paths_among
from budwood.training.data.sources import Data
from budwood.training.loop.run import Run
from budwood.training.loop.schedule import planned_steps
from budwood.training.loop.signals import StopRequests, raise_for

# The settings that decide the result and need no normalising; see `_identity` for the rest.
_DECISIVE = (
    *("full", "weights", "dropout", "chat_template", "batch_size", "accumulate"),
    *("schedule", "warmup", "weight_decay", "clip", "shuffle", "seed", "eval_rows"),
)


@dataclass(frozen=True)
class FinetuneResult:
    """How a call to `finetune` ended.

    Attributes:
        path: The folder that was written.
        steps: The steps done so far, resumed ones included.
        finished: False if `stop_after` came first; then there is a checkpoint, but no result yet.
        valid_loss: The latest validation loss. `best_loss` is the least, reached at `best_step`.
        metrics: The lines of metrics.jsonl, on the first rank.
        is_first_rank: False on the other ranks of an MPI job.
    """

    path: Path
    steps: int
    finished: bool
    valid_loss: float | None
    best_loss: float | None
    best_step: int | None
    metrics: list[Record] = field(repr=False)
    is_first_rank: bool = field(default=True, repr=False)

    def __str__(self) -> str:
        if not self.finished:
            return f"Stopped after step {self.steps}, with a checkpoint in {self.path}; go on with --resume"
        seconds = sum(record.get("seconds", 0) for record in self.metrics)
        tokens = sum(record.get("tokens", 0) for record in self.metrics)
        lines = [
            f"Trained {self.steps:,} steps" + (f" at {tokens / seconds:,.0f} tokens/s" if seconds else "")
        ]
        if self.valid_loss is not None:
            best = f" (least: {self.best_loss:.4f} at step {self.best_step})" * (self.best_step != self.steps)
            lines.append(f"Validation loss {self.valid_loss:.4f}{best}")
        return "\n".join([*lines, f"Saved in {self.path}"])


def finetune(
    model: StrPath,
    data: Data,
    out: StrPath,
    *,
    valid: Data | None = None,
    config: FinetuneConfig | None = None,
    progress: bool = True,
    **settings: Any,
) -> FinetuneResult:
    """Train a LoRA adapter, or with `full=True` a whole model. Under `mpiexec`, the ranks share each batch.

    Ctrl-C and SIGTERM save a checkpoint, and then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        model: A Hugging Face model's name, or its folder.
        data: A file, a list of rows, or a folder with train and valid files.
        out: The folder for the result, its metrics and its checkpoint.
        valid: Validation rows, in place of any in `data`'s folder.
        config: The settings; keywords, which are the fields of `FinetuneConfig`, are laid over it.
        progress: Report on stderr.
    """
    config = FinetuneConfig.from_keywords(config, settings)
    folder = RunFolder(as_path(out), whole_model=config.full)
    with join_ranks() as ranks, thread_limit(ranks.threads(config.threads)), ExitStack() as held:
        report = Progress(progress and ranks.is_first)
        plotting = ranks.is_first and will_plot(config.plot)
        run = _prepare(model, data, valid, config, folder, ranks, report, held)
        with run.stop:
            signal = run.train()
            ranks.barrier()  # no rank may leave while the first still writes
        state = run.state
        finished = state.step == run.total and not signal
        result = FinetuneResult(
            folder.path,
            state.step,
            finished,
            state.valid_loss,
            state.best_loss,
            state.best_step,
            run.records,
            ranks.is_first,
        )
        if run.skipped:
            report.say(f"{run.skipped:,} more rows were skipped, having no reply within the length limit")
        del run  # so that the plotting library does not add to the model's memory
        if plotting and result.metrics and not signal:
            plot_losses(result.metrics, folder.plot)
    if signal:
        report.say(str(result))
        raise_for(signal)
    return result


def _prepare(
    name: StrPath,
    data: Data,
    valid: Data | None,
    config: FinetuneConfig,
    folder: RunFolder,
    ranks: Ranks,
    progress: Progress,
    held: ExitStack,
) -> Run:
    """Check all that can be checked, cheapest first. Nothing is written or removed until all has passed."""
    source = find_model(name)
    start = None if config.adapter is None else find_adapter(config.adapter)
    check_folder = functools.partial(
        folder.check,
        [source, *paths_among(start), *filter(Path.is_file, paths_among(data, valid))],
        resume=config.resume,
        overwrite=config.overwrite,
    )
    if ranks.is_first:
        check_folder()
    changes = None if start is None else load_for_model(start, source)
    train, validation = open_corpora(source, data, valid, config)
    for label, corpus in (("train", train), ("valid", validation)):
        if corpus:
            progress.say(f"{label}: {corpus.survey}")
    steps = Steps(
        train,
        ranks,
        batch_size=config.batch_size,
        accumulate=config.accumulate,
        seed=config.seed if config.shuffle else None,
        share_prefixes=not config.dropout,  # with dropout, each row's prefix has its own mask
    )

    model = load_model(source, config.weights, trainable=config.full)
    model.checkpointing = config.checkpointing
    identity = _identity(config, train, validation, planned_steps(config, steps.per_epoch))
    identity["model"] = model_fingerprint(source, train.renderer.tokenizer)
    if not config.full:
        identity |= continue_adapter(model, config, changes) if changes else add_adapter(model, config)
    if any(theirs != identity for theirs in ranks.all_gather(identity)):
        raise StateError("the ranks have different data, models or settings; give each the same")

    def export(target: Path, step: int, epochs: float) -> None:
        if config.full:
            model.save_pretrained(target)
        else:
            save_adapter(model, target, step, epochs, base=os.fspath(name), config=config, rows=len(train))

    run = Run(model, steps, validation, config, identity, export, folder, ranks, progress, StopRequests())
    checkpoint = None
    if ranks.is_first:
        held.enter_context(folder.locked())
        check_folder()  # another run may have come and gone meanwhile
        if config.overwrite:
            folder.clear()
        elif config.resume and folder.checkpoint.exists():
            checkpoint = Checkpoint(folder.checkpoint)
            if not config.allow_changes:
                checkpoint.require_same(identity)
        elif config.resume:
            progress.say(f"{folder.path} has no checkpoint yet; starting from the beginning")
    run.restore(checkpoint)
    across = f" on {ranks.size} ranks" if ranks.size > 1 else ""
    progress.say(f"training {run.trainer.parameter_count:,} parameters for {run.total:,} steps{across}")
    return run


def _identity(config: FinetuneConfig, train: Corpus, valid: Corpus | None, total: int) -> dict[str, Any]:
    settings = dataclasses.asdict(config)
    # At a constant rate, a longer run passes through the shorter one.
    open_ended = config.schedule == "constant" and not 0 < config.warmup < 1
    return {name: settings[name] for name in _DECISIVE} | {
        "lr": config.peak_lr,
        "max_length": train.renderer.max_length,
        "steps": None if open_ended else total,
        "data": train.source.fingerprint,
        "valid": valid.source.fingerprint if valid else None,
    }
