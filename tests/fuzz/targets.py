"""What each parser must do with any bytes: give a usable result, or raise a BudwoodError.

A target takes the bytes and a scratch folder. Where another implementation exists, it must also agree.
"""

import json
import math
import shutil
import struct
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import safetensors

from budwood import Batch, ToolCall, export, lora, parse_reply
from budwood.chat.replies.formats import FORMATS
from budwood.errors import BudwoodError, FormatError
from budwood.io import ModelMetadata, open_tensors, quantized, save
from budwood.io.checkpoint import open_checkpoint
from budwood.io.gguf.folder import folder_for
from budwood.io.gguf.reader import GGUFFile
from budwood.io.reader import read_layout
from budwood.io.safetensors.metadata import HEADER_KEY, parse_header_value
from budwood.io.text import MAX_JSON_DEPTH, parse_json, read_text
from budwood.models import load_model, load_model_and_tokenizer
from budwood.models.adapters import load_for_model
from budwood.training.data.config import DataConfig
from budwood.training.data.sources import open_source
from support.containers import (
    Opcodes,
    call,
    entry,
    gguf_bytes,
    legacy_checkpoint,
    named,
    pickled,
    safetensors_bytes,
    storage,
    view,
    zip_checkpoint,
)
from support.conversions import blocky_model
from support.replies import CLOCK, WEATHER, streamed
from support.tiny_models import make_model


class Target(NamedTuple):
    check: Callable[[bytes, Path], None]
    seeds: list[bytes]


TARGETS: dict[str, Target] = {}


def target(*seeds):
    """Register a check, with valid inputs for the fuzzer to start from."""

    def register(check):
        encoded = [seed if isinstance(seed, bytes) else json.dumps(seed).encode() for seed in seeds]
        TARGETS[check.__name__] = Target(check, encoded)
        return check

    return register


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # an earlier mapping must keep its own file
    path.write_bytes(content)
    return path


def read_every_tensor(content, folder):
    file = open_tensors(put(folder / "container", content))
    for name, (_, shape, nbytes) in file.entries.items():
        raw = file.raw(name)  # NumPy checks again that the view lies within the file
        assert (raw.shape, raw.nbytes) == (shape, nbytes)
        if nbytes < 1 << 16:
            assert file.float32(name).shape == shape
        file.release(name)
    return file


MODEL = {"version": 1, **ModelMetadata("gpt", 65, 8, 2, 4, 16).to_dict()}
HEADER = {
    "__metadata__": {"format": "pt"},
    "a": entry("F32", [2, 2], 0, 16),
    "b": entry("BF16", [3], 16, 22),
    "c": entry("F8_E4M3", [], 22, 23),
    "d": entry("BOOL", [1], 23, 24),
    "e": entry("I64", [0, 4], 24, 24),
}


@target(HEADER)
def safetensors_header(data, folder):
    content = safetensors_bytes(data, bytes(range(24)))
    file = read_every_tensor(content, folder)
    try:
        theirs = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        # Python's JSON allows a little more (NaN, -0, a byte order mark), which misleads nobody.
        assert "JSON" in str(error)
        return
    assert {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in theirs} == {
        name: (dtype, shape, file.raw(name).tobytes()) for name, (dtype, shape, _) in file.entries.items()
    }


UNTYPED = storage("0", 24, "torch.storage.UntypedStorage")
MODULE_STATE = {"_parameters": {"w": view()}, "_modules": {}, "_non_persistent_buffers_set": ["x"]}
PICKLED_VALUES = (
    {"model": {"a": view(), "b": view((3,), (2,), 1)}, "epoch": 3, "losses": [0.5, (None, True)]},
    [call("torch._utils._rebuild_parameter", view(), True, call("collections.OrderedDict", [["k", 1]]))],
    call("torch._utils._rebuild_tensor_v3", UNTYPED, 1, (4,), (2,), False, {}, named("torch.float8_e5m2")),
    Opcodes(call("torch.nn.Linear") + pickled(MODULE_STATE)[2:-1] + b"b"),
)


@target(*map(pickled, PICKLED_VALUES))
def pytorch_pickle(data, folder):
    read_every_tensor(zip_checkpoint(data), folder)


