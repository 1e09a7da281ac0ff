"""Names: which part of a model a module points into, and how to get the dots back into kohya's."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from budwood.io.paths import StrPath, as_path

FILE_SUFFIXES = (".safetensors", ".sft", ".pt", ".pth", ".ckpt", ".bin", ".gguf")

# The main model (a denoiser or a language model) is the component "".
_UNDERSCORED_PREFIXES = {
    "lora_unet_": "",
    "lora_transformer_": "",
    "lycoris_": "",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}

# `transformer.` is a component in diffusers, but part of the path in GPT-2 and its relatives.
_DOTTED_PREFIX = re.compile(
    r"(?:model\.)?diffusion_model\.|unet[.:]|(?P<encoder>text_encoder(?:_[23])?)[.:]"
    r"|transformer\.(?!(?:h|wte|wpe|ln_f|word_embeddings)(?:\.|$))"
)

# Every attribute name in the architectures whose adapters are published with underscores.
_SEGMENTS = frozenset(
    """
    down_blocks mid_block up_blocks input_blocks middle_block output_blocks attentions resnets downsamplers
    upsamplers transformer_blocks attn1 attn2 to_q to_k to_v to_out ff net proj proj_in proj_out conv conv1
    conv2 conv_in conv_out conv_shortcut conv_norm_out time_emb_proj norm norm1 norm2 norm3 op in_layers
    out_layers emb_layers skip_connection time_embed label_emb out time_embedding add_embedding linear_1
    linear_2 text_model encoder layers self_attn q_proj k_proj v_proj out_proj mlp fc1 fc2 layer_norm1
    layer_norm2 final_layer_norm embeddings token_embedding position_embedding text_projection block layer
    SelfAttention DenseReluDense q k v o wi_0 wi_1 wo double_blocks single_blocks img_attn txt_attn qkv
    img_mlp txt_mlp img_mod txt_mod lin linear linear1 linear2 modulation img_in txt_in time_in vector_in
    guidance_in in_layer out_layer final_layer adaLN_modulation query_norm key_norm single_transformer_blocks
    attn add_q_proj add_k_proj add_v_proj to_add_out ff_context norm1_context proj_mlp x_embedder
    context_embedder time_text_embed timestep_embedder text_embedder guidance_embedder norm_out joint_blocks
    x_block context_block blocks cross_attn ffn k_img v_img model language_model o_proj gate_proj up_proj
    down_proj qkv_proj gate_up_proj embed_tokens lm_head input_layernorm post_attention_layernorm
    transformer h c_attn c_proj c_fc wte wpe ln_1 ln_2 ln_f
    """.split()  # noqa: SIM905
)
_LONGEST_SEGMENT = max(segment.count("_") + 1 for segment in _SEGMENTS)

_EMBEDDING = re.compile(
    r"(?:^|[._])(?:embed_tokens|embed_in|embed_positions|wte|wpe|word_embeddings|tok_embeddings"
    r"|token_embedding|position_embedding|token_embd)$"
)
_BLOCKS = (
    re.compile(r"(.*?(?:attentions|resnets|samplers)\.\d+)\.(?:transformer_blocks\.\d+\.)?(.*)"),
    re.compile(r"((?:in|out)put_blocks\.\d+|middle_block)\.\d+\.?(?:transformer_blocks\.\d+\.)?(.*)"),
    re.compile(r"(.*?[._]\d+)(?:[._](.*))?"),
)


# A multimodal model's text model, as transformers 4 and 5 name it, and its other parts.
_TEXT_HEAD = re.compile(r"^language_model\.(?=lm_head\b)")
_TEXT_BODY = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?")
_NOT_TEXT = re.compile(
    r"(?:model\.)?(?:visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)


def text_model_name(name: str, model_type: object = None) -> str | None:
    """What a text model alone calls a checkpoint's layer or tensor; None for a part that text skips."""
    if _NOT_TEXT.match(name):
        return None
    if model_type == "lfm3":
        name = name.replace(".self_attn.gate_proj", ".self_attn.g_proj")
    return _TEXT_BODY.sub("model.", _TEXT_HEAD.sub("", name))


class Target(NamedTuple):
    """The layer that a module changes. `dotted` is false while `path` is still joined by underscores."""

    component: str
    path: str
    dotted: bool = True

    @property
    def name(self) -> str:
        """The component and the path, joined."""
        return f"{self.component}.{self.path}" if self.component else self.path

    @property
    def flat(self) -> tuple[str, str]:
        """What is left of the name in every spelling, by which names are compared."""
        return self.component, self.path.replace(".", "_")

    @property
    def is_embedding(self) -> bool:
        """Whether the name is one that embedding tables go by."""
        return bool(_EMBEDDING.search(self.path))

    @property
    def block_and_layer(self) -> tuple[str, str]:
        """The numbered block that holds the layer (empty if none does), and the path within it."""
        match = next(filter(None, (block.fullmatch(self.path[:300]) for block in _BLOCKS)), None)
        return (match[1], match[2] or "") if match else ("", self.path)


@lru_cache(maxsize=1 << 13)  # a folder's adapters mostly share their names
def parse_target(name: str, *, literal: bool = False) -> Target:
    """Take a module name apart. A `literal` name is a path in one model, and has no prefix."""
    if literal:
        return Target("", name)
    for prefix, component in _UNDERSCORED_PREFIXES.items():
        if name.startswith(prefix):
            path = name.removeprefix(prefix)
            dotted = path if "." in path else restore_dots(path)
            return Target(component, dotted or path, dotted is not None)
    if match := _DOTTED_PREFIX.match(name):
        return Target(match["encoder"] or "", name[match.end() :])
    return Target("", name)


def restore_dots(path: str) -> str | None:
    """The dotted form of an underscored path, if it is made of known attribute names alone.

    The longest name wins (`to_out`, not `to.out`). Anything else would be a guess, and needs the base model.
    """
    words, segments, start = path.split("_"), [], 0
    while start < len(words):
        length = _segment_length(tuple(words[start : start + _LONGEST_SEGMENT]))
        if not length:
            return None
        segments.append("_".join(words[start : start + length]))
        start += length
    return ".".join(segments)


@lru_cache(maxsize=4096)
def _segment_length(words: tuple[str, ...]) -> int:
    known = (length for length in range(len(words), 0, -1) if "_".join(words[:length]) in _SEGMENTS)
    return 1 if words[0].isdecimal() else next(known, 0)


@lru_cache(maxsize=1 << 13)
def natural_order(name: str) -> str:
    """A sort key under which `layers.2` comes before `layers.10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def matching_ends(names: Collection[str], paths: Iterable[str]) -> Iterator[list[str]]:
    """For each path, the names that PEFT matches with it: the whole path, or what follows one of its dots."""
    known, lengths = set(names), set(map(len, names))
    for path in paths:
        yield [path[-n:] for n in lengths if f".{path}"[-n - 1 : -n] == "." and path[-n:] in known]


def ending_in(names: Collection[str], paths: Collection[str]) -> list[str]:
    """The paths that PEFT would choose with these `target_modules`."""
    return [path for path, found in zip(paths, matching_ends(names, paths), strict=True) if found]


def local_if_file(name: StrPath) -> StrPath:
    """A name with a tensor file's suffix as a path, so that a mistyped one is not looked for on the hub."""
    return as_path(name) if as_path(name).suffix.lower() in FILE_SUFFIXES else name
