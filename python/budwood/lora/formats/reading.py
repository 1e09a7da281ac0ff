"""Reading any convention into an `Adapter`: group the keys into modules, then settle each one's scale."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from budwood.errors import FormatError
from budwood.io.hub import find_adapter
from budwood.io.paths import StrPath
from budwood.io.text import parse_json, read_json_object
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.kinds import HalfPairedError, Layout, MisshapenError, find_layout
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.module import Module
from budwood.lora.formats import config as configs
from budwood.lora.formats.containers import CONFIG_FILE, WEIGHT_FILES, Container, find_weights, open_container
from budwood.lora.formats.gguf import with_model_names
from budwood.lora.formats.keys import EMBEDDED_CONFIG_KEY, PATHS_KEY, PEFT_PREFIX, parse_key
from budwood.lora.names import Target, local_if_file, natural_order, parse_target
from budwood.wording import counted

ASSUMED = "assumed: no alpha is stored"

_SYNONYMS = {"w_norm": "diff", "b_norm": "diff_b"}
_PLAIN_ROLES = {"set_weight", "set_bias", "base"}


@dataclass(slots=True)
class _Group:
    """The tensors of one module by role, as the file has them."""

    literal: bool
    spelling: str = ""
    tensors: dict[str, LazyTensor] = field(default_factory=dict)


class _Findings(dict[Problem, list[str]]):
    """Problems, each with the modules that share it."""

    def add(self, severity: Literal["error", "warning"], code: str, message: str, *modules: str) -> None:
        self.setdefault(Problem(severity, code, message), []).extend(modules)


def load(path: Adapter | StrPath, *, base: StrPath | None = None) -> Adapter:
    """Open an adapter in any convention: a file, a PEFT or MLX folder, or a PEFT adapter's hub name.

    A container that cannot be read raises. Anything else that is wrong is listed in `.problems`.
    `base`, a model's name or folder, gives the head counts that a GGUF adapter may lack.
    An adapter that is already open is returned as it is.
    """
    return path if isinstance(path, Adapter) else read(find_adapter(local_if_file(path)), base)


def read(path: Path, base: StrPath | None = None, *, with_scales: bool = True) -> Adapter:
    """Open a local adapter. Without its scales, only the header is read: names, kinds and shapes."""
    weights = find_weights(path)
    container = open_container(weights)
    try:
        adapter = _assemble(weights, container, with_scales)
    except FormatError as error:
        raise error if CONFIG_FILE in str(error) else FormatError(f"{path}: {error}") from None
    return with_model_names(adapter, base) if adapter.container == "gguf" else adapter


def _group(tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, _Group], list[str]]:
    groups: dict[str, _Group] = {}
    unrecognised = []
    for key, tensor in tensors.items():
        # PEFT may also save the layer that a module replaced, and the module a second time.
        plain = re.sub(r"\.modules_to_save(\.\w+)?(?=\.(weight|bias)$)", "", key)
        if ".original_module." in key or (plain != key and plain in tensors):
            continue
        if not (parsed := parse_key(key)):
            unrecognised.append(key)
            continue
        group = groups.setdefault(parsed.module, _Group(literal=key.startswith(PEFT_PREFIX)))
        role = _SYNONYMS.get(parsed.role, parsed.role)
        if role in group.tensors:
            unrecognised.append(key)  # such as a second adapter saved from the same live model
            continue
        group.tensors[role] = tensor
        group.spelling = group.spelling or parsed.spelling
    return groups, unrecognised


def _assemble(path: Path, container: Container, with_scales: bool) -> Adapter:
    groups, unrecognised = _group(container.tensors)
    spellings = [group.spelling for group in groups.values() if group.spelling]
    convention = max(sorted(set(spellings)), key=spellings.count, default="")
    config = _sibling_config(path, convention)
    if config:
        convention = "mlx" if configs.is_mlx(config) else convention if convention == "kohya" else "peft"
    foreign = configs.foreign_kind(config)
    if foreign:
        for key in unrecognised:
            name, _, role = key.removeprefix(PEFT_PREFIX).rpartition(".")
            groups.setdefault(name or role, _Group(literal=True)).tensors[role] = container.tensors[key]
        unrecognised = []
    elif not config and not convention and all(g.tensors.keys() <= _PLAIN_ROLES for g in groups.values()):
        groups, unrecognised = {}, list(container.tensors)

    findings = _Findings()
    paths = _metadata_object(container.metadata, PATHS_KEY)
    modules, alphas = {}, {}
    for name in sorted(groups, key=natural_order):
        group = groups[name]
        if "alpha" in group.tensors:
            alphas[name] = group.tensors.pop("alpha")
        target = parse_target(name, literal=group.literal or bool(config and not name.startswith("lora_")))
        if isinstance(dotted := paths.get(name), str) and dotted.replace(".", "_") == target.flat[1]:
            target = Target(target.component, dotted)
        modules[name] = _module(name, target, group, foreign, findings)
    embedded = _metadata_object(container.metadata, EMBEDDED_CONFIG_KEY)
    if with_scales:
        modules.update(_scaled(modules, alphas, config, embedded, container.metadata, convention, findings))

    obstacles = [*configs.obstacles(config)]
    _check_file(container, modules, unrecognised, obstacles, findings)
    if convention in ("peft", "mlx") and not config and not embedded and not alphas:
        message = f"there is no {CONFIG_FILE} beside it, and only that holds the scale; 1 is assumed"
        findings.add("warning", "no-config", message)
    return Adapter(
        path,
        container.format,
        convention or ("kohya" if modules else "none"),
        modules,
        container.tensors,
        container.metadata,
        config,
        tuple(unrecognised),
        tuple(replace(problem, modules=tuple(names)) for problem, names in findings.items()),
        tuple(obstacles),
    )


def _sibling_config(weights: Path, convention: str) -> dict[str, Any]:
    """The config beside a file, unless the file is not the adapter that the config describes."""
    path = weights.with_name(CONFIG_FILE)
    belongs = weights.name.endswith(WEIGHT_FILES) or convention in ("peft", "mlx")
    return read_json_object(path, max_characters=1 << 24) if belongs and path.exists() else {}


def _metadata_object(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    value = parse_json(metadata[key], f"the metadata's `{key}`") if key in metadata else {}
    if not isinstance(value, dict):
        raise FormatError(f"the metadata's `{key}` should be a JSON object")
    return value


def _module(name: str, target: Target, group: _Group, foreign: str | None, findings: _Findings) -> Module:
    tensors, embedding = _oriented(group, target)
    fault = None
    if group.spelling == "mlx" and any(len(tensor.shape) == 3 for tensor in tensors.values()):
        foreign = "stacked-experts"
    try:
        if foreign and not tensors.keys() <= _PLAIN_ROLES:
            layout = Layout(foreign)
        else:
            layout = find_layout({role: tensor.shape for role, tensor in tensors.items()})
    except (HalfPairedError, MisshapenError) as error:
        layout, fault = Layout(error.code), str(error)
        findings.add("error", error.code, f"a module is {error.code}, as {error}", name)
    module = Module(
        name, target, layout.algorithm, tensors, layout.shape, layout.rank, embedding=embedding, fault=fault
    )
    return module if module.is_computed else replace(module, scale=None, scale_source="unknown")


def _oriented(group: _Group, target: Target) -> tuple[dict[str, LazyTensor], bool]:
    """The tensors turned so that `up @ down` has the weight's shape, and whether that is an embedding."""
    embedding = target.is_embedding or not group.tensors.keys().isdisjoint(("embedding_a", "embedding_b"))
    turns = {"embedding_a": ("up", True), "embedding_b": ("down", True)}
    if embedding:
        turns |= {"lora_a": ("up", False), "lora_b": ("down", False)}
    else:
        turns |= {"lora_a": ("down", True), "lora_b": ("up", True)}
    if embedding and group.spelling == "gguf":
        turns |= {"down": ("up", False), "up": ("down", True)}
    tensors = {}
    for stored_role, tensor in group.tensors.items():
        role, transposed = turns.get(stored_role, (stored_role, False))
        tensors[role] = tensor.transposed() if transposed else tensor
    if "embedding_a" in group.tensors and "magnitude" in tensors:  # PEFT has one for each column
        tensors["magnitude"] = tensors["magnitude"].reshaped(1, tensors["magnitude"].size)
    elif group.spelling in ("peft", "diffusers") and "magnitude" in tensors:  # [1, out, 1, 1] in convolutions
        tensors["magnitude"] = tensors["magnitude"].reshaped(tensors["magnitude"].size)
    return tensors, embedding


