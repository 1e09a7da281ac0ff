"""Baking adds the change to a copy of the base, and reports what rounding lost."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from budwood import lora
from support.adapters import (
    DOWN,
    UP,
    Q,
    assert_close,
    kohya,
    model_folder,
    named,
    normal,
    peft_folder,
    random_module,
    write,
)


def test_baking_a_diffusers_pipeline(tmp_path):
    write(
        tmp_path / "base/unet/diffusion_pytorch_model.safetensors",
        {"conv_in.weight": np.zeros((6, 4, 3, 3), "f4")},
    )
    write(tmp_path / "base/text_encoder/model.safetensors", {"fc1.weight": 0 * UP @ DOWN})
    vae = write(tmp_path / "base/vae/diffusion_pytorch_model.safetensors", {"conv_in.weight": UP})
    (tmp_path / "base/model_index.json").write_text("{}")
    folded, delta = random_module("loha", 0, 6, 36)
    source = write(tmp_path / "a", named("lora_unet_conv_in", folded) | kohya("lora_te_fc1", UP, DOWN))
    out = lora.bake(source, tmp_path / "base", tmp_path / "out", strength=-2).path
    assert_close(load_file(out / "unet" / vae.name)["conv_in.weight"], -2 * delta.reshape(6, 4, 3, 3))
    assert_close(load_file(out / "text_encoder/model.safetensors")["fc1.weight"], -2 * UP @ DOWN)
    assert (out / "vae" / vae.name).read_bytes() == vae.read_bytes()


def test_bake_reports_what_rounding_lost(tmp_path):
    weight, ids = normal(2, 6, 4).astype(ml_dtypes.bfloat16), np.arange(5)
    base = model_folder(tmp_path / "base", {f"{Q}.weight": weight, "ids": ids}, dtype="bfloat16")
    adapter, delta = peft_folder(tmp_path / "a", {Q: (UP / 500, DOWN)}), UP / 500 @ DOWN
    result = lora.bake(adapter, base, tmp_path / "out")
    expected = (weight.astype(np.float32) + delta).astype(ml_dtypes.bfloat16)
    np.testing.assert_equal(
        load_file(tmp_path / "out/model.safetensors"), {f"{Q}.weight": expected, "ids": ids}
    )
    lost = np.linalg.norm(expected.astype(float) - weight.astype(float) - delta) / np.linalg.norm(delta)
    assert (result.rounding_error, result.unmoved) == pytest.approx(
        (lost, np.mean(expected == weight)), rel=1e-4
    )
    assert "--dtype f32" in str(result)
    assert lora.bake(adapter, base, tmp_path / "exact", dtype="f32").rounding_error < 1e-4
    assert json.loads((tmp_path / "exact/config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({f"language_model.{Q}.weight": UP @ DOWN}, "0 of 1 matched.*language_model"),
        ({f"{Q}.weight": UP}, "6x4.*6x2"),
        ({f"{Q}.weight": np.ones((6, 4), np.int8)}, "quantised"),
        ({f"{Q}.weight": np.full((6, 4), 65504, np.float16)}, "too large for F16"),
    ],
)
def test_a_bake_that_cannot_work_leaves_nothing(tmp_path, weights, message):
    with pytest.raises(ValueError, match=message):
        lora.bake(
            peft_folder(tmp_path / "a", {Q: (100 * UP, DOWN)}),
            model_folder(tmp_path / "base", weights),
            tmp_path / "out",
        )
    assert {path.name for path in tmp_path.iterdir()} == {"a", "base"}


@pytest.mark.parametrize(("size", "dtype"), [(1, "BF16"), (0.02, "F16"), (1e-4, "F32")])
def test_the_smallest_type_that_keeps_the_change_is_found(tmp_path, size, dtype):
    base = model_folder(tmp_path / "base", {f"{Q}.weight": normal(7, 6, 4).astype(ml_dtypes.bfloat16)})
    adapter = peft_folder(tmp_path / "a", {Q: (size * UP, DOWN)})
    baked = lora.bake(adapter, base, tmp_path / "small", dtype="smallest")
    assert (baked.tensors[0].dtype, baked.rounding_error < 0.02) == (dtype, True)
    assert ("--dtype smallest" in str(lora.bake(adapter, base, tmp_path / "plain"))) == (size < 1)
    with pytest.raises(ValueError, match="budwood export"):
        lora.bake(adapter, base, tmp_path / "baked.gguf")
