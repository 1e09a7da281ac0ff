"""The trainable adapter: choosing its layers, starting from an earlier one, and saving it for PEFT."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from budwood import nn
from budwood.errors import InvalidArgumentError, UnsupportedError
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.module import Module
from budwood.lora.formats.peft import save_peft
from budwood.lora.names import ending_in
from budwood.models.adapters import check_adapter, in_own_names
from budwood.models.base import PreTrainedModel
from budwood.models.config import WRAPPER
from budwood.models.layers import SparseMLP
from budwood.models.loading.pooled import as_saved_adapter
from budwood.models.replacing import replaces_weights
from budwood.tensors.random import keyed
from budwood.training.config import FinetuneConfig
from budwood.training.data.config import flag

DEFAULT_RANK = 8
_ALL_LINEAR = "all-linear"


def add_adapter(model: PreTrainedModel, config: FinetuneConfig) -> dict[str, Any]:
    """Attach a new adapter. Returns what identifies it in a checkpoint."""
    rank = config.rank or DEFAULT_RANK
    alpha = config.alpha or 2.0 * rank
    layers, paths = model.adaptable(), choose_layers(model, config)
    with keyed(config.seed, 0):  # steps count from 1
        for path in paths:
            layers[path].add_lora(
                rank, alpha, dropout=config.dropout, use_rslora=config.rslora, use_dora=config.dora
            )
    targets = hashlib.sha256(",".join(paths).encode()).hexdigest()
    shape = {"rank": rank, "alpha": alpha, "rslora": config.rslora, "dora": config.dora, "targets": targets}
    return {"adapter": None} | shape


def continue_adapter(model: PreTrainedModel, config: FinetuneConfig, adapter: Adapter) -> dict[str, Any]:
    """Attach a copy of an earlier adapter. Returns what identifies it in a checkpoint."""
    if whole := [module.name for module in adapter.modules.values() if replaces_weights(module)]:
        raise UnsupportedError(
            f"the adapter replaces or adds to more than low-rank factors ({whole[0]}), so it cannot be "
            "trained further; bake it into the model with `budwood lora bake`, and train a new one on that"
        )
    check_adapter(model, adapter := in_own_names(model, adapter))
    modules = adapter.modules.values()
    rslora = any(m.alpha is not None and m.alpha != m.alpha_for(rslora=False) for m in modules)
    if len({module.is_dora for module in modules}) > 1:
        raise UnsupportedError("only some of the adapter's layers are DoRA, which a PEFT folder cannot hold")
    layers, digest = model.adaptable(), hashlib.sha256()
    for path, module in sorted(adapter.modules.items()):
        (down, up), alpha, dora = module.factors(), module.alpha_for(rslora=rslora), module.is_dora
        for name, value in {"rank": len(down), "alpha": alpha, "rslora": rslora, "dora": dora}.items():
            if getattr(config, name) and getattr(config, name) != value:
                raise InvalidArgumentError(
                    f"the adapter's {name} is {value} and stays so; leave out {flag(name)}"
                )
        with keyed(0):  # the random start is overwritten, and should not use up the caller's stream
            lora = layers[path].add_lora(
                len(down), alpha, dropout=config.dropout, use_rslora=rslora, use_dora=dora
            )
        digest.update(f"{path} {lora.scale}".encode())
        for parameter, values in (
            (lora.lora_A, down),
            (lora.lora_B, up),
            (lora.magnitude, module.magnitude()),
        ):
            if parameter is not None and values is not None:
                parameter.detach().numpy()[...] = values
                digest.update(values.tobytes())
    return {"adapter": digest.hexdigest()}


def save_adapter(
    model: PreTrainedModel, folder: Path, base: str, dropout: float, facts: Mapping[str, object]
) -> None:
    """Write the model's adapter as a PEFT folder, with the facts of its training that `inspect` shows."""
    layers = model.adaptable()
    attached = {path: layer.lora for path, layer in layers.items() if layer.lora is not None}
    modules = [
        Module.from_factors(
            path,
            lora.lora_A.detach().numpy(),
            lora.lora_B.detach().numpy(),
            lora.scale,
            alpha=lora.alpha,
            magnitude=None if lora.magnitude is None else lora.magnitude.detach().numpy(),
            embedding=lora.embedding,
        )
        for path, lora in attached.items()
    ]
    names = sorted({path.rpartition(".")[2] for path in attached})
    # PEFT would also find a short name in a vision tower, or in routed experts.
    has_more = model.config.has(WRAPPER) or any(isinstance(module, SparseMLP) for module in model.modules())
    is_short = not has_more and ending_in(names, layers) == list(attached)
    peft_config = {
        "base_model_name_or_path": base,
        "task_type": "CAUSAL_LM",
        "target_modules": names if is_short else sorted(attached),
        "use_rslora": any(lora.use_rslora for lora in attached.values()),
        "lora_dropout": dropout,
        "fan_in_fan_out": any(map(model.stores_transposed, attached)),
    }
    adapter = Adapter.of(modules, peft_config, {name: str(value) for name, value in facts.items()})
    save_peft(folder, as_saved_adapter(model, adapter) if model.pooled_head else adapter)


def choose_layers(model: PreTrainedModel, config: FinetuneConfig) -> list[str]:
    """The paths of the layers that a new adapter changes."""
    head = [step.path for step in model.pooled_head.steps] if model.pooled_head else []
    layers = {path: layer for path, layer in model.adaptable().items() if path not in head}
    names = _ALL_LINEAR if config.target_modules is None else config.target_modules
    chosen: set[str] = set()
    for name in names.replace(",", " ").split() if isinstance(names, str) else names:
        if name == _ALL_LINEAR:
            found = [
                path for path, layer in layers.items() if isinstance(layer, nn.Linear) and path != "lm_head"
            ]
        elif not (found := ending_in([name], layers)):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
            raise InvalidArgumentError(f"the model has no layer called {name!r}; choose from {known}")
        chosen.update(found)
    blocks = _parse_blocks(config.layers, model.num_layers)
    # The embeddings and the head belong to no block, so naming them is enough.
    paths = [path for path in layers if path in chosen and _block_of(path) in {None, *blocks}]
    if not paths:
        raise InvalidArgumentError("--target-modules and --layers leave no layer to train")
    return paths


def _block_of(path: str) -> int | None:
    return next((int(part) for part in path.split(".") if part.isdecimal()), None)


def _parse_blocks(choice: str | Sequence[int] | None, count: int) -> set[int]:
    if choice is None:
        return set(range(count))
    blocks: set[int] = set()
    listed = isinstance(choice, Iterable) and not isinstance(choice, str)
    for part in map(str, choice if listed else str(choice).split(",")):
        match = re.fullmatch(r"(\d{1,9})(?:(-)(\d{1,9})?)?", part.replace(" ", ""))
        if match is None or int(match[3] or match[1]) < int(match[1]):
            raise InvalidArgumentError(
                f"--layers takes numbers and ranges such as 0-3,8 or 20-; got {part!r}"
            )
        first = int(match[1])
        last = int(match[3] or count - 1) if match[2] else first
        if max(first, last) >= count:
            raise InvalidArgumentError(f"--layers asks for {part}, but the model has blocks 0 to {count - 1}")
        blocks.update(range(first, last + 1))
    return blocks