@target(zip_checkpoint(pickled({"w": view()}), {"byteorder": b"little"}))
def pytorch_zip(data, folder):
    read_layout(BytesIO(data), len(data))  # most inputs end here, without the cost of a file
    read_every_tensor(data, folder)


@target(*map(legacy_checkpoint, PICKLED_VALUES[:2]))
def pytorch_legacy(data, folder):
    pytorch_zip(data, folder)


@target(MODEL)
def model_metadata(data, folder):
    metadata = parse_header_value(data.decode(errors="replace"), folder / HEADER_KEY)
    assert ModelMetadata.from_dict(json.loads(json.dumps(metadata.to_dict(), allow_nan=False))) == metadata


@target({"metadata": {"total_size": 24}, "weight_map": {"a": "shard", "b": "./shard"}})
def shard_index(data, folder):
    for path in (folder / "outside", folder / "model" / "shard"):
        if not path.exists():
            put(path, safetensors_bytes(HEADER, bytes(24)))
    checkpoint = open_checkpoint(put(folder / "model" / "model.safetensors.index.json", data))
    assert all(file.path.resolve().parent == (folder / "model").resolve() for file in checkpoint.files)


@target(
    b"[" * 98 + rb'{"a\\": ["\"[", 1.5, null]}' + b"]" * 98,
    *('{"é": 1}\r\n'.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
)
def text_and_json(data, folder):
    def depth(value):
        return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0

    text = read_text(put(folder / "text", data))
    assert "\r" not in text
    try:
        nesting = depth(json.loads(text, object_pairs_hook=lambda pairs: [value for _, value in pairs]))
    except (ValueError, RecursionError):
        nesting = None
    try:
        parse_json(text, "the text")
    except FormatError:
        assert nesting is None or nesting > MAX_JSON_DEPTH
        raise
    assert nesting is None or nesting <= MAX_JSON_DEPTH


LAYERS = ("model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj")
PEFT_CONFIG = {
    "peft_type": "LORA",
    "base_model_name_or_path": "owner/model",
    "task_type": "CAUSAL_LM",
    "r": 2,
    "lora_alpha": 4,
    "lora_dropout": 0.1,
    "use_rslora": False,
    "use_dora": False,
    "lora_bias": False,
    "bias": "none",
    "fan_in_fan_out": False,
    "init_lora_weights": True,
    "target_modules": ["q_proj", "up_proj"],
    "exclude_modules": None,
    "modules_to_save": None,
    "layers_to_transform": None,
    "layers_pattern": None,
    "rank_pattern": {},
    "alpha_pattern": {"up_proj": 8},
}
MLX_CONFIG = {"fine_tune_type": "lora", "num_layers": 2, "lora_parameters": {"rank": 2, "scale": 20.0}}


def report_on(path):
    report = lora.analyze(path)
    assert str(report)
    json.dumps(report.to_dict(), allow_nan=False)


@target(PEFT_CONFIG, PEFT_CONFIG | {"layers_to_transform": [0, 1], "layers_pattern": "layers"}, MLX_CONFIG)
def adapter_config(data, folder):
    weights = folder / "adapter" / "adapter_model.safetensors"
    if not weights.exists():
        factors = {"lora_A": np.ones((2, 4), np.float32), "lora_B": np.ones((4, 2), np.float32)}
        save(
            {f"base_model.model.{path}.{k}.weight": v for path in LAYERS for k, v in factors.items()}, weights
        )
    put(weights.with_name("adapter_config.json"), data)
    with suppress(BudwoodError):
        load_for_model(weights.parent)
    report_on(weights.parent)


@target(b"up_proj", rb"^model\.layers\.[0-9]\.mlp\..*", rb".*\.[a-z]{1,2}_proj", rb".*\.(q|up)_proj")
def adapter_pattern(data, folder):
    pattern = data.decode(errors="replace")
    config = PEFT_CONFIG | {"alpha_pattern": {pattern: 8}, "target_modules": pattern}
    adapter_config(json.dumps(config).encode(), folder)


KOHYA = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k"
KOHYA_METADATA = {
    "ss_tag_frequency": {"10_cat": {"cat": 3}},
    "ss_dataset_dirs": {"10_cat": {"n_repeats": 10, "img_count": 3}},
    "ss_network_args": {"algo": "lora"},
    "ss_num_train_images": 30,
    "ss_network_dim": 2,
    "ss_training_started_at": 1.7e9,
    "modelspec.trigger_phrase": "cat",
}


@target(
    [{f"{KOHYA}.lora_down.weight": [2, 4], f"{KOHYA}.lora_up.weight": [4, 2], f"{KOHYA}.alpha": []},
     KOHYA_METADATA],
    [{"lora_unet_a.lora_down.weight": [2, 4, 1, 1], "lora_unet_a.lora_mid.weight": [2, 2, 3, 3],
      "lora_unet_a.lora_up.weight": [4, 2, 1, 1], "lora_unet_a.dora_scale": [4, 1, 1, 1]}, {}],
    [{"lycoris_a.hada_w1_a": [4, 2], "lycoris_a.hada_w1_b": [2, 4], "lycoris_a.hada_w2_a": [4, 2],
      "lycoris_a.hada_w2_b": [2, 4], "lycoris_b.diff": [4, 4], "lycoris_b.diff_b": [4]}, {}],
    [{"lycoris_a.lokr_w1": [2, 2], "lycoris_a.lokr_w2_a": [4, 2], "lycoris_a.lokr_w2_b": [2, 4]}, {}],
    [{"transformer.a.lora_A.weight": [2, 4], "transformer.a.lora_B.weight": [4, 2]},
     {"lora_adapter_metadata": {"transformer.r": 2, "transformer.lora_alpha": 4}}],
)  # fmt: skip
def adapter_tensors(data, folder):
    """The input is JSON: tensors' shapes by name, and metadata. It is made into a sound container."""
    header, end = {}, 0
    try:
        shapes, metadata = json.loads(data)
        header["__metadata__"] = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
        for name, shape in shapes.items():
            count = np.broadcast_to(0, shape).size
            header[name] = entry("F32", shape, 4 * end, 4 * (end + count))
            end += count
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise FormatError("not a description of tensors") from None
    if end < 1 << 16:
        report_on(put(folder / "lora.safetensors", safetensors_bytes(header, struct.pack("<f", 0.5) * end)))


def gguf_seed(kind):
    """A whole model of a few kilobytes, nearly all of which is header."""
    with TemporaryDirectory() as folder:
        sizes = {"hidden_size": 2, "intermediate_size": 32, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        model = make_model(Path(folder, "model"), tokenizer=kind, **sizes, **heads)
        return export(model, Path(folder, "model.gguf"), type="q4_0").path.read_bytes()


@target(gguf_seed("bytes"), gguf_seed("sentencepiece"))
def gguf_model(data, folder):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    _, tokenizer = load_model_and_tokenizer(folder_for(put(folder / "model.gguf", data), folder / "cache"))
    tokenizer.decode(tokenizer.encode("the 🌱"))


def gguf_outline(architecture):
    """A model's metadata but for its tokenizer, and its tensors' shapes."""
    with TemporaryDirectory() as folder:
        file = GGUFFile(
            export(blocky_model(Path(folder, "model"), architecture), Path(folder, "m.gguf")).path
        )
        fields = {key: value for key, value in file.fields.items() if not key.startswith("tokenizer.")}
        return [fields, {name: entry.shape for name, entry in file.entries.items()}]


@target(*map(gguf_outline, ("gemma4_text", "qwen3_5_moe_text", "lfm2_moe", "lfm3", "phi3", "gpt2", "olmo3")))
def gguf_metadata(data, folder):
    """The input is JSON, as from `gguf_outline`. It is made into a sound container."""
    try:
        fields, shapes = json.loads(data)
        count = sum(map(math.prod, shapes.values()))
        content = gguf_bytes(fields, shapes, np.ones(min(count, 1 << 20), "f").tobytes())
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error):
        raise FormatError("not an outline of a model") from None
    shutil.rmtree(folder / "cache", ignore_errors=True)
    run_model(folder_for(put(folder / "model.gguf", content), folder / "cache"))


def run_model(folder):
    model = load_model(folder)
    assert model(Batch([[0, 0]])).shape == (2, model.vocab_size)


SAVED = Path(__file__).parents[1] / "release" / "0.2.0" / "quantized"


@target((SAVED / quantized.WEIGHTS_FILE).read_bytes())
def quantized_model(data, folder):
    put(folder / "saved" / "config.json", (SAVED / "config.json").read_bytes())
    run_model(put(folder / "saved" / quantized.WEIGHTS_FILE, data).parent)


@target(
    {"version": 1, "panel_width": 8, "matrices": {"w": ["int4", 3, 40, False]}},
    {"version": 1, "panel_width": 16, "matrices": {"w": ["int4", 9, 32, True], "b": ["int8", 2, 20, False]}},
)
def quantized_metadata(data, folder):
    """The input is the file's description of its matrices."""
    sizes = {"w": 352 if b"16" in data else 320, "b": 608}
    tensors = {name: np.full(size, 7, np.uint8) for name, size in sizes.items()}
    save(tensors, folder / "quantized.safetensors", metadata={quantized.KEY: data.decode(errors="replace")})
    checkpoint = open_checkpoint(folder / "quantized.safetensors")
    for name, (_, shape, _) in checkpoint.entries.items():
        assert checkpoint.raw(name).shape == shape


def read_every_row(path):
    source = open_source(path, DataConfig(), "train")
    try:
        for index in range(len(source)):
            source[index]
    except BudwoodError as error:
        raise AssertionError("a row passed the check, and then could not be read") from error


TOOL_CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
ROWS = (
    {"prompt": "Q", "completion": "é"},
    {"instruction": "Q", "input": "", "output": "A", "history": [["Q", "A"]], "system": "S"},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Q"}]},
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL], "weight": 1},
        ],
        "tools": [TOOL_CALL],
    },
)


