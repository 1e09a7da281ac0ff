"""Every spelling and kind reads into the same representation, and the real samples give their values."""

import json

import ml_dtypes
import numpy as np
import pytest

from budwood import lora
from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from support.adapters import (
    DOWN,
    KINDS,
    UP,
    Q,
    V,
    assert_close,
    kohya,
    named,
    normal,
    only,
    pair,
    peft_folder,
    random_module,
    write,
)

ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"


@pytest.mark.parametrize(
    ("key", "sides", "path"),
    [
        (
            "lora_unet_" + ATTENTION.replace(".", "_") + "_to_q.lora_{}.weight",
            ("down", "up"),
            f"{ATTENTION}.to_q",
        ),
        (f"unet.{ATTENTION}.to_q.lora_{{}}.weight", "AB", f"{ATTENTION}.to_q"),
        (f"unet.{ATTENTION}.to_q.lora_{{}}.default.weight", "AB", f"{ATTENTION}.to_q"),
        (f"diffusion_model.{ATTENTION}.to_q.lora_{{}}", "AB", f"{ATTENTION}.to_q"),
        (f"{ATTENTION}.processor.to_out_lora.{{}}.weight", ("down", "up"), f"{ATTENTION}.to_out.0"),
        (f"unet.{ATTENTION}.to_k.lora.{{}}.weight", ("down", "up"), f"{ATTENTION}.to_k"),
        ("text_encoder.a.q_proj.lora_linear_layer.{}.weight", ("down", "up"), "a.q_proj"),
        ("double_blocks.3.processor.qkv_lora1.{}.weight", ("down", "up"), "double_blocks.3.img_attn.qkv"),
        ("double_blocks.3.processor.proj_lora2.{}.weight", ("down", "up"), "double_blocks.3.txt_attn.proj"),
        ("unet:7:{}", ("down", "up"), "7"),
        (f"base_model.model.{Q}.lora_{{}}.weight", "AB", Q),
    ],
)
def test_spellings(tmp_path, key, sides, path):
    module = only(write(tmp_path / "no-extension", {key.format(sides[0]): DOWN, key.format(sides[1]): UP}))
    assert (module.target.path, module.kind, module.rank, module.scale) == (path, "lora", 2, 1)
    assert_close(module.delta(), UP @ DOWN)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(6, 4, 2), (40, 24, 3), (4, 6, 8)])
def test_kinds_give_their_change_and_its_singular_values(tmp_path, kind, size):
    tensors, delta = random_module(kind, 0, *size)
    path = write(tmp_path / "a.safetensors", named("lora_unet_x", tensors))
    assert only(path).kind == kind.partition("-")[0]
    assert only(path).delta().dtype == np.float32
    assert_close(only(path).delta(), delta)
    expected = np.linalg.svd(delta.reshape(len(delta), -1), compute_uv=False)
    found = lora.analyze(path).modules[0].spectrum.values
    assert_close(np.pad(found, (0, len(expected)))[: len(expected)], expected)


def test_mlx_scale_is_not_divided_by_the_rank(tmp_path):
    tensors = {f"{Q}.lora_a": DOWN.T, f"{Q}.lora_b": UP.T}
    write(
        tmp_path / "adapters.safetensors",
        tensors | {"model.embed_tokens.lora_a": UP, "model.embed_tokens.lora_b": DOWN},
    )
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": 2, "scale": 10.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    adapter = lora.load(tmp_path)
    assert (adapter.convention, adapter.problems, len(adapter.modules)) == ("mlx", (), 2)
    for module in adapter.modules.values():
        assert_close(module.delta(), 10 * UP @ DOWN)


def test_rank_is_the_down_factors_first_axis(tmp_path):
    up, down = (normal(0, *shape).astype(ml_dtypes.bfloat16) for shape in ((8, 16, 1, 1), (16, 4, 3, 3)))
    report = lora.analyze(
        write(tmp_path / "a", kohya("lora_unet_conv", up, down), {"ss_network_dim": "4"})
    ).to_dict()
    assert (report["modules"][0]["rank"], report["modules"][0]["shape"]) == (16, [8, 4, 3, 3])
    values = down.astype(np.float64)
    figures = [report["tensors"][0][name] for name in ("mean", "std", "min", "max", "nonzero_ratio")]
    assert report["tensors"][0]["dtype"] == "BF16"
    assert figures == pytest.approx([values.mean(), values.std(), values.min(), values.max(), 1])


