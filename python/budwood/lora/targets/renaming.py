"""An image model's modules under its other set of names, with fused layers split or joined."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from budwood.errors import UnsupportedError
from budwood.lora.algebra.changes import Product
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import select_rows, with_product
from budwood.lora.names import Target
from budwood.lora.targets.layouts import Architecture, diffusers_parts, find_architecture, original_flux_layer


def denoiser_of(modules: Iterable[Module]) -> tuple[Architecture | None, bool]:
    """The denoiser's architecture, and whether its layers have their original names and not diffusers'."""
    return find_architecture(module.target.path for module in modules if not module.target.component)


def with_diffusers_names(modules: Sequence[Module]) -> list[Module]:
    """The modules under diffusers' names. A fused layer's parts share its down factor."""
    architecture, original = denoiser_of(modules)
    renamed = []
    for module in modules:
        if module.target.component == "text_encoder_3" and architecture == "flux":  # kohya's number for T5
            renamed.append(module.renamed(module.target._replace(component="text_encoder_2")))
        elif module.target.component or not original:
            renamed.append(module)
        else:
            for path, rows in diffusers_parts(module.target.path, module.rows):
                part = module if rows is None else select_rows(module, rows)
                renamed.append(part.renamed(module.target._replace(path=path)))
    return renamed


def fused_for_flux(modules: Sequence[Module]) -> list[Module] | None:
    """Flux's modules under the original names, or None if one is more than a plain pair of factors."""
    groups: dict[tuple[str, int], list[Module]] = defaultdict(list)
    others = []
    for module in modules:
        if module.target.component:
            component = module.target.component.replace("_2", "_3")
            others.append(module.renamed(module.target._replace(component=component)))
        elif module.tensors.keys() == {"up", "down"} and (
            layer := original_flux_layer(module.target.path, module.rows)
        ):
            groups[layer].append(module)
        else:
            return None
    return others + [_fuse(path, rows, members) for (path, rows), members in groups.items()]


def _fuse(path: str, rows: int, members: list[Module]) -> Module:
    """Stack the down factors under a block-diagonal up factor, unless the parts already share one."""
    places = dict(diffusers_parts(path, rows))
    first = members[0]
    if len(places) == 1 and places.get(first.target.path) is None:
        return first.renamed(Target("", path))
    downs = [member.tensors["down"] for member in members]
    if len({down.shape[1:] for down in downs}) > 1:
        raise UnsupportedError(f"the parts of {path} cannot be fused: their inputs differ in width")
    shared = all(np.array_equal(down.read(), downs[0].read()) for down in downs[1:])
    rank = downs[0].shape[0] if shared else sum(down.shape[0] for down in downs)

    def compute() -> Product:
        up, start = np.zeros((rows, rank), np.float32), 0
        for member in members:
            part = member.stored_change().factored()
            up[places[member.target.path], start : start + len(part.down)] = part.up * np.float32(part.scale)
            start += 0 if shared else len(part.down)
        return Product(up, np.concatenate([down.read() for down in (downs[:1] if shared else downs)]))

    whole = replace(first.renamed(Target("", path)), shape=(rows, *downs[0].shape[1:]))
    return with_product(whole, rank, compute)
