"""Llama's architecture, from which the others differ."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from budwood.errors import FormatError, UnsupportedError
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.gguf.rope import read_rope, write_rope

Array: TypeAlias = NDArray[np.float32]
Config: TypeAlias = Mapping[str, Any]
Order: TypeAlias = NDArray[np.intp]

MAX_LAYERS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"
DRAFT_LAYERS = "nextn_predict_layers"  # the last blocks, which only draft tokens and are not read
EXPERT = "*"
EXPERT_COUNTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# The layers that RoPE follows, each with its head count's field in a config and in GGUF.
ROTATED = {
    "q_proj": ("num_attention_heads", "attention.head_count"),
    "k_proj": ("num_key_value_heads", "attention.head_count_kv"),
}
_CONVOLUTIONS = (".conv.weight", ".conv1d.weight")  # [channels, 1, taps], of which GGUF drops the 1
_ONE_ROW = ".shared_expert_gate.weight"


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


def blocks(prefix: str = "model.layers", **paths: str) -> dict[str, str]:
    """Entries of a table of paths, for what each block has."""
    return {f"blk.{{}}.{name}": f"{prefix}.{{}}.{path}" for name, path in paths.items()}


class Stored(NamedTuple):
    """What is known of a file's tensors before they are read or written."""

    shapes: Mapping[str, tuple[int, ...]]
    rope: Mapping[str, Array]  # the values of those that scale RoPE


class Architecture:
    """Llama, and what its relatives inherit.

    Attributes:
        name: The value of `general.architecture`.
        model_types: Those of config.json that are written so. The first is what is read.
        paths: transformers' name for each of llama.cpp's, with `{}` for the block.
        interleaved: RoPE turns adjacent rows, not halves, so query and key rows are reordered.
        counts: Further whole numbers: each one's field in config.json, by its key.
        tied_by_default: Whether a config that does not say so ties the head to the embedding.
    """

    name: ClassVar[str] = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    paths: ClassVar[Mapping[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        **blocks(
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
    counts: ClassVar[Mapping[str, str]] = {}
    interleaved: ClassVar[bool] = True
    tied_by_default: ClassVar[bool] = False

    def model_name(self, name: str) -> str | None:
        """transformers' name for a tensor of a file."""
        return _rename(name, self.paths)

    def file_name(self, name: str) -> str | None:
        """llama.cpp's name for a tensor of a model."""
        stack = re.sub(r"(?<=\.experts\.)\d+", EXPERT, name)
        return _rename(stack, {path: own for own, path in self.paths.items()})

    def metadata(self, config: Config, stored: Stored) -> Fields:
        """The keys under the architecture's name, for a config in which nothing is left to a default."""
        return {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.value_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            **{key: int(config[field]) for key, field in self.counts.items()},
            **write_rope(config["rope_parameters"][FULL], config["head_dim"]),
        }

    def config(self, metadata: Metadata, stored: Stored) -> Fields:
        """The config.json of the model that llama.cpp runs from these keys and tensors."""
        if metadata.get("expert_count", int, 0) and "blk.{}.ffn_gate_inp" not in self.paths:
            raise UnsupportedError(f"a {self.name} model with experts is not read")
        layers = metadata.count("block_count", most=MAX_LAYERS)
        width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
        head_dim = metadata.count("attention.key_length", width // heads)
        config = {
            "model_type": self.model_types[0],
            "num_hidden_layers": layers - metadata.count(DRAFT_LAYERS, 0, least=0, most=layers - 1),
            "max_position_embeddings": metadata.count("context_length"),
            "hidden_size": width,
            "intermediate_size": self._largest(metadata, "feed_forward_length", 1),
            "num_attention_heads": heads,
            "num_key_value_heads": self._largest(metadata, "attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": read_rope(metadata, head_dim, stored.rope),
            **{field: metadata.count(key) for key, field in self.counts.items()},
        }
        biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
        return config | {field: True for field, name in biases.items() if name in stored.shapes}

    def row_order(self, name: str, rows: int, config: Config) -> Order | None:
        """For each row of the file's tensor, which of the model's it is; None if they are the same."""
        layer = name.split(".")[-2]
        if self.interleaved and layer in ROTATED:
            return interleaved_rows(rows, head_counts(config)[layer], name)
        return None

    def file_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the file gives a model's tensor."""
        return shape[::2] if name.endswith(_CONVOLUTIONS) else shape[1:] if name.endswith(_ONE_ROW) else shape

    def model_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The inverse of `file_shape`."""
        if name.endswith(_CONVOLUTIONS):
            return shape[0], 1, *shape[1:]
        return (1, *shape) if name.endswith(_ONE_ROW) and len(shape) == 1 else shape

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

    def moved_columns(self, name: str, config: Config) -> int:
        """If converting a matrix only moves runs of its columns, their width; otherwise 1."""
        return 1

    @staticmethod
    def _largest(metadata: Metadata, key: str, default: int) -> int:
        if metadata.is_list(key):
            return max(metadata.items(key, int), default=0)
        return metadata.count(key, default)


def _rename(name: str, names: Mapping[str, str]) -> str | None:
    if whole := translate(name, names):  # a parameter that is no layer's weight or bias
        return whole
    stem, _, suffix = name.rpartition(".")
    return f"{path}.{suffix}" if suffix in ("weight", "bias") and (path := translate(stem, names)) else None


def write_windows(config: Config, fields: Fields) -> Fields:
    """`fields`, with the keys of the layers that slide, if any do."""
    if not any(slides := [kind == SLIDING for kind in config["layer_types"]]):
        return fields
    return fields | {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": float(config["rope_parameters"][SLIDING]["rope_theta"]),
    }


def read_windows(metadata: Metadata, config: Fields, period: int, theta: float = 10_000.0) -> Fields:
    """`config`, with the layers that slide. A pattern is a flag for each, or the period of the others."""
    layers, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = metadata.get("attention.sliding_window", int, 0)
    if metadata.is_list(key):
        slides = metadata.by_layer(key, bool, layers)
    else:
        slides = [(layer + 1) % metadata.count(key, period) != 0 for layer in range(layers)]
    local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", float, theta)}
    return config | {
        "sliding_window": window or None,
        "layer_types": [SLIDING if flag and window else FULL for flag in slides],
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
    }


def experts(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    """The paths of a router and its experts. GGUF stacks those, and `EXPERT` stands for the index."""
    stacks = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    return blocks(
        ffn_gate_inp=f"{block}.gate",
        **{name: f"{block}.experts.{EXPERT}.{path}" for name, path in stacks.items()},
    )
