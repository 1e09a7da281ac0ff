"""The training loop: steps, with validation, checkpoints and metrics between them."""

import dataclasses
import math
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

from budwood.errors import RewardError, StateError, WriteError, explain_memory
from budwood.progress import ProgressDisplay
from budwood.training.artifacts.card import write_card
from budwood.training.artifacts.checkpoint import Checkpoint, RunState, write_checkpoint
from budwood.training.artifacts.folder import RunFolder
from budwood.training.artifacts.identity import run_identity
from budwood.training.artifacts.metrics import MetricsLog, Record
from budwood.training.data.corpus import Corpus
from budwood.training.data.steps import Steps
from budwood.training.loop.schedule import learning_rate, planned_steps
from budwood.training.loop.signals import StopRequests
from budwood.training.loop.totals import Totals, measure
from budwood.training.loop.trainer import Trainer
from budwood.training.objectives import Objective

_TRIAL_SECONDS = 6  # spent timing steps, or a thirtieth of the time if that is less
_VALIDATION_STATE = ("validated_step", "valid_loss", "best_step", "best_loss", "initial_loss")
_TIME_MARGIN = 1.05  # for updates, checkpoints and noise
_LESS_MEMORY = "try --checkpointing, --weights int8, or a lower --max-length or --batch-size"