def test_no_alpha_means_scale_one_and_says_so(tmp_path):
    path = write(tmp_path / "a", pair("a", UP, DOWN) | pair("b", normal(0, 9, 8), normal(1, 8, 9)))
    modules = lora.analyze(path).to_dict()["modules"]
    assert [(m["rank"], m["scale"], "assumed" in m["scale_source"]) for m in modules] == [
        (2, 1, True),
        (8, 1, True),
    ]


def test_zero_alpha_is_scale_one_with_a_warning(tmp_path):
    adapter = lora.load(write(tmp_path / "a", kohya("x", UP, DOWN, 0)))
    assert (adapter.modules["x"].scale, [problem.code for problem in adapter.problems]) == (1, ["zero-alpha"])


def test_diffusers_embedded_config_is_per_component(tmp_path):
    config = {
        "transformer.r": 2,
        "transformer.lora_alpha": 6,
        "text_encoder.r": 2,
        "text_encoder.lora_alpha": 1,
    }
    tensors = pair("transformer.a", UP, DOWN) | pair("text_encoder.a", UP, DOWN)
    modules = lora.load(write(tmp_path / "a", tensors, {"lora_adapter_metadata": json.dumps(config)})).modules
    assert (modules["transformer.a"].scale, modules["text_encoder.a"].scale) == (3, 0.5)


def test_patterns_match_after_a_dot_and_the_first_wins(tmp_path):
    patterns = {"proj": 100, r"layers\.\d+\.self_attn\.(q|k)_proj": 6, "q_proj": 50}
    modules = lora.load(peft_folder(tmp_path, {Q: (UP, DOWN), V: (UP, DOWN)}, alpha_pattern=patterns)).modules
    assert (modules[Q].scale, modules[V].scale) == (3, 1)
    assert "alpha_pattern" in modules[Q].scale_source


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(.*)*(.*)*!", "takes over"),
        ("(", "not a valid"),
        ("*", "not a valid"),
        ("a{99999999999}", "not a valid"),
    ],
)
def test_a_bad_pattern_is_an_error_and_never_a_hang(tmp_path, pattern, message):
    with pytest.raises(FormatError, match=f"`rank_pattern`.*{message}"):
        lora.load(peft_folder(tmp_path, {Q: (UP, DOWN)}, rank_pattern={pattern: 2}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    config = peft_folder(tmp_path, {Q: (UP, DOWN)}, lora_alpha=5) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), encoding, newline="\r\n")
    assert only(tmp_path).scale == 2.5


def test_dora_needs_its_base(tmp_path):
    tensors = kohya("x", np.float32([[1], [0]]), np.float32([[2, 4]])) | {
        "x.dora_scale": np.float32([[5], [1]])
    }
    path = write(tmp_path / "a", tensors)
    assert_close(np.eye(2) + only(path).delta(np.eye(2)), [[3, 4], [0, 1]])
    with pytest.raises(InvalidArgumentError, match="base"):
        only(path).delta()
    report = lora.analyze(path).to_dict()
    assert (report["norm"], report["modules"][0]["norm"], report["modules"][0]["kind"]) == (
        None,
        None,
        "dora",
    )


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("oft", {"oft_blocks": (2, 3, 3)}),
        ("oft", {"oft_diag": (2, 3, 3)}),
        ("boft", {"oft_blocks": (2, 2, 3, 3), "rescale": (6, 1)}),
        ("ia3", {"weight": (6,), "on_input": ()}),
        ("glora", {f"{name}.weight": (2, 2) for name in ("a1", "a2", "b1", "b2")}),
        ("adalora", {"lora_A": (0, 4), "lora_B": (6, 0), "lora_E": (0, 1)}),
    ],
)
def test_other_kinds_are_named_and_never_computed(tmp_path, kind, shapes):
    path = write(
        tmp_path / "a",
        {f"lycoris_x.{suffix}": np.ones(shape, np.float32) for suffix, shape in shapes.items()},
    )
    assert lora.analyze(path).kinds == {kind: 1}
    assert lora.load(path).unrecognised == ()
    with pytest.raises(UnsupportedError, match=kind):
        lora.merge([path], tmp_path / "out.safetensors")


