"""A run's whole state in one safetensors file, which a rename replaces all at once."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, StateError, UnsupportedError
from budwood.io import open_tensors, save
from budwood.io.text import parse_json
from budwood.lora.formats.containers import CHECKPOINT_FORMAT
from budwood.training.data.config import flag

VERSION = 2  # added the tokens to the identity, and the last three fields of the state

Arrays: TypeAlias = Mapping[str, NDArray[np.float32]]

_AGAIN = "remove it, or start again with --overwrite"
_FINGERPRINTED = {
    "data": "training data",
    "valid": "validation data",
    "tokens": "tokens (the chat template, or how rows are rendered, has changed)",
    "model": "model",
    "adapter": "--adapter",
    "teacher": "--teacher",
    "reference": "--reference",
    "targets": "target modules",
    "labels": "labels",
}


@dataclass
class RunState:
    """Where a run stands. With the settings, `step` gives the schedule's place and every random number."""

    step: int = 0
    updates: int = 0  # the optimiser's count; a step with no usable row makes none
    epoch: int = 0
    row: int = 0  # the next one, in this epoch's order
    validated_step: int | None = None
    valid_loss: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    initial_loss: float | None = None  # on the validation rows, at step 0
    date: str | None = None  # which the chat template prints
    fitted_steps: int | None = None  # what `max_minutes` chose


def write_checkpoint(path: Path, state: RunState, identity: Mapping[str, Any], arrays: Arrays) -> None:
    """Save the arrays, the state, and the identity: everything else that decides the result."""
    metadata = {
        "format": CHECKPOINT_FORMAT,
        "version": str(VERSION),
        "state": json.dumps(dataclasses.asdict(state)),
        "identity": json.dumps(identity, sort_keys=True),
    }
    save(dict(arrays), path, metadata | {"sha256": _digest(metadata["state"], arrays)})


class Checkpoint:
    """A checkpoint file, opened and checked but for its arrays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = open_tensors(path)
        except FormatError as error:
            raise FormatError(f"{error}. The run cannot be resumed from it: {_AGAIN}") from None
        metadata = self._file.metadata
        if metadata.get("format") != CHECKPOINT_FORMAT:
            raise FormatError(f"{path} is not a Budwood checkpoint; {_AGAIN}")
        if metadata.get("version") not in ("1", str(VERSION)):
            raise UnsupportedError(
                f"{path} has format version {metadata.get('version')!r:.20}, and this Budwood reads up to "
                f"{VERSION}; resume with the Budwood that wrote it, or start again with --overwrite"
            )
        self.version = int(metadata["version"])
        try:
            self.state = RunState(**parse_json(metadata["state"], "its state"))
            self.identity: dict[str, Any] = dict(parse_json(metadata["identity"], "its identity"))
        except (KeyError, TypeError, ValueError):
            raise FormatError(f"{path} is damaged: its header is incomplete; {_AGAIN}") from None
        self.identity.setdefault("objective", "sft")  # once the only one

    def require_same(self, identity: Mapping[str, Any]) -> None:
        """Refuse to go on as another run."""
        changes = [
            f"other {_FINGERPRINTED[name]}"
            if name in _FINGERPRINTED
            else f"{flag(name)} {_spell(self.identity.get(name))} (now {_spell(value)})"
            for name, value in identity.items()
            if self.identity.get(name) != value
        ]
        if len(changes) > 1:  # another setting explains the tokens
            changes = [change for change in changes if not change.startswith("other tokens")]
        if changes:
            raise StateError(
                f"cannot resume: {self._path} was made with {', '.join(changes)}. Use the same data and "
                "settings, add --allow-changes to go on with the new ones, or name another --out"
            )

    def read_into(self, arrays: Arrays) -> None:
        """Overwrite the arrays with those that were saved."""
        saved = {name: entry.shape for name, entry in self._file.entries.items()}
        if saved != {name: array.shape for name, array in arrays.items()}:
            raise StateError(
                f"cannot resume: {self._path} trains other parameters; the model's shape, --full, --rank, "
                "--dora, --target-modules and --layers cannot change within a run"
            )
        for name, array in arrays.items():
            array[...] = self._file.raw(name)
            self._file.release(name)
        if _digest(self._file.metadata["state"], arrays) != self._file.metadata.get("sha256"):
            raise FormatError(f"{self._path} is damaged: its content does not match its hash; {_AGAIN}")


def _digest(state: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(state.encode(errors="replace"))
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()


def _spell(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value).removesuffix(".0")
