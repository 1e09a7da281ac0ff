"""What decides a run's result, and must be the same when it resumes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from budwood.io.checkpoint import open_checkpoint
from budwood.models.adapters import adapter_digest
from budwood.models.config import read_config
from budwood.models.tokenizer import Tokenizer
from budwood.training.data.corpus import Corpus
from budwood.training.objectives import Objective

# The settings that need no normalising.
_DECISIVE = (
    *("objective", "full", "weights", "dropout", "chat_template", "batch_size", "accumulate"),
    *("schedule", "weight_decay", "clip", "shuffle", "seed", "eval_rows"),
    *("system", "prompt_template", "chat_template_kwargs", "valid_fraction"),
)
_SAMPLE_BYTES = 4096


def run_identity(
    objective: Objective[Any], train: Corpus[Any], valid: Corpus[Any] | None, total: int
) -> dict[str, Any]:
    """The settings, the data and the model of a run of `total` steps."""
    config = objective.config
    # At a constant rate, a longer run passes through the shorter one.
    open_ended = config.schedule == "constant" and not 0 < config.warmup_length < 1
    return (
        {name: getattr(config, name) for name in _DECISIVE}
        | {
            "compute": None if config.compute == "precise" else config.compute,  # absent in older checkpoints
            "lr": config.peak_lr,
            "warmup": config.warmup_length,
            "max_length": train.survey.max_length,
            "steps": None if open_ended else total,
            "data": train.source.fingerprint,
            "tokens": train.fingerprint,
            "valid": valid.source.fingerprint if valid else None,
            "model": _model_fingerprint(objective.folder, objective.tokenizer),
        }
        | objective.identity
        | {
            second.role: _model_fingerprint(second.folder, second.tokenizer)
            + (adapter_digest(second.adapter) if second.adapter else "")
            for second in objective.second_models
        }
    )


def _model_fingerprint(model: Path, tokenizer: Tokenizer) -> str:
    """A hash that follows a model when it is moved. Of the weights it reads the middle of each tensor."""
    words = [tokenizer.fingerprint, tokenizer.chat_templates, dict(read_config(model / "config.json"))]
    digest = hashlib.sha256(json.dumps(words, sort_keys=True).encode())
    weights = open_checkpoint(model)
    for name in sorted(weights.entries):
        values = weights.file_of(name).stored(name)
        row = values[len(values) // 2] if values.ndim > 1 else values
        digest.update(row.tobytes()[:_SAMPLE_BYTES])
        weights.release(name)
    return digest.hexdigest()