def test_no_key_is_dropped_silently(tmp_path):
    path = write(tmp_path / "a", kohya("lora_unet_conv_in", UP, DOWN) | {"bundle_emb.word.vectors": UP})
    assert "bundle_emb.word.vectors" in str(lora.analyze(path))
    lora.resize(path, tmp_path / "same.safetensors", rank=1)
    assert_close(lora.load(tmp_path / "same.safetensors").tensors["bundle_emb.word.vectors"].read(), UP, 0)
    with pytest.raises(UnsupportedError, match="bundle_emb"):
        lora.convert(path, tmp_path / "peft")
    with pytest.raises(UnsupportedError, match="bundle_emb"):
        lora.merge([path], tmp_path / "merged.safetensors")
    assert "bundle_emb" in str(lora.convert(path, tmp_path / "peft", drop_unrecognised=True))


def test_the_gpt2_sample(shared):
    report = lora.analyze(shared / "samples/lora/peft_gpt2").to_dict()
    assert (report["family"], len(report["modules"]), report["parameters"]) == ("GPT-2", 36, 811_008)
    assert {(module["rank"], module["scale"]) for module in report["modules"]} == {(8, 4)}
    assert report["norm"] == pytest.approx(21.440998, abs=1e-6)
    assert (report["hashes"]["autov2"], report["problems"]) == ("130792c9a7", [])


def test_the_stable_diffusion_sample(shared):
    report = lora.analyze(shared / "samples/lora/diffusers_sd15.safetensors").to_dict()
    assert (report["family"], report["rank_distribution"], report["parameters"]) == (
        "SD1",
        {"4": 128},
        797_184,
    )
    assert report["norm"] == pytest.approx(4.730204, abs=1e-6)
    assert [report["hashes"][f"autov{i}"] for i in "123"] == ["68f5c450", "fb286c8e56", "ddd48cd74131"]


def test_the_flux_samples(shared, tmp_path):
    kinds = {}
    for name, shapes in json.loads((shared / "samples/lora/keys_flux_shapes.json").read_text()).items():
        header, end = {}, 0
        for key, shape in shapes.items():
            header[key] = {
                "dtype": "F16",
                "shape": shape,
                "data_offsets": [end, end := end + 2 * int(np.prod(shape))],
            }
        text = json.dumps(header).encode()
        with (tmp_path / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)  # sparse
        assert all(module.target.dotted for module in lora.load(tmp_path / name).modules.values())
    for entry in lora.list_adapters(tmp_path).entries:
        assert (entry.family, entry.problems) == ("Flux.1", ())
        kinds[entry.name.split("_")[1]] = entry.kinds
    assert kinds == {"lora": ("lora",), "dora": ("dora",), "control": ("lora", "replacement")}


def test_the_checkpoint_samples(shared):
    report = lora.analyze(shared / "samples/lora/torch_zip_fortran.pth").to_dict()
    (tensor,) = report["tensors"]
    assert [tensor[name] for name in ("dtype", "shape", "min", "max", "mean")] == [
        "I64",
        [2, 3, 4],
        1,
        24,
        12.5,
    ]
    assert lora.analyze(shared / "samples/lora/torch_checkpoint.pt").to_dict()["metadata"]["epoch"] == "42"


def test_a_rank_for_each_module_needs_no_search(tmp_path, monkeypatch):
    monkeypatch.setattr("budwood.lora.formats.patterns._match_in_child", None)
    alphas = {f"layers.{index}.q": index + 1 for index in range(400)} | {"outer.layers.3.q": 0.5}
    factor = np.ones((1, 1), np.float32)
    modules = (lora.Module.from_factors(path, factor, factor, alpha) for path, alpha in alphas.items())
    lora.convert(lora.Adapter.of(modules), tmp_path / "peft")
    assert {name: module.scale for name, module in lora.load(tmp_path / "peft").modules.items()} == alphas
