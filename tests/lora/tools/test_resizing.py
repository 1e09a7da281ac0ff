"""Resizing, extracting and comparing report the true error."""

import numpy as np
import pytest
from hypothesis import strategies as st
from safetensors.numpy import load_file

from budwood import lora
from budwood.errors import InvalidArgumentError, UnsupportedError
from support.adapters import (
    DOWN,
    KINDS,
    UP,
    Q,
    V,
    assert_changes,
    assert_close,
    changes,
    kohya,
    model_folder,
    normal,
    pair,
    peft_folder,
    write,
)

even = st.integers(1, 6).map(lambda half: 2 * half)
modules = st.tuples(st.sampled_from(KINDS), st.integers(0, 999), even, even, st.integers(1, 5))


def test_resize_reaches_the_optimal_error_and_reports_it(tmp_path):
    up, down = normal(0, 30, 8).astype(np.float16), normal(1, 8, 20).astype(np.float16)
    source = write(tmp_path / "a", kohya("x", up, down, 4), {"ss_network_dim": "8", "ss_seed": "1"})
    delta = up.astype(float) @ down.astype(float) / 2
    result = lora.resize(source, tmp_path / "b.safetensors", rank=3)
    values = np.linalg.svd(delta, compute_uv=False)
    assert result.error == pytest.approx(np.linalg.norm(values[3:]) / np.linalg.norm(values), rel=1e-4)
    assert result.error == pytest.approx(
        np.linalg.norm(changes(result.written.path)["x"] - delta) / np.linalg.norm(delta)
    )
    smaller = lora.load(result.written.path)
    assert smaller.tensors["lora_unet_x.lora_up.weight"].dtype == "F16"
    assert (smaller.metadata["ss_network_dim"], smaller.metadata["ss_seed"]) == ("3", "1")


def test_cloneofsimo_is_resized_in_its_own_spelling_and_never_renamed(tmp_path):
    source = write(
        tmp_path / "a", {"unet:0:up": UP, "unet:0:down": DOWN}, {"unet": '["Attention"]', "unet:0:rank": "2"}
    )
    smaller = lora.load(lora.resize(source, tmp_path / "b.safetensors", rank=1).written.path)
    assert (smaller.tensors["unet:0:up"].shape, smaller.metadata["unet:0:rank"]) == ((6, 1), "1")
    with pytest.raises(UnsupportedError, match="does not name them"):
        lora.convert(source, tmp_path / "c", to="kohya")


def test_diff_compares_changes_and_not_factors(tmp_path):
    mix = normal(5, 2, 2)
    other = normal(6, 6, 2)
    a = write(tmp_path / "a", pair(Q, UP, DOWN) | pair(V, UP, DOWN) | pair("lone", UP, DOWN))
    b = peft_folder(tmp_path / "b", {Q: (-UP @ mix, np.linalg.inv(mix) @ DOWN), V: (other, DOWN)})
    result = lora.diff(a, b)
    cosine = np.vdot(UP @ DOWN, other @ DOWN) / np.linalg.norm(UP @ DOWN) / np.linalg.norm(other @ DOWN)
    assert [pair.similarity for pair in result.modules] == pytest.approx([-1, cosine], abs=1e-5)
    assert (result.only_in_a, result.only_in_b) == (["lone"], [])


def test_extract_recovers_a_low_rank_difference(tmp_path):
    weights = {
        f"{Q}.weight": normal(2, 6, 4),
        f"{V}.weight": normal(3, 6, 4),
        "model.norm.weight": normal(4, 4),
    }
    tuned = weights | {f"{Q}.weight": weights[f"{Q}.weight"] + UP @ DOWN, "model.norm.weight": normal(5, 4)}
    folders = model_folder(tmp_path / "base", weights), model_folder(tmp_path / "tuned", tuned)
    result = lora.extract(*folders, tmp_path / "peft", energy=0.99999)
    assert_changes(tmp_path / "peft", {Q: UP @ DOWN})
    assert result.modules[0].rank == 2 and "model.norm.weight" in str(result)
    lora.extract(*folders, tmp_path / "all.safetensors", rank=2)
    lora.bake(tmp_path / "all.safetensors", folders[0], tmp_path / "baked")
    for key, weight in load_file(tmp_path / "baked/model.safetensors").items():
        assert_close(weight, tuned[key])
    with pytest.raises(InvalidArgumentError, match="nothing to extract"):
        lora.extract(folders[0], folders[0], tmp_path / "none", rank=2)
