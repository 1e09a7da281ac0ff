"""PEFT folders, and an adapter as plain arrays for a language model to run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, UnsupportedError
from budwood.io.atomic import write_json
from budwood.io.paths import StrPath, as_path
from budwood.io.safetensors.writer import write_tensors
from budwood.lora.adapter import Adapter, Module, some
from budwood.lora.formats.config import contradictions
from budwood.lora.formats.containers import CONFIG_FILE, WEIGHT_FILES
from budwood.lora.formats.keys import PEFT_PREFIX
from budwood.lora.formats.reading import load

__all__ = ["LowRank", "load_for_model", "save_peft"]

Floats = NDArray[np.float32]
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class LowRank:
    """One layer's branch, `scale * up @ down`, with `down` as `[rank, in]` and `up` as `[out, rank]`.

    An embedding's inputs are its vocabulary. `magnitude` is DoRA's, one for each output.
    """

    down: Floats
    up: Floats
    scale: float
    alpha: float
    magnitude: Floats | None = None
    embedding: bool = False

    @property
    def rank(self) -> int:
        """The size of the inner axis."""
        return len(self.down)


def load_for_model(path: StrPath, base: StrPath | None = None) -> dict[str, LowRank]:
    """An adapter's branches by module path, as transformers names it.

    Whatever a model could not reproduce from them is refused by name. PEFT saves a copy of an adapted
    embedding or head; given `base`, the model's folder, a copy that differs from the model is refused too.
    """
    adapter = load(path, base=base)
    adapter.require_usable("run")
    if reason := next(iter(_reasons_to_refuse(adapter)), None):
        raise UnsupportedError(f"cannot run {adapter.path}: {reason}")
    if adapter.convention == "peft":
        for problem in contradictions(adapter.config, list(adapter.modules.values())):
            if problem.severity == "error":
                raise FormatError(f"cannot run {adapter.path}: {problem}")
    if base is not None:
        _require_same_base(adapter, base)
    return {module.target.name: _branch(module, adapter.path) for module in adapter.modules.values()}


def save_peft(
    folder: StrPath,
    branches: Mapping[str, LowRank],
    *,
    base_model: str | None = None,
    target_modules: Sequence[str] | None = None,
    use_rslora: bool = False,
    dropout: float = 0.0,
    fan_in_fan_out: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a causal language model's adapter into a folder; equal arguments give equal bytes.

    Each of the two files is written atomically, and the folder's other files are left alone. The scales
    follow from the alphas and `use_rslora`. `target_modules` defaults to the branches' full paths.
    """
    tensors = {}
    for path, branch in branches.items():
        down, up = factor_keys(path, embedding=branch.embedding)
        tensors[down], tensors[up] = branch.down, branch.up
        if branch.magnitude is not None:
            tensors[f"{PEFT_PREFIX}{path}.lora_magnitude_vector"] = branch.magnitude
    config = {
        **lora_config({path: (branch.rank, branch.alpha) for path, branch in branches.items()}),
        "base_model_name_or_path": base_model,
        "task_type": "CAUSAL_LM",
        "lora_dropout": dropout,
        "fan_in_fan_out": fan_in_fan_out,
        "use_rslora": use_rslora,
        "use_dora": any(branch.magnitude is not None for branch in branches.values()),
    }
    if target_modules is not None:
        config["target_modules"] = sorted(target_modules)
    write_tensors(as_path(folder) / WEIGHT_FILES[0], tensors, {**(metadata or {}), "format": "pt"}, {})
    write_config(as_path(folder), config)


def factor_keys(path: str, *, embedding: bool, prefix: str = PEFT_PREFIX) -> tuple[str, str]:
    """The keys of a layer's A and B."""
    if embedding:
        return f"{prefix}{path}.lora_embedding_A", f"{prefix}{path}.lora_embedding_B"
    return f"{prefix}{path}.lora_A.weight", f"{prefix}{path}.lora_B.weight"


