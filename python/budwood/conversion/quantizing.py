"""`quantize`: calibrating a model's weights once, and saving them as the kernels hold them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from budwood import _core, nn
from budwood.checks import refusal, whole_number
from budwood.conversion.calibration import HELD_OUT_SHARE, Rows, count_tokens, gather_text, read_rows
from budwood.conversion.rounding import Feedback, round_to_int4
from budwood.conversion.source import Source
from budwood.errors import InvalidArgumentError, explain_memory
from budwood.io.atomic import atomic_folder, write_json
from budwood.io.companions import copy_companions
from budwood.io.paths import StrPath, as_path
from budwood.io.quantized import WEIGHTS_FILE, write_quantized
from budwood.lora.algebra.changes import Array
from budwood.models.adapters import build_adapter
from budwood.models.causal_lm import CausalLM
from budwood.models.layers import ForwardContext
from budwood.models.layers.experts import Router, SparseMLP
from budwood.models.loading.weights import HEAD, Slot
from budwood.models.pretrained import load_model
from budwood.nn.parameter import Weight, dense, pack
from budwood.progress import ProgressCallback, show_progress
from budwood.tensors import Tensor, from_numpy, no_grad
from budwood.training.data.sources import Data

DEFAULT_TOKENS = 16_384
_MAX_TOKENS = 1 << 20
_PRIOR_ROWS = 32  # as many as an expert is assumed to have seen of plain noise
_LOGIT_ROWS = 128  # at a time


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote.

    Attributes:
        path: The model's folder.
        size: The bytes of its weights.
        bits_per_weight: Those over all of its parameters.
        kl: The mean KL divergence of its predictions from the original's, in nats, on held-out text.
        held_out_tokens: The length of that text.
        calibration_tokens: The length of the text that it was calibrated on.
        sampled_tokens: How many of those the model wrote itself.
    """

    path: Path
    size: int
    bits_per_weight: float
    kl: float
    held_out_tokens: int
    calibration_tokens: int
    sampled_tokens: int

    def __fspath__(self) -> str:
        return str(self.path)


def quantize(
    model: StrPath,
    out: StrPath,
    weights: Literal["int4", "int8"] = "int4",
    calibration: Data | None = None,
    adapter: StrPath | None = None,
    *,
    tokens: int = DEFAULT_TOKENS,
    seed: int = 0,
    progress: bool = True,
) -> Quantized:
    """Write a quantised model's folder, which opens without being quantised again.

    Args:
        model: A model's name, folder or GGUF file, or an adapter's folder.
        out: A folder that is absent or empty.
        weights: "int4" is calibrated. "int8" is close enough without, and the text only measures it.
        calibration: Text or training rows, as `finetune` takes them. The model samples what they lack.
        adapter: An adapter to bake in, before the weights are rounded.
        tokens: How many to calibrate on. An eighth as many again are held out.
        seed: Chooses the rows and the samples.
        progress: Report on stderr.
    """
    if weights not in ("int4", "int8"):
        raise refusal("weights", "int4 or int8", weights)
    tokens, seed = whole_number("tokens", tokens, 64, _MAX_TOKENS), whole_number("seed", seed, 0)
    tokens, held = tokens if weights == "int4" else 0, tokens // HELD_OUT_SHARE
    with (
        atomic_folder(out) as folder,
        no_grad(),
        explain_memory("quantising", "fewer --tokens take less"),
        show_progress(progress, delay=1) as report,
    ):
        own = [] if calibration is None else read_rows(model, adapter, calibration, tokens + held, seed)
        text = gather_text(model, adapter, own, tokens, held, seed, report)
        source = Source(model, adapter)
        original = _Predictions(source.model, text.held_out, _frozen_adapter(source))
        _Rounder(source, report).run(text.calibration)
        _save(source, folder)
        saved = load_model(folder)
        kl = original.divergence(_Predictions(saved, text.held_out, None))
    path, parameters = as_path(out), sum(math.prod(slot.value.shape) for slot in _stored(source).values())
    size = (path / WEIGHTS_FILE).stat().st_size
    counts = count_tokens(text.held_out), count_tokens(text.calibration), text.sampled
    return Quantized(path, size, 8 * size / parameters, kl, *counts)


def _frozen_adapter(source: Source) -> _core.Adapter | None:
    return build_adapter(source.model, source.adapter) if source.adapter and source.changes else None


class _Predictions:
    """A model's hidden states for some rows, with its head as it is now."""

    def __init__(self, model: CausalLM, rows: Rows, adapter: _core.Adapter | None) -> None:
        self._hidden = model.hidden(nn.Batch(rows, adapters=[adapter] * len(rows)))
        self._head, self._projection, self._adapter = model.head, copy.copy(model.lm_head), adapter
        self._projection.site = model.lm_head.site

    def divergence(self, other: "_Predictions") -> float:
        """The mean of KL(self ‖ other)."""
        total = 0.0
        for start in range(0, len(self._hidden), _LOGIT_ROWS):
            ours, theirs = self._log_probabilities(start), other._log_probabilities(start)
            total += float((ours.exp() * (ours - theirs)).sum())
        return total / len(self._hidden)

    def _log_probabilities(self, start: int) -> Tensor:
        hidden = self._hidden[start : start + _LOGIT_ROWS]
        batch = nn.Batch([[0] * len(hidden)], adapters=[self._adapter])
        return self._head.logits(self._projection, hidden, batch).log_softmax(-1)


