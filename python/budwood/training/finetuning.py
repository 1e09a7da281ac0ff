"""`finetune`: from a model, data and settings to a folder with the result."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any

from budwood.errors import StateError
from budwood.io.paths import StrPath, as_path
from budwood.mpi import Ranks, join_ranks
from budwood.progress import ProgressDisplay, show_progress
from budwood.tensors.threads import thread_limit
from budwood.terminal import printable
from budwood.training.artifacts.checkpoint import Checkpoint, RunState
from budwood.training.artifacts.folder import RunFolder
from budwood.training.artifacts.metrics import Record
from budwood.training.artifacts.plot import plot_losses, will_plot
from budwood.training.artifacts.version1 import upgrade_identity
from budwood.training.config import FinetuneConfig
from budwood.training.data.corpus import warn_of
from budwood.training.data.sources import Data
from budwood.training.loop.run import Run
from budwood.training.loop.signals import raise_for
from budwood.training.objectives import OBJECTIVES
from budwood.training.objectives.sft import SupervisedTuning


@dataclass(frozen=True)
class FinetuneResult:
    """How a call to `finetune` ended.

    Attributes:
        path: The folder that was written.
        steps: The steps done so far, resumed ones included.
        finished: False if `stop_after` came first; then the result is that of the last step done.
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
        path = printable(str(self.path))
        if not self.finished:
            saved = f"with its weights and a checkpoint in {path}"
            return f"Stopped after step {self.steps}, {saved}; go on with --resume"
        seconds = sum(record.get("seconds", 0) for record in self.metrics)
        tokens = sum(record.get("tokens", 0) for record in self.metrics)
        lines = [
            f"Trained {self.steps:,} steps" + (f" at {tokens / seconds:,.0f} tokens/s" if seconds else "")
        ]
        if self.valid_loss is not None:
            best = f" (least: {self.best_loss:.4f} at step {self.best_step})" * (self.best_step != self.steps)
            lines.append(f"Validation loss {self.valid_loss:.4f}{best}")
        return "\n".join([*lines, f"Saved in {path}"])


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

    Ctrl-C and SIGTERM save the weights and a checkpoint, and then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        model: A Hugging Face model's name, or its folder. An adapter's is trained further.
        data: A file, a list of rows, or a folder or hub data set with train and valid files.
        out: The folder for the result, its metrics and its checkpoint.
        valid: Validation rows, in place of any in `data`'s folder.
        config: The settings; keywords, which are the fields of `FinetuneConfig`, are laid over it.
        progress: Report on stderr.
    """
    config = FinetuneConfig.from_keywords(config, settings)
    folder = RunFolder(as_path(out), config)
    with join_ranks() as ranks, thread_limit(ranks.threads(config.threads)), ExitStack() as held:
        report = held.enter_context(show_progress(progress and ranks.is_first))
        plotting = ranks.is_first and will_plot(config.plot)
        run = _prepare(model, data, valid, config, folder, ranks, report, held)
        with run.stop:
            signal = run.train()
            ranks.barrier()  # no rank may leave while the first still writes
        state = run.state
        finished = state.step == run.total and not signal
        losses = state.valid_loss, state.best_loss, state.best_step
        result = FinetuneResult(folder.path, state.step, finished, *losses, run.records, ranks.is_first)
        if run.skipped:
            report.say(f"{run.skipped:,} more rows were skipped, having no reply within the length limit")
        headline = run.objective.headline
        del run  # so that the plotting library does not add to the model's memory
        if plotting and result.metrics:
            plot_losses(result.metrics, folder.plot, state.initial_loss, headline)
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
    progress: ProgressDisplay,
    held: ExitStack,
) -> Run:
    """Check all that can be checked, cheapest first. Nothing is written or removed until all has passed."""
    began = time.perf_counter()
    state = ranks.broadcast(_starting_state(folder, config) if ranks.is_first else RunState())
    objective = OBJECTIVES[config.objective](name, config, datetime.fromisoformat(state.date or ""), ranks)
    start = objective.start and (objective.start.folder or objective.start.path)
    inputs = [objective.folder, *_paths_among(start), *filter(Path.is_file, _paths_among(data, valid))]
    for second in objective.second_models:
        inputs += [second.folder, *_paths_among(second.adapter and second.adapter.folder)]
    if ranks.is_first:
        folder.check(inputs)
    train, validation = objective.open_corpora(data, valid)
    for label, corpus in (("train", train), ("valid", validation)):
        if corpus:
            progress.say(f"{label}: {corpus.survey}")
    if ranks.is_first:
        warn_of(train, validation)
    objective.load(config.weights)
    objective.make_trainable()
    run = Run(objective, train, validation, folder, progress, state)
    if any(theirs != run.identity for theirs in ranks.all_gather(run.identity)):
        raise StateError("the ranks have different data, models or settings; give each the same")
    checkpoint = None
    if ranks.is_first:
        held.enter_context(folder.locked())
        folder.check(inputs)  # another run may have come and gone meanwhile
        if config.overwrite:
            folder.clear()
        elif config.resume and folder.checkpoint.exists():
            checkpoint = Checkpoint(folder.checkpoint)
            if checkpoint.version == 1 and isinstance(objective, SupervisedTuning):
                upgrade_identity(checkpoint.identity, run.identity, objective, train, validation)
            if not config.allow_changes:
                checkpoint.require_same(run.identity)
        elif config.resume:
            progress.say(f"{folder.path} has no checkpoint yet; starting from the beginning")
    objective.before_training([train, *filter(None, [validation])], progress)
    run.restore(checkpoint)
    if config.max_minutes and not run.state.fitted_steps and not run.state.step:
        run.fit_to_time(60 * config.max_minutes - (time.perf_counter() - began))
    across = f" on {ranks.size} ranks" if ranks.size > 1 else ""
    progress.say(f"training {run.trainer.parameter_count:,} parameters for {run.total:,} steps{across}")
    return run


def _starting_state(folder: RunFolder, config: FinetuneConfig) -> RunState:
    """What an earlier start of this run has settled: the date, and the steps that fitted its time."""
    earlier = (
        Checkpoint(folder.checkpoint).state if config.resume and folder.checkpoint.exists() else RunState()
    )
    keeps_length = config.max_minutes or not (config.steps or config.epochs)
    return RunState(
        date=earlier.date or date.today().isoformat(),
        fitted_steps=earlier.fitted_steps if keeps_length else None,
    )


def _paths_among(*inputs: object) -> list[Path]:
    return [as_path(item) for item in inputs if isinstance(item, str | os.PathLike)]
