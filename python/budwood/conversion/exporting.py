"""A model as one GGUF file, for llama.cpp, Ollama and LM Studio."""

import dataclasses
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from budwood.chat.prompt_format import VERSION, PromptFormat
from budwood.checks import refusal
from budwood.conversion.describing import model_fields, resolved_config, rope_factors
from budwood.conversion.prompting import PLAIN_TEMPLATE, modelfile, with_prompts
from budwood.conversion.source import Source
from budwood.errors import UnsupportedError, import_extra
from budwood.io.atomic import protect_inputs, write_text
from budwood.io.gguf.architectures import architecture_of
from budwood.io.gguf.architectures.base import Architecture, Array, Stored
from budwood.io.gguf.folder import PROMPT_KEY, SAMPLING
from budwood.io.gguf.metadata import Fields
from budwood.io.gguf.model import EMBEDDING, HEAD
from budwood.io.gguf.vocabulary import general_name, write_vocabulary
from budwood.io.gguf.writer import PlannedTensor, write_file
from budwood.io.paths import StrPath, as_path
from budwood.lora.names import text_model_name
from budwood.models.causal_lm import CausalLM
from budwood.models.config import generation_defaults
from budwood.models.tokenizer import Tokenizer
from budwood.progress import show_progress
from budwood.terminal import printable

ExportType = Literal["f16", "bf16", "q8_0", "q4_0"]

_FILE_TYPES = {"f16": 1, "bf16": 32, "q8_0": 7, "q4_0": 2}  # the values of `general.file_type`
_BLOCK = 32  # weights that share a scale
# llama.cpp needs these in f32.
_KEPT_IN_F32 = ("position_embd.weight", "ffn_gate_inp.weight", "conv.weight", "conv1d.weight")
_HEADING = "# Written by budwood export.\n"


@dataclass(frozen=True)
class Exported:
    """What `export` wrote: the model's `path` and `size` in bytes, and Ollama's `modelfile`."""

    path: Path
    size: int
    modelfile: Path

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    model: StrPath,
    out: StrPath,
    adapter: StrPath | None = None,
    type: ExportType = "q8_0",
    *,
    progress: bool = True,
) -> Exported:
    """Write a whole model as a GGUF file, with an Ollama Modelfile beside it.

    Args:
        model: A model's name, folder or GGUF file, or an adapter's folder.
        out: The file to write.
        adapter: An adapter to bake in, before the weights are rounded.
        type: The matrices' type. Under "q4_0", the embedding and the head are Q8_0.
        progress: Report on stderr.
    """
    if not isinstance(type, str) or type.lower() not in _FILE_TYPES:
        raise refusal("type", f"one of {', '.join(_FILE_TYPES)}", type)
    import_extra("gguf", "gguf")
    path, source = as_path(out), Source(model, adapter)
    protect_inputs(path, source.inputs)
    architecture = architecture_of(source.model.model_type)
    config = resolved_config(source.model)
    tensors, rope = _tensors(source, config, architecture, type.upper()), rope_factors(source.model, config)
    stored = Stored({name: tensor.shape for name, tensor in tensors.items()}, rope)
    tensors |= {name: PlannedTensor("F32", factors.shape, factors.view) for name, factors in rope.items()}
    sampling = _sampling(source.model)
    fields = {
        "general.type": "model",
        "general.file_type": _FILE_TYPES[type.lower()],
        "general.quantization_version": 2,
        **{
            f"general.sampling.{key}": sampling[name]
            for key, (name, _) in SAMPLING.items()
            if name in sampling
        },
        **model_fields(source.model, config, architecture, stored),
        **_tokenizer_fields(source.tokenizer, source.model.vocab_size, architecture, printable(path.stem)),
        **_template_fields(source.tokenizer),
    }
    with show_progress(progress, delay=1) as report:
        write_file(path, architecture.name, fields, tensors, report)
    recipe = _modelfile_path(path)
    write_text(recipe, _HEADING + modelfile(path.name, source.tokenizer, sampling))
    return Exported(path, path.stat().st_size, recipe)