class _Rounder:
    """Replaces each of a source's matrices by its baked and quantised form.

    One forward pass does it. A matrix is rounded just before its first product, so it is calibrated on inputs
    that already carry the errors of the layers before it.
    """

    def __init__(self, source: Source, progress: ProgressCallback | None) -> None:
        self._source, self._progress = source, progress
        self._pending = {
            id(slot.module): name
            for name, slot in source.slots.items()
            if isinstance(slot.value, _core.PackedWeight) and not isinstance(slot.module, Router)
        }
        self._total = len(self._pending)

    def run(self, rows: Rows) -> None:
        """Without rows, every matrix becomes int8. The embeddings and the head always do."""
        model, slots = self._source.model, self._source.slots
        for name in list(self._pending.values()):
            if name == HEAD and self._source.tied:
                self._replace(name, slots[f"{model.embedding_path}.weight"].value)
            elif not rows or name == HEAD or isinstance(slots[name].module, nn.Embedding):
                self._replace(name, pack(from_numpy(self._values(name)), "int8"))
        if rows:
            for mlp in model.modules():
                if isinstance(mlp, SparseMLP):
                    mlp.register_forward_pre_hook(self._calibrate_experts)
            model.get_submodule(model.body_name)(_CalibrationPass(nn.Batch(rows), model.num_layers, self))
        for name in list(self._pending.values()):  # no row reached them
            self._replace(name, pack(from_numpy(self._values(name)), "int4"))

    def calibrate(self, x: Tensor, layers: Sequence[nn.Module], share: float = 0) -> None:
        """Round those of some layers that are still whole, for these inputs.

        Where those are few, `share` of the weight goes to inputs that are alike in every direction.
        """
        if names := [self._pending[id(layer)] for layer in layers if id(layer) in self._pending]:
            inputs = x.numpy()
            gram = inputs.T @ inputs
            if not np.isfinite(gram).all():
                raise InvalidArgumentError(f"the inputs of {names[0]} overflow, so it cannot be calibrated")
            gram[np.diag_indices(len(gram))] += share * gram.diagonal().mean()
            feedback = Feedback.of(gram)
            for name in names:
                self._replace(name, round_to_int4(self._values(name), feedback))

    def _calibrate_experts(self, mlp: SparseMLP, arguments: tuple[Tensor, ...]) -> None:
        """Each expert is calibrated on the rows that are routed to it, by their weights."""
        x = arguments[0]
        gates = mlp.route(_core.linear(x, mlp.gate.weight, None))
        for index, expert in enumerate(mlp.experts):
            chosen = gates[:, index] > 0
            if count := int(chosen.sum()):
                rows, weights = x[chosen], gates[:, index : index + 1][chosen]
                share = _PRIOR_ROWS / count
                self.calibrate(rows * weights, (expert.gate_proj, expert.up_proj), share)
                gate, up = (
                    _core.linear(rows, part.weight, None) for part in (expert.gate_proj, expert.up_proj)
                )
                self.calibrate(_core.gated(mlp.activation, gate, up) * weights, (expert.down_proj,), share)

    def _values(self, name: str) -> Array:
        if not np.isfinite(values := self._source.values(name)).all():
            raise InvalidArgumentError(f"{name} holds NaN or infinity, so it cannot be quantised")
        return values

    def _replace(self, name: str, weight: Weight) -> None:
        slot = self._source.slots[name]
        setattr(slot.module, slot.attribute, weight)
        del self._pending[id(slot.module)]
        if self._progress:
            self._progress("Quantising", self._total - len(self._pending), self._total)


class _CalibrationPass(ForwardContext):
    def __init__(self, batch: nn.Batch, layers: int, rounder: _Rounder) -> None:
        super().__init__(batch, None, layers, checkpointing=False)
        self._rounder = rounder

    def project(self, x: Tensor, *layers: nn.Linear) -> list[Tensor]:
        self._rounder.calibrate(x, layers)
        return super().project(x, *layers)

    def project_onto(self, residual: Tensor | None, x: Tensor, layer: nn.Linear) -> Tensor:
        self._rounder.calibrate(x, (layer,))
        return super().project_onto(residual, x, layer)


def _stored(source: Source) -> dict[str, Slot]:
    return {name: slot for name, slot in source.slots.items() if name != HEAD or not source.tied}


def _save(source: Source, folder: Path) -> None:
    slots = _stored(source)
    transposed = {name for name, slot in slots.items() if slot.transposed}
    write_quantized(
        folder / WEIGHTS_FILE,
        {
            name: dense(slot.value) if isinstance(slot.module, Router) else slot.value
            for name, slot in slots.items()
        },
        transposed,
    )
    config = {**source.model.config, "tie_word_embeddings": source.tied}
    config.pop("tie_embedding", None)  # LFM2's older name for it
    write_json(folder / "config.json", config, sort_keys=True)
    for origin in dict.fromkeys((source.model.folder, source.tokenizer.folder)):
        copy_companions(origin, folder, "generation_config.json")
