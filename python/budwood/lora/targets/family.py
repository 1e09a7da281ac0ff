"""Which kind of base model an adapter is for. Shapes outrank metadata, which trainers often get wrong."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from budwood.lora.adapter import Adapter

_BY_CONTEXT_WIDTH = {768: "SD1", 1024: "SD2", 2048: "SDXL"}
_GPT2_SIZES = {768: "small", 1024: "medium", 1280: "large", 1600: "XL"}
_WAN_SIZES = {1536: "1.3B", 3072: "5B", 5120: "14B"}
_CLAIMS = {
    "SDXL": "sdxl|diffusion-xl",
    "SD3": "sd_?3|diffusion-v?3",
    "SD2": "sd_v?2|diffusion-v?2",
    "SD1": "sd_v?1|diffusion-v?1",
    "Flux.1": r"flux(?![._-]?2)",
    "Qwen-Image": "qwen.?image",
    "Wan": r"\bwan",
    "GPT-2": "gpt2",
}
_CAVEATS = {
    "SDXL": "shapes cannot tell SDXL from Pony or Illustrious",
    "Flux.1": "shapes cannot tell dev from schnell",
    "Llama-like": "Llama, Mistral, Qwen and Gemma share these names",
}


class Family(NamedTuple):
    """A family's name, `ambiguous` among `candidates`, or `unknown`; and the reasons for saying so."""

    name: str
    evidence: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()

    @property
    def is_language_model(self) -> bool:
        """Whether it is one of the text-generating families."""
        return self.name in ("Llama-like", "GPT-2")


class _Layers:
    """The modules' underscored paths and shapes, to be asked by pattern."""

    def __init__(self, adapter: Adapter, *, encoders: bool) -> None:
        self._shapes = {
            module.target.flat[1]: module.shape or ()
            for module in adapter.modules.values()
            if bool(module.target.component) == encoders
        }
        self._text = "\n".join(self._shapes)

    def has(self, pattern: str) -> bool:
        return re.search(pattern, self._text, re.MULTILINE) is not None

    def sizes(self, pattern: str, axis: int = 1) -> list[int]:
        """The sizes of the matching layers' inputs (or outputs), commonest first."""
        search = re.compile(pattern).search
        found = Counter(
            shape[axis] for path, shape in self._shapes.items() if len(shape) > 1 and search(path)
        )
        return [size for size, _ in found.most_common()]

    def width(self, pattern: str, axis: int = 1) -> int | None:
        return next(iter(self.sizes(pattern, axis)), None)

    def depth(self, container: str) -> int:
        """One more than the highest index under a container."""
        indices = re.findall(rf"{container}_(\d{{1,6}})_", self._text, re.MULTILINE)
        return max(map(int, indices), default=-1) + 1


def identify(adapter: Adapter) -> Family:
    """The family that the layers' names and shapes point to, with metadata only to break a tie."""
    return with_claims(by_shapes(adapter), adapter.metadata, adapter.base_model)


def by_shapes(adapter: Adapter) -> Family:
    """What the layers' names and shapes say by themselves."""
    main, encoders = _Layers(adapter, encoders=False), _Layers(adapter, encoders=True)
    found = next(filter(None, (rule(main) for rule in (_unet, _sd3, _flux, _wan, _gpt2, _llama))), None)
    if (hint := _text_encoder(encoders)) and found and found.candidates:
        found = _narrowed(found, hint.candidates or (hint.name,), hint.evidence)
    return found or hint or _positional(adapter, main) or Family("unknown")


def with_claims(found: Family, metadata: Mapping[str, str], base_model: str | None) -> Family:
    """Add what the metadata and the config say, which decides only what the shapes left open."""
    for field, claim, name in _claims(metadata, base_model):
        said = f"{field} says {claim[:80]}"
        if name in found.candidates or (found.name == "unknown" and name):
            found = Family(name, (*found.evidence, f"{said}, which the shapes neither confirm nor rule out"))
        else:
            overruled = ", but the shapes outrank it" if name and name != found.name else ""
            found = found._replace(evidence=(*found.evidence, said + overruled))
    caveat = (_CAVEATS[found.name],) if found.name in _CAVEATS else ()
    return found._replace(evidence=found.evidence + caveat)


def _claims(metadata: Mapping[str, str], base_model: str | None) -> list[tuple[str, str, str]]:
    """What the metadata says of the base: the field, its value, and the family that it names, if any."""
    fields = ("ss_base_model_version", "modelspec.architecture", "general.architecture")
    said = {field: metadata.get(field) for field in fields} | {"the config": base_model}
    return [
        (field, claim, next((name for name, sign in _CLAIMS.items() if re.search(sign, claim.lower())), ""))
        for field, claim in said.items()
        if claim
    ]


def _among(candidates: Iterable[str], *evidence: str) -> Family:
    names = tuple(candidates)
    return Family(names[0], evidence) if len(names) == 1 else Family("ambiguous", evidence, names)


def _narrowed(family: Family, names: tuple[str, ...], evidence: tuple[str, ...]) -> Family:
    both = [name for name in family.candidates if name in names]
    return _among(both or family.candidates, *family.evidence, *evidence)


def _unet(layers: _Layers) -> Family | None:
    if not layers.has("^(down_blocks|mid_block|up_blocks|input_blocks|middle_block|output_blocks)_"):
        return None
    if widths := layers.sizes("attn2_to_[kv]$"):
        evidence = f"a UNet whose cross-attention reads text of width {' and '.join(map(str, widths))}"
        names = [_BY_CONTEXT_WIDTH[width] for width in widths if width in _BY_CONTEXT_WIDTH]
        return _among(names, evidence) if names else Family("unknown", (evidence,))
    if (depth := layers.depth("transformer_blocks")) > 2:
        return Family("SDXL", (f"a UNet with {depth} transformer blocks in one attention",))
    return _among(
        _BY_CONTEXT_WIDTH.values(), "a UNet, with no cross-attention key or value to give the text width"
    )


