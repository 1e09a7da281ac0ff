"""Adapter files made with the safetensors package and plain NumPy, and the changes that they stand for."""

import json

import numpy as np
from safetensors.numpy import save_file

from budwood import lora

Q = "model.layers.0.self_attn.q_proj"
V = "model.layers.0.self_attn.v_proj"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def write(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: np.array(value, order="C") for key, value in tensors.items()}, path, metadata)
    return path


def kohya(name, up, down, alpha=None):
    tensors = {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
    return tensors if alpha is None else {**tensors, f"{name}.alpha": np.float32(alpha)}


def pair(name, up, down):
    return {f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}


def peft_folder(folder, factors, extra=None, **config):
    """`factors` maps a module's path to its up and down."""
    tensors = {
        key: value for name, (up, down) in factors.items() for key, value in pair(name, up, down).items()
    }
    prefixed = {f"base_model.model.{key}": value for key, value in (tensors | (extra or {})).items()}
    write(folder / "adapter_model.safetensors", prefixed)
    rank = len(next(iter(factors.values()))[1]) if factors else 8
    defaults = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(factors) or None}
    (folder / "adapter_config.json").write_text(json.dumps(defaults | config))
    return folder


def model_folder(folder, weights, **config):
    write(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder


def random_module(kind, seed, rows=6, columns=4, rank=2):
    """A module's tensors by LyCORIS's suffixes, and its change in f64 by definition. Sizes are even."""
    rng = np.random.default_rng(seed)
    alpha = float(rng.choice([0.5, 1, 3, rank]))

    def draw(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    def tucker(core, a, b):
        return np.einsum("ijhw,io,jc->ochw", core, a, b, dtype=np.float64)

    scale = alpha / rank
    if kind == "lora":
        t = {"lora_up.weight": draw(rows, rank), "lora_down.weight": draw(rank, columns)}
        delta = np.einsum("or,ri->oi", *t.values(), dtype=np.float64)
    elif kind == "locon":
        t = {"lora_up.weight": draw(rows, rank, 1, 1), "lora_down.weight": draw(rank, columns, 3, 3)}
        delta = np.einsum("orab,rihw->oihw", *t.values(), dtype=np.float64)
    elif kind == "tucker":
        up, mid, down = draw(rows, rank, 1, 1), draw(rank, rank, 3, 3), draw(rank, columns, 1, 1)
        t = {"lora_up.weight": up, "lora_mid.weight": mid, "lora_down.weight": down}
        delta = tucker(mid, up[:, :, 0, 0].T, down[:, :, 0, 0])
    elif kind == "loha":
        t = {
            f"hada_w{i}_{x}": draw(*shape)
            for i in "12"
            for x, shape in (("a", (rows, rank)), ("b", (rank, columns)))
        }
        delta = np.einsum("or,ri,os,si->oi", *t.values(), dtype=np.float64)
    elif kind == "loha-tucker":
        shapes = {"t{}": (rank, rank, 3, 3), "w{}_a": (rank, rows), "w{}_b": (rank, columns)}
        t = {f"hada_{name.format(i)}": draw(*shape) for i in "12" for name, shape in shapes.items()}
        delta = tucker(*list(t.values())[:3]) * tucker(*list(t.values())[3:])
    elif kind == "lokr":
        t = {"lokr_w1": draw(2, 2), "lokr_w2_a": draw(rows // 2, rank), "lokr_w2_b": draw(rank, columns // 2)}
        delta = np.einsum("ab,or,ri->aobi", *t.values(), dtype=np.float64).reshape(rows, columns)
    elif kind == "lokr-whole":
        t, scale = {"lokr_w1": draw(2, 2), "lokr_w2": draw(rows // 2, columns // 2, 3, 3)}, 1
        delta = np.einsum("ab,oihw->aobihw", *t.values(), dtype=np.float64).reshape(rows, columns, 3, 3)
    else:
        diff = draw(rows, columns)
        return {"diff": diff}, diff.astype(np.float64)
    return {**t, "alpha": np.float32(alpha)}, scale * delta


KINDS = ("lora", "locon", "tucker", "loha", "loha-tucker", "lokr", "lokr-whole", "full")


def named(name, tensors):
    return {f"{name}.{suffix}": value for suffix, value in tensors.items()}


def assert_close(actual, expected, tolerance=1e-5):
    """Equal in shape, and in every element to a share of the largest."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


UP, DOWN = normal(0, 6, 2), normal(1, 2, 4)


def changes(path):
    return {module.target.name: module.delta() for module in lora.load(path).modules.values()}


def assert_changes(path, expected):
    found = changes(path)
    assert found.keys() == expected.keys()
    for name, delta in expected.items():
        assert_close(found[name], delta)


def only(path):
    (module,) = lora.load(path).modules.values()
    return module
