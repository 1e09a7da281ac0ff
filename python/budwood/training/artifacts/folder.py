"""The folder that a run writes: what it holds, and what must not be lost from it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from budwood.errors import OverwriteError
from budwood.io.atomic import atomic_folder, lock, remove_path, remove_temporaries, reporting_writes
from budwood.io.companions import COMPANIONS, GENERATION_FILE, PROMPT_FILE, SENTENCE_FILES
from budwood.lora.formats.containers import CONFIG_FILE
from budwood.training.artifacts.card import CARD, is_own_card
from budwood.training.config import FinetuneConfig

# A loader takes a folder for an adapter or a model once one of these is there, so they arrive last.
_CONFIGS = (CONFIG_FILE, "config.json")
_ADAPTER_FILES = (CONFIG_FILE, "adapter_model.*")
_MODEL_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "pytorch_model*")


class RunFolder:
    """The result at the top, beside the logs, checkpoint.safetensors, loss.png and best/."""

    def __init__(self, path: Path, config: FinetuneConfig) -> None:
        self.path = path
        self._config = config
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples.jsonl"
        self.plot = path / "loss.png"
        self.best = path / "best"

    def check(self, inputs: Iterable[Path]) -> None:
        """Refuse to write over an input, or over earlier work unless that was asked for."""
        resume, overwrite = self._config.resume, self._config.overwrite
        if self.path.exists() and not self.path.is_dir():
            raise OverwriteError(f"{self.path} is a file; --out must name a folder")
        at_risk = [path.resolve() for path in self._earlier_work()]
        for source in inputs:
            place = source.resolve()
            if place == self.path.resolve() or any(place.is_relative_to(path) for path in at_risk):
                raise OverwriteError(
                    f"writing in {self.path} would change the input {source}; name another --out"
                )
        if overwrite or (resume and self.checkpoint.exists()):
            return
        if results := self._results():
            go_on = "go on with --resume, " * self.checkpoint.exists()
            if resume:
                raise OverwriteError(
                    f"{self.path} holds a result ({results[0].name}) but no checkpoint to resume from; "
                    "to train it further, give it as --adapter or --model, with another --out"
                )
            raise OverwriteError(
                f"{self.path} already holds a result ({results[0].name}); {go_on}name another --out, "
                "or replace it with --overwrite"
            )
        # A run that was killed before its first checkpoint resumes from the start.
        if not resume and (earlier := self._earlier_work()):
            raise OverwriteError(
                f"{self.path} holds an unfinished run ({earlier[0].name}); go on with --resume, "
                "start again with --overwrite, or name another --out"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        with reporting_writes(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            lock(descriptor, f"another run is writing in {self.path}; name another --out")
            remove_temporaries(self.path)
            yield
        finally:
            os.close(descriptor)

    def clear(self) -> None:
        """Remove earlier work, and nothing else."""
        companions = (
            self._matching(*COMPANIONS, *SENTENCE_FILES, GENERATION_FILE)
            if self._matching(PROMPT_FILE)
            else []
        )
        for path in companions + self._earlier_work():
            remove_path(path)

    def publish_best(self, write: Callable[[Path], None]) -> None:
        """Replace best/ with what `write` puts in an empty folder."""
        with atomic_folder(self.best, overwrite=True) as staging:
            write(staging)
        for replaced in self.path.glob(f".{self.best.name}.*.old"):  # a run was killed in the midst of a swap
            remove_path(replaced)

    def publish_result(self, write: Callable[[Path], None]) -> None:
        """Move what `write` puts in a new folder to the top of this one."""
        # Named as `remove_temporaries` expects, in case this process is killed.
        staging = self.path / f".result.{os.urandom(6).hex()}.tmp"
        try:
            write(staging)
            for path in sorted(staging.iterdir(), key=lambda path: path.name in _CONFIGS):
                if path.name == CARD and not is_own_card(self.path / CARD):
                    continue
                if path.is_dir():
                    remove_path(self.path / path.name)
                path.replace(self.path / path.name)
        finally:
            remove_path(staging)

    def _results(self) -> list[Path]:
        weights = self._matching(*_MODEL_WEIGHTS)
        # With no weights beside it, config.json is the user's own, and an adapter has no need to touch it.
        config = self._matching("config.json") if weights or self._config.full else []
        return [*self._matching(*_ADAPTER_FILES), *config, *weights]

    def _matching(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]

    def _earlier_work(self) -> list[Path]:
        # The checkpoint is last: until it goes, a half-cleared folder still resumes as the earlier run.
        own = (self.best, self.plot, *[self.samples] * self._config.samples, self.metrics, self.checkpoint)
        return self._results() + [
            path for path in own if path.is_dir() or (path.exists() and path.stat().st_size)
        ]
