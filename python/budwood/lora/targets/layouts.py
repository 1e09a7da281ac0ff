"""The two names that an image model's layer has: its original checkpoint's, and diffusers'.

The original checkpoints of Flux and OpenCLIP fuse several of diffusers' layers into one, by rows.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

Architecture = Literal["unet", "flux"]


class Part(NamedTuple):
    """One of diffusers' layers, and the rows of the original layer that it is; None means all, in order."""

    path: str
    rows: np.ndarray | None = None


def _unet_blocks() -> Iterator[tuple[str, str]]:
    """Stable Diffusion 1, 2 and XL all have two residual blocks on each level going down, and three up."""
    yield from {
        "input_blocks.0.0": "conv_in",
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
        "label_emb.0.0": "add_embedding.linear_1",
        "label_emb.0.2": "add_embedding.linear_2",
        "middle_block.0": "mid_block.resnets.0",
        "middle_block.1": "mid_block.attentions.0",
        "middle_block.2": "mid_block.resnets.1",
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
    }.items()
    for level in range(4):
        yield f"input_blocks.{3 * level + 3}.0.op", f"down_blocks.{level}.downsamplers.0.conv"
        for place in (1, 2):  # it follows the attention, on the levels that have one
            yield f"output_blocks.{3 * level + 2}.{place}.conv", f"up_blocks.{level}.upsamplers.0.conv"
        for place, kind in enumerate(("resnets", "attentions")):
            for i in range(2):
                yield f"input_blocks.{3 * level + i + 1}.{place}", f"down_blocks.{level}.{kind}.{i}"
            for i in range(3):
                yield f"output_blocks.{3 * level + i}.{place}", f"up_blocks.{level}.{kind}.{i}"


_UNET = dict(_unet_blocks())
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}

# By block, with `{}` for its number: an original layer's parts, each with its share of the rows.
_Table = dict[tuple[str, str], dict[str, dict[str, int]]]
_FLUX: _Table = {
    ("double_blocks.{}.", "transformer_blocks.{}."): {
        "img_attn.qkv": {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1},
        "txt_attn.qkv": {"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1},
        "img_attn.proj": {"attn.to_out.0": 1},
        "txt_attn.proj": {"attn.to_add_out": 1},
        "img_attn.norm.query_norm": {"attn.norm_q": 1},
        "img_attn.norm.key_norm": {"attn.norm_k": 1},
        "txt_attn.norm.query_norm": {"attn.norm_added_q": 1},
        "txt_attn.norm.key_norm": {"attn.norm_added_k": 1},
        "img_mlp.0": {"ff.net.0.proj": 1},
        "img_mlp.2": {"ff.net.2": 1},
        "txt_mlp.0": {"ff_context.net.0.proj": 1},
        "txt_mlp.2": {"ff_context.net.2": 1},
        "img_mod.lin": {"norm1.linear": 1},
        "txt_mod.lin": {"norm1_context.linear": 1},
    },
    ("single_blocks.{}.", "single_transformer_blocks.{}."): {
        "linear1": {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4},
        "linear2": {"proj_out": 1},
        "modulation.lin": {"norm.linear": 1},
        "norm.query_norm": {"attn.norm_q": 1},
        "norm.key_norm": {"attn.norm_k": 1},
    },
    ("", ""): {
        "img_in": {"x_embedder": 1},
        "txt_in": {"context_embedder": 1},
        "final_layer.linear": {"proj_out": 1},
        "final_layer.adaLN_modulation.1": {"norm_out.linear": 1},
        **{
            f"{source}_in.{layer}_layer": {f"time_text_embed.{embedder}_embedder.linear_{i}": 1}
            for source, embedder in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
            for i, layer in enumerate(("in", "out"), 1)
        },
    },
}
_OPEN_CLIP: _Table = {
    ("transformer.resblocks.{}.", "text_model.encoder.layers.{}."): {
        "attn.in_proj": {"self_attn.q_proj": 1, "self_attn.k_proj": 1, "self_attn.v_proj": 1},
        "attn.out_proj": {"self_attn.out_proj": 1},
        "mlp.c_fc": {"mlp.fc1": 1},
        "mlp.c_proj": {"mlp.fc2": 1},
    }
}
_SWAPPED_HALVES = "norm_out.linear"  # shift and scale, in the other order

_FUSED = {
    original + layer: {block + part: share for part, share in parts.items()}
    for (original, block), layers in (_FLUX | _OPEN_CLIP).items()
    for layer, parts in layers.items()
}
_FLUX_ORIGINALS = {
    block + part: original + layer
    for (original, block), layers in _FLUX.items()
    for layer, parts in layers.items()
    for part in parts
}
_BLOCK_NUMBER = re.compile(r"(?:(?<=blocks\.)|(?<=^text_model\.encoder\.layers\.))\d+(?=\.)")


def find_architecture(paths: Iterable[str]) -> tuple[Architecture | None, bool]:
    """The architecture that these paths belong to, if it is one of the two, and whether any is original."""
    templates = {_template(path)[0] for path in paths}
    heads = {template.partition(".")[0] for template in templates}
    if heads & {"input_blocks", "middle_block", "output_blocks"}:
        return "unet", True
    if heads & {"down_blocks", "mid_block", "up_blocks"}:
        return "unet", False
    if any("{}" in template for template in templates & _FUSED.keys() if "resblocks" not in template):
        return "flux", True
    return ("flux" if "single_transformer_blocks" in heads else None), False


def diffusers_parts(path: str, rows: int) -> list[Part]:
    """What diffusers makes of a layer with that many rows. Any other name comes back as it is."""
    template, index = _template(path)
    shares = _FUSED.get(template)
    if shares is None:
        return [Part(_renamed(path, _UNET, _RESNET))]
    unit, remainder = divmod(rows, sum(shares.values()))
    if remainder:
        return [Part(path)]
    if _SWAPPED_HALVES in shares:
        return [Part(_SWAPPED_HALVES, np.roll(np.arange(rows), rows // 2))]
    parts, start = [], 0
    for name, share in shares.items():
        span = np.arange(start, start := start + share * unit)
        parts.append(Part(name.format(index), span if len(shares) > 1 else None))
    return parts


def original_flux_layer(path: str, rows: int) -> tuple[str, int] | None:
    """The original layer that holds one of diffusers' with that many rows, and how many rows it has."""
    template, index = _template(path)
    if template not in _FLUX_ORIGINALS:
        return None
    shares = _FUSED[_FLUX_ORIGINALS[template]]
    return _FLUX_ORIGINALS[template].format(index), rows // shares[template] * sum(shares.values())


def original_sdxl_path(path: str) -> str:
    """A UNet layer's name in SDXL's checkpoint, where every upsampler follows an attention."""
    return _renamed(path, _SDXL_ORIGINALS, _RESNET_ORIGINALS)


_SDXL_ORIGINALS = {new: old for old, new in _UNET.items()}
_RESNET_ORIGINALS = {new: old for old, new in _RESNET.items()}


def _template(path: str) -> tuple[str, str]:
    match = _BLOCK_NUMBER.search(path)
    return (f"{path[: match.start()]}{{}}{path[match.end() :]}", match[0]) if match else (path, "")


def _renamed(path: str, blocks: dict[str, str], resnet_layers: dict[str, str]) -> str:
    segments = path.split(".")
    for length in range(min(len(segments), 5), 0, -1):
        block, rest = ".".join(segments[:length]), ".".join(segments[length:])
        if block in blocks:
            if "resnets" in block + blocks[block]:
                rest = resnet_layers.get(rest, rest)
            return f"{blocks[block]}.{rest}" if rest else blocks[block]
    return path
