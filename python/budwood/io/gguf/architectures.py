"""llama.cpp's architectures: what each calls a model's settings and tensors, and how it stores them.

Adapters and whole models share these tables. `config` gives the model that llama.cpp would run from some
metadata, so a setting that does not survive the round trip is one that GGUF cannot express.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, UnsupportedError
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.gguf.rope import FACTORS, read_rope, rope_parameters, write_rope

Array: TypeAlias = NDArray[np.float32]
Config: TypeAlias = Mapping[str, Any]
Order: TypeAlias = NDArray[np.intp]

MAX_LAYERS = 1024
# The layers that RoPE follows, each with its head count's field in a config and in GGUF.
ROTATED = {
    "q_proj": ("num_attention_heads", "attention.head_count"),
    "k_proj": ("num_key_value_heads", "attention.head_count_kv"),
}


def translate(name: str, names: Mapping[str, str]) -> str | None:
    """Look a name up in a table whose entries have `{}` for the block's number."""
    index = re.search(r"(?<=\.)\d+(?=\.)", name)
    found = names.get(f"{name[: index.start()]}{{}}{name[index.end() :]}" if index else name)
    return found and found.format(index and index[0])


def interleaved_rows(rows: int, heads: int, name: str) -> Order:
    """For each of llama.cpp's query or key rows, which of transformers' it is."""
    if heads < 1 or rows % (2 * heads):
        raise FormatError(f"the {rows} rows of {name} do not divide among {heads} heads; is the base right?")
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def head_counts(config: Config) -> dict[str, int]:
    """The heads of each rotated layer, as far as a model's config gives them."""
    counts = {
        layer: config.get(field) or config.get("num_attention_heads") for layer, (field, _) in ROTATED.items()
    }
    return {layer: count for layer, count in counts.items() if isinstance(count, int)}


def _blocks(prefix: str = "model.layers", **paths: str) -> dict[str, str]:
    return {f"blk.{{}}.{name}": f"{prefix}.{{}}.{path}" for name, path in paths.items()}


class Stored(NamedTuple):
    """What an architecture's `config` may know of a file's tensors."""

    shapes: Mapping[str, tuple[int, ...]]
    rope: Mapping[str, Array]  # the values of those that scale RoPE