def lora_config(ranks_and_alphas: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """A config with the commonest rank and alpha, and a pattern for each path that has another."""
    paths = sorted(ranks_and_alphas)
    ranks = {path: ranks_and_alphas[path][0] for path in paths}
    alphas = {path: _plain_number(ranks_and_alphas[path][1]) for path in paths}
    rank, alpha = _commonest(ranks, 8), _commonest(alphas, 8)
    # A pattern also matches any path that ends with it, unless it is anchored.
    suffixes = {path[dot.end() :] for path in paths for dot in re.finditer(r"\.", path)}
    keys = {path: "^" * (path in suffixes) + ".".join(map(re.escape, path.split("."))) for path in paths}
    return {
        "peft_type": "LORA",
        "inference_mode": True,
        "bias": "none",
        "target_modules": paths,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {keys[path]: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {keys[path]: own for path, own in alphas.items() if own != alpha},
    }


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Write a config with its fields sorted. Patterns keep their order, which matters."""
    write_json(folder / CONFIG_FILE, dict(sorted(config.items())))


def _commonest(values: Mapping[str, _T], default: _T) -> _T:
    return Counter(values.values()).most_common(1)[0][0] if values else default


def _plain_number(number: float) -> float:
    return round(number) if abs(number - round(number)) <= 1e-12 * abs(number) else number


def _reasons_to_refuse(adapter: Adapter) -> list[str]:
    bake = "bake it into the model with `budwood lora bake`"
    reasons = [
        str(problem) for problem in adapter.problems if problem.code in ("no-config", "unrecognised-keys")
    ]
    for module in adapter.modules.values():
        if "set_weight" in module.tensors:
            reasons.append(f"it replaces the whole of {module.name} (`modules_to_save`); {bake}")
        elif module.changes_bias:
            option = "lora_bias" if "up_bias" in module.tensors else "bias"
            reasons.append(f"it changes the bias of {module.name} (`{option}`); {bake}")
        elif module.algorithm != "lora":
            cure = "rewrite it with `budwood lora convert --to peft --expand`"
            reasons.append(f"{module.name} is of kind {module.kind}, not a linear layer's LoRA; {cure}")
        elif module.is_dora and module.magnitude_axis != module.embedding:
            reasons.append(f"the DoRA magnitude of {module.name} runs along the inputs; {bake}")
        elif not module.target.dotted:
            cure = "restore them with `budwood lora convert --to peft --base MODEL`"
            reasons.append(f"the name {module.name} has lost its dots; {cure}")
    return reasons


def _require_same_base(adapter: Adapter, base: StrPath) -> None:
    if not (copies := [module for module in adapter.modules.values() if "base" in module.tensors]):
        return
    from budwood.lora.targets.base import open_base

    model = open_base(base)
    changed = []
    for module in copies:
        match = model.match(module)
        if match.placements:
            saved, weight = module.tensors["base"].read(), match.weight()
            # The copy may have been rounded to bf16 on its way through training.
            if saved.shape != weight.shape or not np.allclose(saved, weight, rtol=2**-7, atol=1e-6):
                changed.append(module.name)
    if changed:
        raise UnsupportedError(
            f"cannot run {adapter.path}: it carries its own weights for {some(changed)} "
            "(`save_embedding_layers`), which differ from the model's; bake it in with `budwood lora bake`"
        )


def _branch(module: Module, path: Path) -> LowRank:
    arrays = {
        role: module.tensors[role].read() for role in ("down", "up", "magnitude") if role in module.tensors
    }
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise FormatError(f"cannot run {path}: {module.name} holds NaN or infinite values")
    if module.embedding:
        arrays["down"], arrays["up"] = arrays["up"].T, arrays["down"].T
    ready = {role: np.ascontiguousarray(array, np.float32) for role, array in arrays.items()}
    assert module.scale is not None
    return LowRank(
        ready["down"],
        ready["up"],
        module.scale,
        module.scale * len(ready["down"]) if module.alpha is None else module.alpha,
        ready["magnitude"].ravel() if module.is_dora else None,
        module.embedding,
    )
