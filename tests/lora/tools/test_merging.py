"""A merge is the weighted sum of the changes."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from budwood import lora
from budwood.errors import InvalidArgumentError, ShapeError
from support.adapters import (
    DOWN,
    UP,
    Q,
    assert_changes,
    changes,
    model_folder,
    named,
    pair,
    peft_folder,
    random_module,
    write,
)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["lora", "loha", "lokr", "full"]), st.floats(-2, 2)), min_size=1, max_size=3
    )
)
def test_a_merge_across_kinds_is_the_weighted_sum(terms):
    with tempfile.TemporaryDirectory() as name:
        paths, total = [], 0
        for seed, (kind, weight) in enumerate([*terms, ("lora", 1)]):
            tensors, delta = random_module(kind, seed, 40, 24)
            paths.append(write(Path(name, str(seed)), named("lora_unet_conv_in", tensors)))
            total += weight * delta
        lora.merge(paths, Path(name, "sum.safetensors"), weights=[*(weight for _, weight in terms), 1])
        assert_changes(Path(name, "sum.safetensors"), {"conv_in": total})


@pytest.mark.parametrize("second", [1, -1])
def test_merging_makes_no_cross_terms(tmp_path, second):
    units = np.eye(2, dtype=np.float32)
    paths = [write(tmp_path / str(i), pair("x", units[:, [i]], units[[i]])) for i in range(2)]
    lora.merge(paths, tmp_path / "sum.safetensors", weights=[1, second])
    assert changes(tmp_path / "sum.safetensors")["x"].tolist() == [[1, 0], [0, second]]


def test_merging_dora_needs_the_base(tmp_path):
    factors = {Q: (np.float32([[1], [0]]), np.float32([[2, 4]]))}
    dora = peft_folder(
        tmp_path / "a", factors, {f"{Q}.lora_magnitude_vector": np.float32([5, 1])}, use_dora=True
    )
    with pytest.raises(InvalidArgumentError, match=r"--base.*DoRA"):
        lora.merge([dora, dora], tmp_path / "sum")
    base = model_folder(tmp_path / "base", {f"{Q}.weight": np.eye(2, dtype=np.float32)})
    lora.merge([dora, dora], tmp_path / "sum", weights=[1, 0.5], base=base)
    assert_changes(tmp_path / "sum", {Q: [[3, 6], [0, 0]]})


def test_merging_adapters_for_different_models_is_refused(tmp_path):
    paths = [write(tmp_path / "a", pair("x", UP, DOWN)), write(tmp_path / "b", pair("x", UP[:3], DOWN))]
    with pytest.raises(ShapeError, match="6x4 and 3x4"):
        lora.merge(paths, tmp_path / "sum")
