"""A run's inputs, opened and checked before any weight is read, and what identifies them."""

import hashlib
import json
import os
from pathlib import Path

from budwood.chat.loss_masks import Renderer
from budwood.io.checkpoint import open_checkpoint
from budwood.io.paths import as_path
from budwood.models.architectures import build
from budwood.models.config import read_config
from budwood.models.tokenizer import Tokenizer
from budwood.training.config import DataConfig
from budwood.training.data.corpus import Corpus, make_renderer
from budwood.training.data.sources import Data, find_split, open_source

_SAMPLE_BYTES = 4096


def open_renderer(model: Path, config: DataConfig) -> Renderer:
    """The renderer for the model in that folder."""
    skeleton = build(read_config(model / "config.json"), model)
    return make_renderer(Tokenizer(model), skeleton.context_length, config)


def open_corpora(
    model: Path, data: Data, valid: Data | None, config: DataConfig
) -> tuple[Corpus, Corpus | None]:
    """The training rows, and the validation rows that are named or lie beside them in a folder."""
    renderer = open_renderer(model, config)
    train = Corpus(open_source(data, config, "train"), renderer)
    if valid is None:
        valid = find_split(data, "valid")
    return train, None if valid is None else Corpus(open_source(valid, config, "valid"), renderer)


def model_fingerprint(model: Path, tokenizer: Tokenizer) -> str:
    """A hash that follows a model when it is moved. Of the weights it reads the middle of each tensor."""
    words = [tokenizer.fingerprint, tokenizer.chat_templates, dict(read_config(model / "config.json"))]
    digest = hashlib.sha256(json.dumps(words, sort_keys=True).encode())
    weights = open_checkpoint(model)
    for name in sorted(weights.entries):
        values = weights.raw(name)
        row = values[len(values) // 2] if values.ndim > 1 else values
        digest.update(row.tobytes()[:_SAMPLE_BYTES])
        weights.release(name)
    return digest.hexdigest()


def paths_among(*inputs: object) -> list[Path]:
    """Those of the inputs that are files or folders."""
    return [as_path(item) for item in inputs if isinstance(item, str | os.PathLike)]