def _scaled(
    modules: Mapping[str, Module],
    alphas: Mapping[str, LazyTensor],
    config: configs.Config,
    embedded: configs.Config,
    metadata: Mapping[str, str],
    convention: str,
    findings: _Findings,
) -> dict[str, Module]:
    """The factored modules with their scales: from an alpha tensor, else a config, else the convention."""
    factored = [module for module in modules.values() if module.is_factored]
    settings = _settings(factored, config, embedded) if convention != "mlx" else {}
    scaled = {}
    for module in factored:
        name, rank = module.name, module.rank
        alpha, configured_rank = None, None
        if name in settings and name not in alphas:
            setting = settings[name]
            alpha, configured_rank = setting.alpha, setting.rank
            scale, source = setting.scale(rank or max(int(setting.rank), 1))
        elif rank is None:
            scale, source = 1.0, "1: both LoKr factors are whole"
        elif name in alphas:
            alpha = _read_alpha(name, alphas[name], rank, findings)
            scale, source = alpha / rank, "alpha tensor / rank"
        elif convention == "mlx" and config:
            configured_rank, scale = configs.mlx_setting(config)
            source = "config scale"
        elif convention == "gguf" and (alpha := _finite(metadata.get("adapter.lora.alpha")) or None):
            scale, source = alpha / rank, "GGUF alpha / rank"
        else:
            scale, source = 1.0, ASSUMED
            if (trained := _finite(metadata.get("ss_network_alpha"))) not in (None, rank):
                message = f"it was trained with alpha {trained:g} but stores none, so loaders use scale 1"
                findings.add("warning", "lost-alpha", message, name)
        if rank and configured_rank not in (None, rank):
            message = f"the config gives rank {configured_rank}, but the tensors have rank {rank}"
            findings.add("error", "config", message, name)
        scaled[name] = replace(module, scale=scale, scale_source=source, alpha=alpha)
    return scaled