def _sd3(layers: _Layers) -> Family | None:
    if not layers.has(r"^joint_blocks_\d+_(x|context)_block"):
        return None
    return Family(
        "SD3", (f"{layers.depth('^joint_blocks')} joint_blocks of width {layers.width('attn_(qkv|proj)$')}",)
    )


def _flux(layers: _Layers) -> Family | None:
    """Flux and the models that reuse its names."""
    double = layers.depth("^(?:double|transformer)_blocks")
    single = layers.depth("^single_(?:transformer_)?blocks")
    if not double and not single:
        return None
    width = layers.width("(qkv|attn_proj|linear1|to_[qkv]|to_out_0|_mlp_0|net_0_proj)$")
    evidence = f"{double} double and {single} single transformer blocks of width {width or 'unknown'}"
    if layers.has(r"^transformer_blocks_\d+_(img|txt)_(mlp|mod)"):
        return Family(
            "Qwen-Image" if width in (3072, None) else "unknown", (evidence, "with img_mlp and txt_mlp")
        )
    if not single and not layers.has("^double_blocks"):  # diffusers' names, which several families share
        if width == 3072:
            return _among(("Flux.1", "Qwen-Image") if double <= 19 else ("Qwen-Image",), evidence)
        joint = layers.has("add_[qkv]_proj|ff_context|attn_to_q") and width in (1536, 2432)
        return Family("SD3" if joint else "unknown", (evidence,))
    if layers.has("distilled_guidance_layer"):
        return Family("Chroma", (evidence, "with a distilled_guidance_layer"))
    if layers.has("_(mlp_fc[12]|mod_linear|modulation_linear)$"):
        return Family("HunyuanVideo", (evidence, "with HunyuanVideo's fc1, fc2 and linear layers"))
    if layers.has("to_qkv_mlp_proj|stream_modulation") or (
        width and layers.width("linear1$", 0) == 9 * width
    ):
        return Family("Flux.2", (evidence, "with Flux.2's fused or shared layers"))
    if width in (3072, None) and double <= 19 and single <= 38:
        return Family(
            "Flux.1", (evidence, "Flux.1 has 19 and 38 of width 3072, as has its derivative Chroma")
        )
    return _among(("Flux.2", "HunyuanVideo"), evidence, "Flux's names, but not Flux.1's sizes")


def _wan(layers: _Layers) -> Family | None:
    pattern = r"^blocks_\d+_((self|cross)_attn_[qkvo]|attn[12]_to_[qkv])$"
    if (width := layers.width(pattern)) not in _WAN_SIZES:
        return None
    return Family(
        "Wan", (f"blocks with self- and cross-attention of width {width}, as in Wan {_WAN_SIZES[width]}",)
    )


def _gpt2(layers: _Layers) -> Family | None:
    if not layers.has(r"(^|_)h_\d+_(attn_c_(attn|proj)|mlp_c_(fc|proj))$"):
        return None
    width = layers.width("(c_attn|attn_c_proj|c_fc)$") or layers.width("mlp_c_proj$", 0)
    outputs = layers.width("c_attn$", 0)
    if width and outputs and outputs != 3 * width:
        return None
    size = f", as in GPT-2 {_GPT2_SIZES[width]}" if width in _GPT2_SIZES else ""
    return Family(
        "GPT-2", (f"{layers.depth('(?:^|_)h')} blocks of c_attn, c_proj or c_fc, of width {width}{size}",)
    )


def _llama(layers: _Layers) -> Family | None:
    if layers.has("^text_model_") or not layers.has(
        r"layers_\d+_(self_attn_([qkvo]|qkv)_proj|mlp_(gate|up|down|gate_up)_proj)$|^blk_\d+_(attn|ffn)_"
    ):
        return None
    sizes = {
        "width": layers.width("(_([qkv]|qkv|gate|up)_proj|attn_[qkv])$") or layers.width("(o|down)_proj$", 0),
        "key and value width": layers.width("(_[kv]_proj|attn_[kv])$", 0),
        "MLP width": layers.width("mlp_(gate|up)_proj$", 0) or layers.width("down_proj$"),
    }
    known = ", ".join(f"{label} {size}" for label, size in sizes.items() if size)
    return Family("Llama-like", (f"{layers.depth('(?:layers|^blk)')} decoder layers; {known}",))


def _text_encoder(layers: _Layers) -> Family | None:
    widths = layers.sizes("self_attn_[qkv]_proj$|mlp_fc1$")
    evidence = f"a CLIP text encoder of width {' and '.join(map(str, widths))}"
    if 1280 in widths:
        return _among(("SDXL", "SD3"), evidence)
    if layers.has("SelfAttention|DenseReluDense"):
        return _among(("Flux.1", "SD3"), "a T5 text encoder")
    return _among([_BY_CONTEXT_WIDTH[widths[0]]], evidence) if widths in ([768], [1024]) else None


def _positional(adapter: Adapter, layers: _Layers) -> Family | None:
    """cloneofsimo's layers have no names, but in a UNet only cross-attention has these widths."""
    if adapter.convention != "cloneofsimo":
        return None
    width = next((size for size in layers.sizes("") if size in _BY_CONTEXT_WIDTH), None)
    return (
        Family(_BY_CONTEXT_WIDTH[width], (f"UNet layers that read text of width {width}",)) if width else None
    )
