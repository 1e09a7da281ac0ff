"""What an adapter's metadata says of its training, and which words may trigger it."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from budwood.errors import FormatError
from budwood.io.text import parse_json
from budwood.lora.adapter import Adapter

_NEARLY_EVERY_IMAGE = 0.9
_MOST_TAGS = 5
_LONGEST_COMMENT_AS_TRIGGER = 4  # words


class Trigger(NamedTuple):
    """A word for the prompt. Only one that the author declared is not a guess."""

    word: str
    source: str
    guess: bool = True


@dataclass(frozen=True)
class TrainingRecord:
    """The usual facts of a training run. `images` counts each once, however often it was repeated."""

    base_model: str | None = None
    dim: float | None = None
    alpha: float | None = None
    learning_rate: float | None = None
    unet_learning_rate: float | None = None
    text_encoder_learning_rate: float | None = None
    optimizer: str | None = None
    scheduler: str | None = None
    epochs: float | None = None
    steps: float | None = None
    images: float | None = None
    images_with_repeats: float | None = None
    examples: float | None = None
    batch_size: float | None = None
    resolution: str | None = None
    comment: str | None = None


def read_record(adapter: Adapter) -> TrainingRecord:
    """Gather it from kohya's, ModelSpec's, ai-toolkit's or our own metadata, and PEFT's or MLX's config."""
    metadata, config = adapter.metadata, adapter.config
    datasets = _datasets(metadata)
    dataset = datasets[0] if datasets else {}
    toolkit, mlx = _object(_json(metadata.get("training_info"))), _object(config.get("lora_parameters"))
    resolution = _text(metadata.get("ss_resolution"), metadata.get("modelspec.resolution")) or str(
        dataset.get("resolution") or ""
    )
    counts = [count for count in _folders(metadata).values() if count is not None]
    get = metadata.get
    return TrainingRecord(
        base_model=_text(get("ss_sd_model_name"), adapter.base_model, get("ss_base_model_version")),
        dim=_number(get("ss_network_dim"), config.get("r"), mlx.get("rank")),
        alpha=_number(get("ss_network_alpha"), config.get("lora_alpha")),
        learning_rate=_number(get("ss_learning_rate"), config.get("learning_rate"), get("learning_rate")),
        unet_learning_rate=_number(get("ss_unet_lr")),
        text_encoder_learning_rate=_number(get("ss_text_encoder_lr")),
        optimizer=_text(get("ss_optimizer"), config.get("optimizer"), get("optimizer")),
        scheduler=_text(get("ss_lr_scheduler"), get("schedule")),
        epochs=_number(get("ss_epoch"), get("ss_num_epochs"), toolkit.get("epoch"), get("epochs")),
        steps=_number(
            get("ss_steps"), get("ss_max_train_steps"), toolkit.get("step"), config.get("iters"), get("steps")
        ),
        images=sum(counts) if counts else None,
        images_with_repeats=_number(get("ss_num_train_images")),
        examples=_number(get("examples")),
        batch_size=_number(
            get("ss_batch_size_per_device"),
            dataset.get("batch_size_per_device"),
            get("ss_total_batch_size"),
            config.get("batch_size"),
            get("batch_size"),
        ),
        resolution="x".join(re.findall(r"\d+", resolution)[:2]) or None,
        comment=_text(get("ss_training_comment"), get("modelspec.description")),
    )


def trigger_words(metadata: Mapping[str, str]) -> list[Trigger]:
    """Likely trigger words, the best founded first."""
    triggers: dict[str, Trigger] = {}
    for trigger in _candidates(metadata):
        if word := trigger.word.strip():
            triggers.setdefault(word.lower(), trigger._replace(word=word))
    return list(triggers.values())


def _candidates(metadata: Mapping[str, str]) -> Iterator[Trigger]:
    for word in (_text(metadata.get("modelspec.trigger_phrase")) or "").split(","):
        yield Trigger(word, "modelspec.trigger_phrase", guess=False)
    for token, role in metadata.items():
        if role == "<embed>":  # cloneofsimo's learned tokens
            yield Trigger(token, "a learned token")

    comment = _text(metadata.get("ss_training_comment")) or ""
    if labelled := re.search(
        r"(?:trigger|activation)(?: ?(?:word|tag|phrase|text)s?)?(?: is| are| ?[:=])([^\n;]+)", comment, re.I
    ):
        yield from (Trigger(word, "the training comment") for word in labelled[1].split(",")[:_MOST_TAGS])
    elif len(comment.split()) <= _LONGEST_COMMENT_AS_TRIGGER:
        yield from (Trigger(word, "the training comment") for word in comment.split(",")[:_MOST_TAGS])

    folders = _folders(metadata)
    frequencies = _object(_json(metadata.get("ss_tag_frequency")))
    tags: Counter[str] = Counter()
    for counts in frequencies.values():
        for tag, count in _object(counts).items():
            tags[tag.strip()] += int(_number(count) or 0)
    images = sum(count or 0 for count in folders.values())
    for tag, count in tags.most_common(_MOST_TAGS):
        if count and count >= _NEARLY_EVERY_IMAGE * (images or max(tags.values())):
            yield Trigger(
                tag, f"a tag on {count} of {images:g} images" if images else f"a tag used {count} times"
            )
    for folder in folders or frequencies:
        if named := re.fullmatch(r"\d+_(.+)", folder):
            yield Trigger(named[1], "a folder's name")


def _folders(metadata: Mapping[str, str]) -> dict[str, float | None]:
    """Each training folder's count of distinct images."""
    listed = _object(_json(metadata.get("ss_dataset_dirs")))
    folders = {name: _number(_object(facts).get("img_count")) for name, facts in listed.items()}
    if folders:
        return folders
    subsets = [_object(s) for dataset in _datasets(metadata) for s in _array(dataset.get("subsets"))]
    return {
        str(subset.get("image_dir") or index): _number(subset.get("img_count"))
        for index, subset in enumerate(subsets)
        if not subset.get("is_reg")
    }


def _datasets(metadata: Mapping[str, str]) -> list[dict[str, Any]]:
    return [_object(dataset) for dataset in _array(_json(metadata.get("ss_datasets")))]


def _json(text: str | None) -> Any:
    try:
        return parse_json(text, "metadata") if text else None
    except FormatError:  # the report still shows it as text
        return None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _text(*values: Any) -> str | None:
    return next(
        (value for value in values if isinstance(value, str) and value.strip() not in ("", "None")), None
    )


def _number(*values: Any) -> float | None:
    """The first that is a finite number. Metadata has them as text, and a list for several encoders."""
    for value in values:
        try:
            number = float(value.strip("[]").partition(",")[0] if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            continue
        if math.isfinite(number) and abs(number) < 1e15:
            return int(number) if number.is_integer() else number
    return None
