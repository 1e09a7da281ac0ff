"""An image model's layers are found under both of their names."""

import numpy as np
from hypothesis import strategies as st
from safetensors.numpy import load_file

from budwood import lora
from support.adapters import (
    DOWN,
    KINDS,
    UP,
    assert_changes,
    assert_close,
    changes,
    kohya,
    normal,
    pair,
    write,
)

even = st.integers(1, 6).map(lambda half: 2 * half)
modules = st.tuples(st.sampled_from(KINDS), st.integers(0, 999), even, even, st.integers(1, 5))


def test_fused_flux_layers_split_fuse_and_bake(tmp_path):
    rows = {
        "double_blocks.0.img_attn.qkv": 12,
        "single_blocks.1.linear1": 28,
        "final_layer.adaLN_modulation.1": 8,
    }
    ups = {name: normal(count, count, 2) for name, count in rows.items()}
    qkv, linear1, modulation = (up @ DOWN for up in ups.values())
    source = write(
        tmp_path / "a",
        {
            k: v
            for name, up in ups.items()
            for k, v in kohya("lora_unet_" + name.replace(".", "_"), up, DOWN).items()
        },
    )
    split = {
        **{f"transformer_blocks.0.attn.to_{x}": qkv[4 * i : 4 * i + 4] for i, x in enumerate("qkv")},
        **{
            f"single_transformer_blocks.1.attn.to_{x}": linear1[4 * i : 4 * i + 4]
            for i, x in enumerate("qkv")
        },
        "single_transformer_blocks.1.proj_mlp": linear1[12:],
        "norm_out.linear": np.vstack([modulation[4:], modulation[:4]]),
    }
    lora.convert(source, tmp_path / "b", to="diffusers")
    assert_changes(tmp_path / "b", split)
    lora.resize(tmp_path / "b", tmp_path / "c", rank=1, to="diffusers")  # the parts no longer share a factor
    for name in "bc":
        lora.convert(tmp_path / name, tmp_path / f"{name}-fused", to="kohya")
        assert changes(tmp_path / f"{name}-fused").keys() == rows.keys()
        assert lora.diff(tmp_path / name, tmp_path / f"{name}-fused").whole.distance < 1e-4
    for adapter, expected in ((source, split), (tmp_path / "b", changes(source))):
        base = write(tmp_path / "base", {f"{name}.weight": 0 * delta for name, delta in expected.items()})
        baked = load_file(lora.bake(adapter, base, tmp_path / "baked", overwrite=True).path)
        for name, delta in expected.items():
            assert_close(baked[f"{name}.weight"], delta)


SDXL_NAMES = {
    "input_blocks.4.1.transformer_blocks.1.attn2.to_k": (
        "down_blocks.1.attentions.0.transformer_blocks.1.attn2.to_k"
    ),
    "input_blocks.3.0.op": "down_blocks.0.downsamplers.0.conv",
    "middle_block.2.in_layers.2": "mid_block.resnets.1.conv1",
    "output_blocks.5.2.conv": "up_blocks.1.upsamplers.0.conv",
    "output_blocks.8.0.skip_connection": "up_blocks.2.resnets.2.conv_shortcut",
}


def test_sdxl_names_go_both_ways_and_bake_into_a_single_file(tmp_path):
    down = normal(1, 2, 2048)
    clip = "text_model.encoder.layers.0.self_attn.k_proj"
    tensors = pair(f"text_encoder_2.{clip}", UP, DOWN)
    for name in SDXL_NAMES.values():
        tensors |= pair(f"unet.{name}", UP, down)
    source = write(tmp_path / "a", tensors)
    lora.convert(source, tmp_path / "b", to="kohya")
    stems = {f"lora_unet_{name}" for name in SDXL_NAMES} | {f"lora_te2_{clip}"}
    assert lora.load(tmp_path / "b").modules.keys() == {stem.replace(".", "_") for stem in stems}
    lora.convert(tmp_path / "b", tmp_path / "c", to="diffusers")
    assert load_file(tmp_path / "c").keys() == tensors.keys()

    fused = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"
    weights = {f"model.diffusion_model.{name}.weight": 0 * UP @ down for name in SDXL_NAMES}
    base = write(tmp_path / "base", weights | {fused: np.zeros((18, 4), np.float32)})
    baked = load_file(lora.bake(source, base, tmp_path / "baked").path)
    assert_close(baked.pop(fused), np.pad(UP @ DOWN, ((6, 6), (0, 0))))
    for weight in baked.values():
        assert_close(weight, UP @ down)
