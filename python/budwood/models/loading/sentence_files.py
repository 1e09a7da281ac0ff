"""What a sentence-transformers folder says: its pooling, dense layers, length limit and prompts."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import get_args

from budwood import _core
from budwood.errors import FormatError, UnsupportedError
from budwood.io.atomic import copy_file, write_json
from budwood.io.text import parse_json, read_text
from budwood.models.config import Config, read_config
from budwood.models.heads import Dense, PooledHead
from budwood.models.pooling import Pooling, PoolingMode

MODULES_FILE = "modules.json"
DENSE_PREFIX = "dense_modules."  # in a model, before the name of a dense layer's folder
_TRANSFORMER_FILE = "sentence_bert_config.json"
_MODEL_FILE = "config_sentence_transformers.json"

_OLD_POOLING_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": _core.Unary.tanh,
    "ReLU": _core.Unary.relu,
    "GELU": _core.Unary.gelu,
    "SiLU": _core.Unary.silu,
    "Sigmoid": _core.Unary.sigmoid,
}


@dataclass(frozen=True)
class TextSettings:
    """How a model's authors prepare a text for it."""

    max_length: int | None = None
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    dimensions: int | None = None
    activation: str | None = None  # the class that turns a cross-encoder's logit into its score

    @staticmethod
    def read(folder: Path) -> "TextSettings":
        """The settings in a folder, which may have none."""
        transformer = read_config(folder / _TRANSFORMER_FILE, optional=True)
        model = read_config(folder / _MODEL_FILE, optional=True)
        prompts = {name: prompt or "" for name, prompt in model.section("prompts").items()}
        if not all(isinstance(prompt, str) for prompt in prompts.values()):
            model.reject("prompts", "texts by name")
        poolings = [path for kind, path in _modules(folder) if kind == "Pooling"]
        return TextSettings(
            transformer.count("max_seq_length") if transformer.has("max_seq_length") else None,
            transformer.flag("do_lower_case"),
            prompts,
            model.choice("default_prompt_name", prompts) if model.has("default_prompt_name") else "",
            all(read_config(folder / path / "config.json").flag("include_prompt", True) for path in poolings),
            model.count("truncate_dim") if model.has("truncate_dim") else None,
            model.get("activation_fn"),
        )


def read_sentence_head(folder: Path, width: int) -> PooledHead | None:
    """The modules after the transformer, if the folder lists any. A dense layer's path names its folder."""
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds in ([], ["Transformer"]):
        return None
    normalize = kinds[-1] == "Normalize"
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2 : len(kinds) - normalize]) - {"Dense"}:
        raise UnsupportedError(
            f"{folder / MODULES_FILE} lists {', '.join(kinds)!a:.200}; Budwood runs a Transformer, "
            "a Pooling, any Dense layers and a Normalize, in that order"
        )
    if modules[0][1]:
        raise UnsupportedError(
            f"{folder} keeps its transformer in {modules[0][1]!a:.80}, as early versions of "
            "sentence-transformers did; load it with a recent one, and save it again"
        )
    pooling = _read_pooling(read_config(folder / modules[1][1] / "config.json"))
    width *= len(pooling.modes)
    steps = []
    for _, path in modules[2 : len(kinds) - normalize]:
        steps.append(_read_dense(read_config(folder / path / "config.json"), path, width))
        width = steps[-1].outputs
    return PooledHead(pooling, tuple(steps), normalize)


def write_sentence_files(folder: Path, source: Path, head: PooledHead, width: int) -> None:
    """Describe an embedding model as `source` does, if it does. The dense layers' weights are left out."""
    if modules := _modules(source)[1:]:
        _copy(source, folder, MODULES_FILE, *(f"{path}/config.json" for _, path in modules))
        return
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    flags = {flag: mode in head.pooling.modes for mode, flag in _OLD_POOLING_FLAGS.items()}
    write_json(folder / MODULES_FILE, listed)
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": width} | flags)


def copy_text_settings(folder: Path, source: Path) -> None:
    """Copy the length limit and the prompts."""
    _copy(source, folder, _TRANSFORMER_FILE, _MODEL_FILE)


def _copy(source: Path, folder: Path, *names: str) -> None:
    for name in names:
        if (source / name).is_file():
            copy_file(source / name, folder / name)


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class, and its subfolder."""
    if not (file := folder / MODULES_FILE).is_file():
        return []
    listed = parse_json(read_text(file), str(file))
    if not isinstance(listed, list) or not all(
        isinstance(module, dict) and all(isinstance(module.get(name), str) for name in ("type", "path"))
        for module in listed
    ):
        raise FormatError(f"{file} must list modules, each with a type and a path")
    for path in (module["path"] for module in listed):
        if path and (PurePosixPath(path).name != path or "." in path or "\0" in path):
            raise FormatError(f"{file}: a module's path must be a plain folder's name, not {path!a:.80}")
    return [(module["type"].rpartition(".")[2], module["path"]) for module in listed]


def _read_pooling(config: Config) -> Pooling:
    if not config.has("pooling_mode"):
        return Pooling(tuple(m for m, flag in _OLD_POOLING_FLAGS.items() if config.flag(flag)) or ("mean",))
    given = config["pooling_mode"]
    modes = given if isinstance(given, list) else [given]
    if not modes or any(mode not in get_args(PoolingMode) for mode in modes):
        config.reject("pooling_mode", f"among {', '.join(get_args(PoolingMode))}")
    return Pooling(tuple(modes))


def _read_dense(config: Config, path: str, inputs: int) -> Dense:
    config.refuse("use_residual")
    config.choice("module_input_name", {"sentence_embedding": None}, "sentence_embedding")
    if config.count("in_features") != inputs:
        config.reject("in_features", f"{inputs}, the width of what comes before it")
    name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    activation = (config | {"activation_function": name}).choice("activation_function", _ACTIVATIONS)
    outputs, bias = config.count("out_features"), config.flag("bias", True)
    return Dense(f"{DENSE_PREFIX}{path}.linear", inputs, outputs, bias, activation)