def _modelfile_path(model: Path) -> Path:
    """`Modelfile`, unless that is another model's or the user's own."""
    path = model.with_name("Modelfile")
    if path.exists():
        start = path.read_bytes().replace(b'"', b"") if path.is_file() else b""
        if not start.startswith(f"{_HEADING}FROM ./{model.name}\n".encode(errors="replace")):
            return model.with_name(f"{model.name}.Modelfile")
    return path


def _tensors(
    source: Source, config: Fields, architecture: Architecture, dtype: str
) -> dict[str, PlannedTensor]:
    def converted(name: str) -> Array:
        array = source.values(name)
        if architecture.converts(name, config):
            array = architecture.to_file(name, array, config)
        order = architecture.row_order(name, len(array), config)
        return array if order is None else array[order]

    def values(names: list[str], shape: tuple[int, ...]) -> Array:
        arrays = list(map(converted, names))
        return (np.stack(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)

    members: dict[str, list[str]] = {}  # experts share a tensor
    for name in source.slots:
        if not (own := architecture.file_name(text_model_name(name) or name)):
            raise UnsupportedError(f"GGUF cannot express {name}: {architecture.name} has no such tensor")
        if own != HEAD or not source.tied:
            members.setdefault(own, []).append(name)
    tensors = {}
    for own, names in members.items():
        shape = architecture.file_shape(names[0], tuple(source.slots[names[0]].value.shape))
        shape = (len(names), *shape) if ".experts." in names[0] else shape
        tensors[own] = PlannedTensor(_tensor_type(own, shape, dtype), shape, partial(values, names, shape))
    return tensors


def _tensor_type(name: str, shape: tuple[int, ...], dtype: str) -> str:
    if len(shape) == 1 or name.endswith(_KEPT_IN_F32):
        return "F32"
    if dtype.startswith("Q") and shape[-1] % _BLOCK:
        return "F16"
    # The errors of the embedding and the head reach the logits with nothing to average them out.
    return "Q8_0" if dtype == "Q4_0" and (name == HEAD or name.endswith(EMBEDDING)) else dtype


def _sampling(model: CausalLM) -> Fields:
    saved = generation_defaults(model.folder)
    saved["temperature"] = saved.get("temperature", 1) if saved.get("do_sample") else None
    numbers = {
        name: value for name, value in saved.items() if type(value) in (int, float) and 0 <= value < 2**31
    }
    return {name: kind(numbers[name]) for name, kind in SAMPLING.values() if name in numbers}


def _tokenizer_fields(tokenizer: Tokenizer, size: int, architecture: Architecture, name: str) -> Fields:
    description = json.loads(tokenizer.to_json())
    keys = write_vocabulary(description, size, architecture.name)
    ends = [tokenizer.eos_token_id, *sorted(tokenizer.stop_token_ids - {tokenizer.eos_token_id})]
    ends = [token for token in ends if token is not None and token < size]
    padding = tokenizer.token_id(tokenizer.templates.named_tokens.get("pad_token", ""))
    ids = {
        "bos": tokenizer.bos_token_id,
        "padding": padding,
        **dict(zip(("eos", "eot", "eom"), ends, strict=False)),
    }
    keys |= {f"{role}_token_id": token for role, token in ids.items() if token is not None and token < size}
    added = tokenizer.encode("")
    keys["add_bos_token"] = starts = added[:1] == [tokenizer.bos_token_id]
    keys["add_eos_token"] = added[starts:] == [tokenizer.eos_token_id]
    if ends:
        keys["eos_token_ids"] = ends  # Ollama reads this, and llama.cpp the three above
    return {"general.name": general_name(name, description)} | {
        f"tokenizer.ggml.{k}": v for k, v in keys.items()
    }


def _template_fields(tokenizer: Tokenizer) -> Fields:
    format, templates, key = tokenizer.templates.format, tokenizer.chat_templates, "tokenizer.chat_template"
    fields: Fields = {}
    if format != PromptFormat():
        fields[PROMPT_KEY] = json.dumps({"version": VERSION, **dataclasses.asdict(format)})
        templates = templates if format.chat_template and templates else {"default": PLAIN_TEMPLATE}
    for name, template in templates.items():
        fields[key if name == "default" else f"{key}.{name}"] = with_prompts(template, format)
    if others := [name for name in templates if name != "default"]:
        fields[f"{key}s"] = others
    return fields