class Architecture:
    """Llama, and what its relatives inherit.

    Attributes:
        name: The value of `general.architecture`.
        model_types: Those of config.json that are written so. The first is what is read.
        paths: transformers' name for each of llama.cpp's, with `{}` for the block.
        interleaved: RoPE turns adjacent rows, not halves, so query and key rows are reordered.
        tied_by_default: Whether a config that does not say so ties the head to the embedding.
    """

    name: ClassVar[str] = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    paths: ClassVar[Mapping[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        **_blocks(
            attn_norm="input_layernorm",
            attn_q="self_attn.q_proj",
            attn_k="self_attn.k_proj",
            attn_v="self_attn.v_proj",
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_output="self_attn.o_proj",
            ffn_norm="post_attention_layernorm",
            ffn_gate="mlp.gate_proj",
            ffn_up="mlp.up_proj",
            ffn_down="mlp.down_proj",
        ),
    }
    interleaved: ClassVar[bool] = True
    tied_by_default: ClassVar[bool] = False

    def model_name(self, name: str) -> str | None:
        """transformers' name for a tensor of a file."""
        return _rename(name, self.paths)

    def file_name(self, name: str) -> str | None:
        """llama.cpp's name for a tensor of a model."""
        return _rename(name, {path: own for own, path in self.paths.items()})

    def metadata(self, config: Config) -> Fields:
        """The keys under the architecture's name, for a config that has its defaults filled in."""
        heads = int(config["num_attention_heads"])
        head_dim = int(config.get("head_dim") or config["hidden_size"] // heads)
        return {
            "block_count": int(config["num_hidden_layers"]),
            "context_length": int(config["max_position_embeddings"]),
            "embedding_length": int(config["hidden_size"]),
            "feed_forward_length": int(config["intermediate_size"]),
            "attention.head_count": heads,
            "attention.head_count_kv": int(config.get("num_key_value_heads") or heads),
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps") or 1e-6),
            **write_rope(config, head_dim),
        }

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        """The config.json of the model that llama.cpp runs from these keys and tensors."""
        if metadata.get("expert_count", int, 0) and "blk.{}.ffn_gate_inp" not in self.paths:
            raise UnsupportedError(f"a {self.name} model with experts is not read")
        width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
        head_dim = metadata.count("attention.key_length", width // heads)
        config = {
            "model_type": self.model_types[0],
            "num_hidden_layers": metadata.count("block_count", most=MAX_LAYERS),
            "max_position_embeddings": metadata.count("context_length"),
            "hidden_size": width,
            "intermediate_size": self._largest(metadata, "feed_forward_length", 1),
            "num_attention_heads": heads,
            "num_key_value_heads": self._largest(metadata, "attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": read_rope(metadata, head_dim, stored.rope.get(FACTORS)),
        }
        biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
        return config | {field: True for field, name in biases.items() if name in stored.shapes}

    def row_order(self, name: str, rows: int, config: Config) -> Order | None:
        """For each row of the file's tensor, which of the model's it is; None if they are the same."""
        layer = name.split(".")[-2]
        if self.interleaved and layer in ROTATED:
            return interleaved_rows(rows, head_counts(config)[layer], name)
        return None

    def is_transposed(self, name: str) -> bool:
        """Whether checkpoints hold this matrix as [in, out]. GGUF never does."""
        return False

    def to_file(self, name: str, values: Array, config: Config) -> Array:
        """A model's tensor as the file holds it, but for the order of its rows."""
        return values

    def to_model(self, name: str, values: Array, config: Config) -> Array:
        """The inverse of `to_file`."""
        return values

    def converts(self, name: str, config: Config) -> bool:
        """Whether `to_file` and `to_model` apply to a tensor."""
        return False

    @staticmethod
    def _largest(metadata: Metadata, key: str, default: int) -> int:
        return (
            max(metadata.items(key, int), default=0)
            if metadata.is_list(key)
            else metadata.count(key, default)
        )


def _rename(name: str, names: Mapping[str, str]) -> str | None:
    if whole := translate(name, names):
        return whole
    stem, _, suffix = name.rpartition(".")
    return f"{path}.{suffix}" if suffix in ("weight", "bias") and (path := translate(stem, names)) else None


class SmolLM3(Architecture):
    """llama.cpp leaves RoPE out of every fourth layer, as the config does by default."""

    name = "smollm3"
    model_types = ("smollm3",)
    tied_by_default = True


class Granite(Architecture):
    """Llama with four multipliers."""

    name = "granite"
    model_types = ("granite",)
    _SCALES: ClassVar = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    def metadata(self, config: Config) -> Fields:
        scales = {key: float(config.get(field) or 1) for key, field in self._SCALES.items()}
        return super().metadata(config) | scales

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        config |= {field: metadata.get(key, float, 1.0) for key, field in self._SCALES.items()}
        if "attention.scale" not in metadata:
            config["attention_multiplier"] = config["head_dim"] ** -0.5
        return config


class Qwen2(Architecture):
    """llama.cpp rotates halves here, as transformers does."""

    name = "qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    interleaved = False


class Qwen3(Qwen2):
    """Its head norms are in Llama's table."""

    name = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)


class Phi3(Qwen2):
    """Fused projections."""

    name = "phi3"
    model_types = ("phi3",)
    paths: ClassVar = {
        **{name: path for name, path in Architecture.paths.items() if name != "blk.{}.ffn_gate"},
        **_blocks(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    }


class Gemma(Qwen2):
    """Checkpoints hold a norm's weight as an offset from 1, and GGUF holds the sum."""

    name = "gemma"
    model_types: ClassVar[tuple[str, ...]] = ("gemma",)
    tied_by_default = True

    def converts(self, name: str, config: Config) -> bool:
        return name.endswith("norm.weight")

    def to_file(self, name: str, values: Array, config: Config) -> Array:
        return values + 1

    def to_model(self, name: str, values: Array, config: Config) -> Array:
        return values - 1


class Gemma2(Gemma):
    """A norm on both sides of each block."""

    name = "gemma2"
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    paths: ClassVar[Mapping[str, str]] = {
        **Architecture.paths,
        **_blocks(
            post_attention_norm="post_attention_layernorm",
            ffn_norm="pre_feedforward_layernorm",
            post_ffw_norm="post_feedforward_layernorm",
        ),
    }


class Gemma3(Gemma2):
    """Local layers have a window and a rotation of their own."""

    name = "gemma3"
    model_types = ("gemma3_text", "gemma3")
    _LAYERS_OF_27B = 62  # llama.cpp tells that model, and its other attention scale, by this

    def metadata(self, config: Config) -> Fields:
        fields = super().metadata(config)
        period = int(config.get("sliding_window_pattern") or 6)
        if "full_attention" in (config.get("layer_types") or ()):
            period = config["layer_types"].index("full_attention") + 1
        if config.get("sliding_window"):
            fields["attention.sliding_window"] = int(config["sliding_window"])
            fields["attention.sliding_window_pattern"] = period
            fields["rope.freq_base_swa"] = float(rope_parameters(config, "sliding_attention")["rope_theta"])
        if config.get("final_logit_softcapping"):
            fields["final_logit_softcapping"] = float(config["final_logit_softcapping"])
        return fields

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        config = super().config(metadata, stored)
        layers, window = config["num_hidden_layers"], metadata.get("attention.sliding_window", int, 0)
        local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", float, 10_000.0)}
        is_27b = layers == self._LAYERS_OF_27B
        return config | {
            "sliding_window": window or None,
            "layer_types": _layer_types(metadata, layers, 6 if window else 1),
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
            "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
            if is_27b
            else config["head_dim"],
            "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 0.0) or None,
        }


def _layer_types(metadata: Metadata, layers: int, period: int) -> list[str]:
    """The pattern is a flag for each layer, or the period at whose end a layer has no window."""
    key = "attention.sliding_window_pattern"
    if metadata.is_list(key):
        slides = metadata.by_layer(key, bool, layers)
    else:
        period = metadata.count(key, period)
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    return ["sliding_attention" if flag else "full_attention" for flag in slides]


class GPT2(Architecture):
    """Nothing of Llama's but the outline."""

    name = "gpt2"
    model_types = ("gpt2",)
    paths: ClassVar = {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        **_blocks(
            "transformer.h",
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
    }
    interleaved = False
    tied_by_default = True
    _SIZES: ClassVar = {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
    }

    def metadata(self, config: Config) -> Fields:
        if not config.get("scale_attn_weights", True) or config.get("scale_attn_by_inverse_layer_idx"):
            raise UnsupportedError("GGUF cannot express this GPT-2's scaling of attention")
        if (activation := config.get("activation_function")) not in (None, "gelu_new", "gelu_pytorch_tanh"):
            raise UnsupportedError(f"GGUF cannot express a GPT-2 with the activation {activation}")
        sizes = {key: int(config.get(field) or 4 * config["n_embd"]) for key, field in self._SIZES.items()}
        return sizes | {"attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon") or 1e-5)}

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        sizes = {field: metadata.count(key) for key, field in self._SIZES.items()}
        epsilon = metadata.get("attention.layer_norm_epsilon", float)
        return {"model_type": "gpt2", "layer_norm_epsilon": epsilon, **sizes}

    def is_transposed(self, name: str) -> bool:
        return name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))


ARCHITECTURES = {
    known.name: known()
    for known in (Architecture, SmolLM3, Granite, Qwen2, Qwen3, Phi3, Gemma, Gemma2, Gemma3, GPT2)
}


def architecture_of(model_type: object) -> Architecture:
    """The one that a config's `model_type` is written as."""
    for architecture in ARCHITECTURES.values():
        if model_type in architecture.model_types:
            return architecture
    known = ", ".join(kind for architecture in ARCHITECTURES.values() for kind in architecture.model_types)
    raise UnsupportedError(f"GGUF is written for {known}, and this model is {model_type!r}")
