"""How each convention spells a tensor's key: which module it belongs to, and the role it plays there."""

import re
from functools import lru_cache
from typing import NamedTuple

from budwood.lora.algebra.kinds import OTHER_KINDS

PEFT_PREFIX = "base_model.model."
# In the metadata: diffusers' copy of a PEFT config, and the dotted paths that kohya's names would lose.
EMBEDDED_CONFIG_KEY = "lora_adapter_metadata"
PATHS_KEY = "budwood.paths.v1"

# Roles that LyCORIS and ComfyUI spell as a bare suffix, and that keep that spelling here.
LYCORIS_ROLES = (
    *("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    *("diff", "diff_b", "w_norm", "b_norm", "set_weight"),
)

_ADAPTER_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"  # a live PEFT model's keys carry one, such as `.default`
_SIDE = "(?P<role>down|up)"

# (spelling, suffix, role). The first suffix to match wins; a `role` group overrides an empty role.
_SUFFIXES = [
    (spelling, re.compile(suffix + r"\Z"), role)
    for spelling, suffix, role in (
        ("kohya", r"\.lora_(?P<role>down|up|mid)\.weight", ""),
        ("", r"\.alpha", "alpha"),
        ("diffusers", rf"\.lora_A{_ADAPTER_NAME}(?:\.weight)?", "down"),
        ("diffusers", rf"\.lora_B{_ADAPTER_NAME}(?:\.weight)?", "up"),
        ("diffusers", rf"\.lora_B{_ADAPTER_NAME}\.bias", "up_bias"),
        ("diffusers", rf"\.lora_embedding_A{_ADAPTER_NAME}", "embedding_a"),
        ("diffusers", rf"\.lora_embedding_B{_ADAPTER_NAME}", "embedding_b"),
        ("diffusers", rf"\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?", "magnitude"),
        ("", r"\.dora_scale", "magnitude"),
        ("kohya", rf"\.(?P<role>{'|'.join(LYCORIS_ROLES)})", ""),
        ("xlabs", rf"(?<=_lora[12])\.{_SIDE}\.weight", ""),
        ("diffusers-old", rf"(?:_lora|\.lora|\.lora_linear_layer)\.{_SIDE}\.weight", ""),
        ("cloneofsimo", rf"(?<=\d):{_SIDE}", ""),
        ("gguf", r"\.weight\.lora_a", "down"),
        ("gguf", r"\.weight\.lora_b", "up"),
        ("mlx", r"\.(?P<role>lora_a|lora_b)", ""),
        ("mlx", r"\.m", "magnitude"),
        ("", rf"\.(?P<role>{'|'.join(OTHER_KINDS)}|rescale)(?:\.weight)?", ""),
        ("", rf"\.modules_to_save{_ADAPTER_NAME}\.weight", "set_weight"),
        ("", rf"\.modules_to_save{_ADAPTER_NAME}\.bias", "set_bias"),
        ("", r"\.base_layer\.weight", "base"),
        ("", r"(?:\.base_layer)?\.bias", "set_bias"),
        ("", r"\.(?:weight|scale)", "set_weight"),
    )
]


class Key(NamedTuple):
    """A parsed key. `spelling` is empty where several conventions agree."""

    module: str
    role: str
    spelling: str


@lru_cache(maxsize=1 << 13)  # a folder's adapters mostly share their keys
def parse_key(key: str) -> Key | None:
    """Split a tensor's key, or return None if no convention spells it so."""
    for spelling, suffix, role in _SUFFIXES:
        if (match := suffix.search(key)) and match.start():
            module = key[: match.start()]
            if spelling == "diffusers" and key.startswith(PEFT_PREFIX):
                spelling = "peft"
            elif spelling in ("xlabs", "diffusers-old") and ".processor." in module:
                module, spelling = _processor_target(module, spelling)
            return Key(module.replace(PEFT_PREFIX, "", 1), role or match["role"], spelling)
    return None


def _processor_target(module: str, spelling: str) -> tuple[str, str]:
    """Attention processors hold factors on behalf of a layer that sits beside them."""
    block, _, layer = module.rpartition(".processor.")
    if spelling == "xlabs":
        stream = "img" if layer.endswith("1") else "txt"
        return f"{block}.{stream}_attn.{layer.partition('_lora')[0]}", spelling
    return f"{block}.{'to_out.0' if layer == 'to_out' else layer}", spelling
