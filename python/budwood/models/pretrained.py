"""From a model's name or folder to a model that is ready to run."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar, get_args

from budwood._core import PackedWeight
from budwood.checks import one_of
from budwood.errors import InvalidArgumentError, NotFoundError, UnsupportedError, explain_memory
from budwood.io.checkpoint import Checkpoint, open_checkpoint
from budwood.io.hub import find_adapter, find_model, find_model_and_adapter
from budwood.io.paths import StrPath
from budwood.models.architectures import build, build_any, is_encoder
from budwood.models.base import PreTrainedModel
from budwood.models.causal_lm import CausalLM
from budwood.models.config import Config, read_config
from budwood.models.loading.weights import WeightFormat, load_weights
from budwood.models.tokenizer import Tokenizer
from budwood.nn.parameter import Compute

M = TypeVar("M", bound=PreTrainedModel)


def load_model(
    name_or_folder: str | os.PathLike[str],
    weights: WeightFormat = "auto",
    trainable: bool = False,
    *,
    compute: Compute = "precise",
) -> CausalLM:
    """Load a model from the Hugging Face hub or a folder, in evaluation mode.

    Args:
        name_or_folder: Such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        weights: "auto" keeps them as stored; "int8" and "int4" quantise them as they are read.
        trainable: Make every weight an f32 parameter, for full fine-tuning. Otherwise all are frozen.
        compute: "fast" lets quantised weights meet 8-bit activations, which costs a little accuracy.
    """
    _check_options(weights, trainable, compute)
    return _with_compute(_load(find_model(name_or_folder), weights, trainable), compute)


def load_model_and_tokenizer(
    name_or_folder: str | os.PathLike[str],
    weights: WeightFormat = "auto",
    trainable: bool = False,
    *,
    compute: Compute = "precise",
    for_chat: bool = False,
) -> tuple[CausalLM, Tokenizer]:
    """`load_model` and `load_tokenizer`, from the same revision. `for_chat` also compiles the template."""
    _check_options(weights, trainable, compute)
    folder = find_model(name_or_folder)
    reader = _TokenizerReader(folder, for_chat)
    return _with_compute(_load(folder, weights, trainable, reader.start), compute), reader.result()


def load_body(
    folder: Path, weights: WeightFormat = "auto", trainable: bool = False, *, compute: Compute = "precise"
) -> PreTrainedModel:
    """An encoder or a decoder, without whatever head its checkpoint has."""
    from budwood.models.loading.pooled import body_tensors  # brings the LoRA tools

    _check_options(weights, trainable, compute)
    body = _filled(outline_body(folder), body_tensors(open_checkpoint(folder)), weights, trainable)
    return _with_compute(body, compute)


def pooled_task(model: StrPath, adapter: StrPath | None = None) -> Literal["classify", "embed"] | None:
    """What a model does under its adapter, going by their configs; None if it generates text."""
    base, named = find_model_and_adapter(model)
    if tuned := named or (find_adapter(adapter) if adapter else None):
        task = read_config(tuned / "adapter_config.json", optional=True).get("task_type")
        if task in ("SEQ_CLS", "FEATURE_EXTRACTION"):
            return "classify" if task == "SEQ_CLS" else "embed"
    if os.path.isfile(base):  # noqa: PTH113
        return None
    folder = find_model(base)
    config = read_config(folder / "config.json", optional=True)
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "classify"
    return "embed" if is_encoder(config) or (folder / "modules.json").is_file() else None


def outline_body(folder: Path) -> PreTrainedModel:
    """`load_body`, with placeholders for the weights."""
    config = _read_model_config(folder)
    if not config.flag("is_causal", True):
        raise UnsupportedError(f"{config.source}: is_causal = False is not supported")
    body = build_any(Config({**config, "tie_word_embeddings": False}, config.source), folder)
    body.set_head(None)
    return body


class _TokenizerReader:
    """Reads a tokenizer on another thread. What fails there is done again where it is needed, and raises."""

    def __init__(self, folder: Path, for_chat: bool) -> None:
        self._folder, self._for_chat = folder, for_chat
        self._tokenizer: Tokenizer | None = None
        self._thread = threading.Thread(target=self._read)

    def start(self) -> None:
        with suppress(RuntimeError):  # no thread can be started
            self._thread.start()

    def result(self) -> Tokenizer:
        if self._thread.is_alive():
            self._thread.join()
        return self._tokenizer or Tokenizer(self._folder)

    def _read(self) -> None:
        with suppress(Exception):
            self._tokenizer = Tokenizer(self._folder)
            if self._for_chat and self._tokenizer.has_chat_template:
                self._tokenizer.render_chat([{"role": "user", "content": ""}])


def _with_compute(model: M, compute: Compute) -> M:
    """Give a newly loaded model's frozen weights this precision of products. Tied weights stay tied."""
    if compute == "precise":
        return model
    places = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PackedWeight)
    ]
    changed = {id(weight): weight.with_compute(compute) for _, _, weight in places}
    for module, name, weight in places:
        setattr(module, name, changed[id(weight)])
    return model


def _check_options(weights: str, trainable: bool, compute: str) -> None:
    one_of("compute", compute, get_args(Compute))
    one_of("weights", weights, get_args(WeightFormat))
    if trainable and weights not in ("auto", "f32"):
        raise InvalidArgumentError(
            f"{weights} weights cannot be trained; use f32, or train an adapter on them"
        )


def _load(
    folder: Path, weights: WeightFormat, trainable: bool, on_packing: Callable[[], None] | None = None
) -> CausalLM:
    model = build(_read_model_config(folder), folder)
    return _filled(model, open_checkpoint(folder), weights, trainable, on_packing)


def _read_model_config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise NotFoundError(f"{folder} holds an adapter, not a model; name its base, or open it with LLM")
        open_checkpoint(folder)  # explains a folder without weights
        raise NotFoundError(f"{folder} has weights but no config.json; copy that from the same model")
    config = read_config(folder / "config.json")
    if config.has("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        raise UnsupportedError(
            f"{folder} is already quantised ({method!a:.40}), which Budwood cannot read; "
            "load the original model with weights int8 or int4"
        )
    return config


def _filled(
    model: M,
    checkpoint: Checkpoint,
    weights: WeightFormat,
    trainable: bool,
    on_packing: Callable[[], None] | None = None,
) -> M:
    size = sum(entry.nbytes for entry in checkpoint.entries.values()) >> 20
    with explain_memory(f"loading {size:,} MiB of weights", "--weights int8 or int4 takes less"):
        load_weights(model, checkpoint, weights, trainable, on_packing)
    return model.eval()
