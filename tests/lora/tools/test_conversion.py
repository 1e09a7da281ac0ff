"""A conversion keeps the change, or refuses by name."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file

from budwood import lora
from budwood.errors import UnsupportedError
from support.adapters import (
    DOWN,
    KINDS,
    UP,
    Q,
    V,
    assert_changes,
    changes,
    kohya,
    named,
    normal,
    peft_folder,
    random_module,
    write,
)

PATHS = (Q, V, "model.layers.1.mlp.down_proj")
even = st.integers(1, 6).map(lambda half: 2 * half)
modules = st.tuples(st.sampled_from(KINDS), st.integers(0, 999), even, even, st.integers(1, 5))


@settings(max_examples=40)
@given(st.lists(modules, min_size=1, max_size=3), st.permutations(["peft", "kohya", "diffusers"]))
def test_converting_merging_and_resizing_keep_the_change(specs, conventions):
    tensors, expected = {}, {}
    for path, spec in zip(PATHS, specs, strict=False):
        own, expected[path] = random_module(*spec)
        tensors |= named("lora_unet_" + path.replace(".", "_"), own)
    true_rank = max(np.linalg.matrix_rank(delta.reshape(len(delta), -1)) for delta in expected.values())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = current = write(folder / "source", tensors)
        for convention in conventions:
            current = lora.convert(current, folder / convention, to=convention, expand=True).path
            assert_changes(current, expected)
        for inputs, weights in (([source], [1]), ([source, current], [1.5, -0.5])):
            lora.merge(inputs, folder / "merged", weights=weights, to=conventions[0], overwrite=True)
            assert_changes(folder / "merged", expected)
        assert lora.resize(source, folder / "resized", rank=true_rank, to=conventions[0]).error < 1e-5
        assert_changes(folder / "resized", expected)
        assert lora.diff(source, folder / "resized").similarity == pytest.approx(1)


def test_rslora_is_folded_into_kohyas_alpha(tmp_path):
    source = peft_folder(
        tmp_path / "a", {"odd_name.0": (normal(0, 20, 16), normal(1, 16, 20))}, use_rslora=True
    )
    assert lora.load(source).modules["odd_name.0"].scale == 4
    lora.convert(source, tmp_path / "b", to="kohya")
    assert load_file(tmp_path / "b")["lora_unet_odd_name_0.alpha"] == 64
    lora.convert(tmp_path / "b", tmp_path / "c", to="peft")
    assert_changes(tmp_path / "c", changes(source))


def test_lost_dots_are_looked_up_and_never_guessed(tmp_path):
    source = write(tmp_path / "a", kohya("lora_unet_my_block_0_fc_in", UP, DOWN))
    with pytest.raises(UnsupportedError, match=r"my_block_0_fc_in.*--base"):
        lora.convert(source, tmp_path / "b")
    lora.convert(
        source, tmp_path / "b", base=write(tmp_path / "base", {"my_block.0.fc_in.weight": UP @ DOWN})
    )
    assert_changes(tmp_path / "b", {"my_block.0.fc_in": UP @ DOWN})


@pytest.mark.parametrize(
    ("to", "tensors", "reason"),
    [
        ("peft", random_module("loha", 0)[0], "loha"),
        ("diffusers", random_module("lokr", 0)[0], "lokr"),
        ("peft", random_module("lora", 0)[0] | {"dora_scale": normal(0, 1, 4)}, "input axis"),
        ("peft", {"w_norm": normal(0, 4)}, "norm"),
        ("gguf", random_module("lora", 0)[0] | {"dora_scale": normal(0, 6, 1)}, "DoRA"),
        ("gguf", random_module("locon", 0)[0], "convolution"),
    ],
)
def test_a_target_refuses_by_name(tmp_path, to, tensors, reason):
    source = write(tmp_path / "a", named(Q, tensors))
    with pytest.raises(UnsupportedError, match=f"{Q}: .*{reason}"):
        lora.convert(source, tmp_path / "b", to=to)
    assert list(tmp_path.iterdir()) == [source]