@target(*ROWS, list(ROWS[:2]), b'{"text": "a"}\r\n\r\n{"text": "b"}', '[\n{"text": "é"}]'.encode("utf-16"))
def data_json(data, folder):
    read_every_row(put(folder / "train.jsonl", data))


@target(
    b'prompt,completion\r\n"a,""b""\nc",d\r\n',
    b"A title\n\nid;text\n1;one\n",
    "instruction\toutput\né\tb\n".encode("utf-16"),
    b'messages\n"[{""role"":""user"",""content"":""Q""},{""role"":""assistant"",""content"":""A""}]"\n',
)
def data_table(data, folder):
    read_every_row(put(folder / "train.csv", data))


@target(b"One line.\n\nAnother,\r\nand more.", "é\n".encode("utf-32"), b"prompt\tcompletion\na\tb\n")
def data_text(data, folder):
    read_every_row(put(folder / "train.txt", data))


CALLS = [ToolCall("weather", {"city": 'a "b"\né', "unit": {"k": [True, None, -1.5]}}), ToolCall("clock", {})]


@target(
    *(
        bytes([number, 3]) + f"{before}{format.write(CALLS)}".encode()
        for number, format in enumerate(FORMATS.values())
        for before in ("", "<think>Cold?</think> Let me see.\n")
    ),
    b"\0\x11<tool_call>```json\n{name: 'f', 'arguments': '{\"x\": \"\\\\ud83d\\\\ude00\",}'}```</tool_call>",
    b"\2\1<|python_tag|>[weather(city='\\x41', unit=(1, None))]<|python_end|>",
    b'\3\x21[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS] [{"name": "g"}]',
)
def reply(data, folder):
    """The first byte chooses the format. The second gives the pieces' size, the tools and an open thought."""
    number, choices = data[:2].ljust(2, b"\0")
    format, text = list(FORMATS)[number % len(FORMATS)], data[2:].decode(errors="replace")
    tools, prompt = [WEATHER, CLOCK] if choices & 0x10 else None, "<think>" if choices & 0x20 else ""
    whole = parse_reply(text, format, tools, prompt)
    assert streamed(text, range(0, len(text), 1 + choices % 0x10), format, tools, prompt) == whole
    json.dumps(whole.to_message(), allow_nan=False, ensure_ascii=False).encode()