def _settings(
    modules: list[Module], config: configs.Config, embedded: configs.Config
) -> dict[str, configs.Setting]:
    """Each module's setting, from the config file or from its component's part of diffusers' metadata."""
    by_prefix: dict[str, list[Module]] = defaultdict(list)
    for module in modules:
        by_prefix[module.name.removesuffix(module.target.path)].append(module)
    settings: dict[str, configs.Setting] = {}
    for prefix, members in by_prefix.items():
        own = {key.removeprefix(prefix): value for key, value in embedded.items() if key.startswith(prefix)}
        chosen = config or next((c for c in (own, embedded) if "r" in c or "lora_alpha" in c), config)
        if chosen:
            found = configs.settings(chosen, [module.target.path for module in members])
            settings.update(zip((module.name for module in members), found, strict=True))
    return settings


def _read_alpha(name: str, tensor: LazyTensor, rank: int, findings: _Findings) -> float:
    if tensor.size != 1:
        findings.add("error", "misshapen", "an alpha is not a single number", name)
        return rank
    alpha = float(tensor.read().item())
    if not math.isfinite(alpha):
        findings.add("error", "non-finite", "an alpha is NaN or infinite", name)
        return rank
    if alpha == 0:
        message = "alpha is zero, which LyCORIS and Budwood read as scale 1, but ComfyUI as no effect"
        findings.add("warning", "zero-alpha", message, name)
    return alpha or rank


def _finite(text: str | None) -> float | None:
    number = float(text) if text and re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", text) else math.inf
    return number if math.isfinite(number) else None


def _check_file(
    container: Container,
    modules: Mapping[str, Module],
    unrecognised: list[str],
    obstacles: list[str],
    findings: _Findings,
) -> None:
    if not container.tensors:
        findings.add("error", "empty", "the file is empty: a valid container with no tensors")
    elif not modules:
        count = counted(len(container.tensors), "tensor")
        message = f"it holds no adapter, only {count} with other names; is it a whole model?"
        findings.add("error", "no-adapter", message)
    elif unrecognised:
        message = f"no module takes {counted(len(unrecognised), 'key')}, which loaders may ignore"
        findings.add("warning", "unrecognised-keys", message, *unrecognised)
    others = [module for module in modules.values() if not module.is_computed and not module.fault]
    for kind in sorted({module.kind for module in others}):
        names = [module.name for module in others if module.kind == kind]
        findings.add("warning", "other-kind", f"{kind} is recognised, but its change is not computed", *names)
    for obstacle in obstacles:
        findings.add("warning", "not-plain", obstacle)
    for remark in container.remarks:
        findings.add("warning", "container", remark)