class Run:
    """A run on one rank. Every rank keeps the same state and makes the same choices; the first writes.

    Attributes:
        identity: What decides the result, which a resumed run must share.
        total: The step at which the run ends.
    """

    def __init__(
        self,
        objective: Objective[Any],
        train: Corpus[Any],
        valid: Corpus[Any] | None,
        folder: RunFolder,
        progress: ProgressDisplay,
        state: RunState,
    ) -> None:
        self.objective = objective
        self.config = config = objective.config
        self.valid = valid
        self.folder = folder
        self.ranks = objective.ranks
        self.progress = progress
        self.stop = StopRequests()
        self.state = state
        seed = config.seed if config.shuffle else None
        self.steps = Steps(
            train, self.ranks, config.rows_per_batch, config.accumulate, seed, objective.share_prefixes
        )
        self.trainer = Trainer(objective, self.stop)
        self.total = state.fitted_steps or planned_steps(config, len(train))
        self.identity = run_identity(objective, train, valid, self.total)
        self.skipped = 0  # rows found empty only when their turn came
        self._saved_step: int | None = None
        self._metrics: MetricsLog | None = None
        self._samples: MetricsLog | None = None

    @property
    def records(self) -> list[Record]:
        """The lines of metrics.jsonl; only the first rank has them."""
        return self._metrics.records if self._metrics else []

    def fit_to_time(self, seconds: float) -> None:
        """Shorten the run to about so long. The steps that it times change nothing."""
        deadline = time.perf_counter() + seconds
        self._validate_at_start()
        validation = time.perf_counter() - deadline + seconds
        trial: list[float] = []
        while len(trial) < 2 or self.ranks.broadcast(sum(trial) < min(_TRIAL_SECONDS, seconds / 30)):
            started = time.perf_counter()
            self.trainer.accumulate(self.steps[len(trial)], len(trial) + 1)
            trial.append(time.perf_counter() - started)
        step = statistics.fmean(trial[1:]) * _TIME_MARGIN + validation / (self.config.eval_every or math.inf)
        fitting = self.ranks.broadcast(int((deadline - time.perf_counter() - validation) / step))
        self.total = self.state.fitted_steps = max(1, min(self.total, fitting))
        self.identity = run_identity(self.objective, self.steps.corpus, self.valid, self.total)
        self.progress.say(f"{self.total:,} steps fit the time; --steps {self.total} repeats this run")

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Take up the first rank's checkpoint, if it has one. The others need not see its file."""
        saved = self.ranks.broadcast((checkpoint.state, checkpoint.identity) if checkpoint else None)
        if saved is None:
            return
        state, identity = saved
        self.state = dataclasses.replace(state, date=self.state.date, fitted_steps=self.state.fitted_steps)
        arrays = self.trainer.arrays(self.state.updates)
        if checkpoint:
            checkpoint.read_into(arrays)
        for array in arrays.values():
            self.ranks.broadcast_array(array)
        self._saved_step = self.state.step
        # What follows matters only where --allow-changes has let something differ.
        changed = {name for name in self.identity if identity.get(name) != self.identity[name]}
        if "data" in changed:
            self.state.epoch = self.state.row = 0
        if changed & {"valid", "eval_rows", "max_length"}:
            for name in _VALIDATION_STATE:
                setattr(self.state, name, None)
        if self.config.steps is None and not self.state.fitted_steps:
            self.total += self.state.step - self._next_index()
        if self.total < self.state.step:
            raise StateError(
                f"cannot resume: the run is at step {self.state.step}, and these settings end at step "
                f"{self.total}; raise --steps or --epochs"
            )
        self.progress.say(f"resuming after step {self.state.step} of {self.total}")

    def train(self) -> int:
        """Train until the end, `stop_after` or a signal, and save. Returns the signal's number, or 0."""
        try:
            if self.ranks.is_first:
                self._metrics = MetricsLog(self.folder.metrics, self.state.step)
                if self.config.samples:
                    self._samples = MetricsLog(self.folder.samples, self.state.step)
            if self.state.fitted_steps and self._saved_step is None:
                self._save()  # or a run that is killed early would choose its steps anew
            with explain_memory("training", _LESS_MEMORY):
                signal = self._loop(min(self.total, self.config.stop_after or self.total))
            self._save()
            if self.ranks.is_first and self.state.step:
                self.folder.publish_result(self._write_weights)
        except WriteError as error:
            raise WriteError(f"{error}. {self._what_is_left()}; go on with --resume") from error
        except RewardError as error:
            if not self.state.step:
                raise
            self._save()  # the step that failed has changed nothing
            self.ranks.barrier()
            advice = f"{self._what_is_left()}; mend the reward, and go on with --resume"
            raise RewardError(f"{error}. {advice}") from error.__cause__
        return signal

    def _loop(self, last: int) -> int:
        state, first = self.state, self._next_index()
        if signal := self._validate_at_start() or self._validate_if_due():
            return signal
        indices = range(first, first + last - state.step)
        self.progress("step", state.step, self.total)
        with closing(self.steps.prefetch(indices, self.config.workers)) as shards:
            for index in indices:
                started = time.perf_counter()
                totals = self.trainer.accumulate(next(shards), state.step + 1)
                if totals.signal:
                    return totals.signal
                norm = self.trainer.normalize(totals.count) if totals.count else 0.0
                if not math.isfinite(totals.loss + norm):
                    self._diverge("gradient" if math.isfinite(totals.loss) else "loss", state.step + 1)
                seconds = time.perf_counter() - started

                # The last step's checkpoint has waited until its weights were seen to give a finite loss.
                if _due(state.step, self.config.save_every) and state.step != self._saved_step:
                    self._save()

                started = time.perf_counter()
                lr = learning_rate(self.config, state.step, self.total)
                if totals.count:
                    self.trainer.update(lr)
                    state.updates += 1
                state.step += 1
                state.epoch, state.row = self.steps.position(index + 1)
                self.skipped += totals.skipped
                self._report_step(totals, seconds + time.perf_counter() - started, lr, norm)
                if signal := self._validate_if_due():
                    return signal
        # No later step will vouch for the last update.
        unchecked = indices and state.validated_step != last
        if unchecked and not self.trainer.gives_finite_loss(self.steps[indices[-1]]):
            self._diverge("loss after the update", last)
        return 0

    def _report_step(self, totals: Totals, seconds: float, lr: float, norm: float) -> None:
        step, loss = self.state.step, totals.mean_loss
        if self._samples:
            for sample in totals.samples:
                self._samples.append({"step": step} | sample)
        if self._metrics:
            record = {"step": step, "loss": loss, "tokens": totals.tokens, "seconds": seconds}
            record |= {"lr": lr, "grad_norm": norm, "epoch": self._epochs_done()}
            self._metrics.append(record | {k: v for k, v in totals.means().items() if k not in record})
        self.progress("step", step, self.total, tokens=totals.tokens, loss=loss, **self._headline(totals))

    def _next_index(self) -> int:
        return self.steps.index(self.state.epoch, self.state.row)

    def _epochs_done(self) -> float:
        return round(self._next_index() / self.steps.per_epoch, 4)

    def _validate_at_start(self) -> int:
        if self.valid is None or self.state.step or self.state.initial_loss is not None:
            return 0
        totals = measure(self.objective, self.valid, max_rows=self.config.eval_rows, stop=self.stop)
        if not totals.signal and totals.count and math.isfinite(totals.loss):
            self.state.initial_loss = totals.mean_loss
            self._report_validation(totals)
        return totals.signal

    def _validate_if_due(self) -> int:
        state, config = self.state, self.config
        due = _due(state.step, config.eval_every) or state.step == self.total
        if self.valid is None or not due or state.validated_step == state.step:
            return 0
        totals = measure(self.objective, self.valid, max_rows=config.eval_rows, stop=self.stop)
        if totals.signal or (loss := totals.mean_loss) is None:
            return totals.signal  # a resumed run validates again
        if not math.isfinite(loss):
            self._diverge("validation loss", state.step)
        if self._metrics:
            self._metrics.amend({"valid_loss": loss} | {f"valid_{k}": v for k, v in totals.means().items()})
        self._report_validation(totals)
        state.validated_step, state.valid_loss = state.step, loss
        if state.best_loss is None or loss < state.best_loss:
            state.best_step, state.best_loss = state.step, loss
            if config.keep_best and self.ranks.is_first:
                self.folder.publish_best(self._write_weights)
        return 0

    def _headline(self, totals: Totals) -> dict[str, float]:
        means = totals.means().items()
        return {name.replace("_", " "): value for name, value in means if name == self.objective.headline}

    def _report_validation(self, totals: Totals) -> None:
        headline = "".join(f", {name} {value:.3f}" for name, value in self._headline(totals).items())
        self.progress.say(f"step {self.state.step}: validation loss {totals.mean_loss:.4f}{headline}")

    def _write_weights(self, folder: Path) -> None:
        facts: dict[str, object] = {
            "optimizer": "AdamW",
            "learning_rate": self.config.peak_lr,
            "schedule": self.config.schedule,
            "steps": self.state.step,
            "epochs": self._epochs_done(),
            "batch_size": self.config.rows_per_step,
            "examples": self.steps.rows,
        }
        self.objective.save(folder, facts)
        format = self.objective.tokenizer.templates.format
        facts |= {
            "objective": self.config.objective,
            "seed": self.config.seed,
            "max_minutes": self.config.max_minutes,
        }
        facts |= {"planned_steps": self.total, "validation_loss": self.state.valid_loss}
        facts |= {"system": format.system, "prompt_template": format.prompt_template}
        write_card(folder, self.objective.name, not self.config.full, facts)

    def _save(self) -> None:
        if not self.trainer.is_finite():
            self._diverge("update", self.state.step)
        if self.ranks.is_first:
            arrays = self.trainer.arrays(self.state.updates)
            write_checkpoint(self.folder.checkpoint, self.state, self.identity, arrays)
        self._saved_step = self.state.step

    def _diverge(self, quantity: str, step: int) -> NoReturn:
        if not self.state.updates:
            raise StateError(
                f"the {quantity} is not finite before any update: the model's weights are damaged"
            )
        hint = "--overwrite" if self._saved_step is None else "--resume --allow-changes"
        raise StateError(
            f"the {quantity} at step {step} is not finite, so training stopped. {self._what_is_left()}; "
            f"try again with a lower --lr and {hint}"
        )

    def _what_is_left(self) -> str:
        if self._saved_step is None:
            return "No checkpoint had been saved"
        return f"The checkpoint of step {self._saved_step} is intact"


def _due(step: int, every: int) -> bool:
    return step > 0 and every > 0 and step % every == 0
