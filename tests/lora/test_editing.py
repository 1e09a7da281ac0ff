"""Converting, merging, resizing, comparing, extracting, baking and stripping keep or report the change."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from budwood import lora
from budwood.errors import (
    BudwoodError,
    FormatError,
    InvalidArgumentError,
    OverwriteError,
    ShapeError,
    UnsupportedError,
)
from support.adapters import (
    KINDS,
    Q,
    V,
    assert_close,
    kohya,
    model_folder,
    named,
    normal,
    pair,
    peft_folder,
    random_module,
    write,
)

UP, DOWN = normal(0, 6, 2), normal(1, 2, 4)
PATHS = (Q, V, "model.layers.1.mlp.down_proj")

even = st.integers(1, 6).map(lambda half: 2 * half)
modules = st.tuples(st.sampled_from(KINDS), st.integers(0, 999), even, even, st.integers(1, 5))


def changes(path):
    return {module.target.name: module.delta() for module in lora.load(path).modules.values()}


def assert_changes(path, expected):
    found = changes(path)
    assert found.keys() == expected.keys()
    for name, delta in expected.items():
        assert_close(found[name], delta)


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


def test_strip_keeps_the_bytes_and_drops_what_is_private(tmp_path):
    private = dict.fromkeys(
        ("ss_tag_frequency", "ss_datasets", "modelspec.author", "new_trainer_field"), "secret"
    )
    source = write(tmp_path / "a", kohya("x", UP, DOWN, 1), private | {"ss_network_dim": "2", "ss_seed": "7"})
    assert lora.strip(source, tmp_path / "b", keep=["*seed"]).removed == sorted(private)
    before, after = lora.analyze(source), lora.analyze(tmp_path / "b")
    assert before.hashes["data_sha256"] == after.hashes["data_sha256"]
    assert after.adapter.metadata == {"ss_network_dim": "2", "ss_seed": "7"}

    folder = peft_folder(
        tmp_path / "c", {Q: (UP, DOWN)}, lora_alpha=6, base_model_name_or_path="/home/secret/m"
    )
    (folder / "README.md").write_text("secret")
    lora.strip(folder, tmp_path / "d")
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "d").iterdir())
    assert_changes(tmp_path / "d", {Q: 3 * UP @ DOWN})


def test_no_input_or_stranger_is_overwritten(tmp_path):
    source = peft_folder(tmp_path / "a", {Q: (UP, DOWN)})
    notes = write(tmp_path / "documents/precious", {"x": UP})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in (
        source,
        source / "adapter_model.safetensors",
        source / "adapter_config.json",
        tmp_path,
        notes.parent,
    ):
        with pytest.raises(OverwriteError):
            lora.convert(source, output, overwrite=True)
    with pytest.raises(OverwriteError, match="--overwrite"):
        lora.convert(source, notes, to="kohya")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_non_finite_values_are_not_passed_on(tmp_path):
    source = write(tmp_path / "a", pair("x", UP * np.nan, DOWN))
    for edit in (lambda out: lora.convert(source, out), lambda out: lora.resize(source, out, rank=1)):
        with pytest.raises((FormatError, InvalidArgumentError), match="NaN"):
            edit(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_one_wildcard_to_keep_is_not_a_list_of_letters(tmp_path):
    source = write(tmp_path / "a", kohya("x", UP, DOWN, 1), {"ss_seed": "7", "ss_datasets": "secret"})
    assert lora.strip(source, tmp_path / "b", keep="*seed").removed == ["ss_datasets"]


@pytest.mark.parametrize(
    ("function", "output", "options", "message"),
    [
        (lora.convert, "out", {"format": "kohya"}, "no option 'format'"),
        (lora.convert, "out.pt", {"to": "kohya"}, "name out.safetensors"),
        (lora.convert, "out.gguf", {"to": "diffusers"}, "name out.safetensors"),
        (lora.convert, "out.safetensors", {"to": "gguf"}, "name out.gguf"),
        (lora.convert, "out.safetensors", {"to": "peft"}, "name out, a folder"),
        (lora.resize, "out", {"rank": 1.5}, "whole number"),
        (lora.merge, "out", {}, "a list of"),
    ],
)
def test_a_mistaken_call_writes_nothing(tmp_path, function, output, options, message):
    source = peft_folder(tmp_path / "a", {Q: (UP, DOWN)})
    with pytest.raises(BudwoodError, match=message):
        function(source, tmp_path / output, **options)
    assert list(tmp_path.iterdir()) == [source]
