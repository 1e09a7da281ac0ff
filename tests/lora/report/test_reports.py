"""`inspect` and `check`: the figures, the words, and what they say of an adapter that cannot work."""

import hashlib
import json
from html.parser import HTMLParser

import numpy as np
import pytest

from budwood import lora
from support.adapters import Q, V, kohya, model_folder, normal, pair, peft_folder, write

UP, DOWN = normal(0, 6, 2), normal(1, 2, 4)
HOSTILE = "</dd><script>alert(1)</script>\"'><img src=x>\x1b[2J\u202e[bold]{{7*7}}"


def with_spectrum(values, size=64):
    left, right = (np.linalg.qr(normal(seed, size, len(values)))[0] for seed in (0, 1))
    return (left * values).astype(np.float32), right.T


def test_the_figures_of_a_known_spectrum(tmp_path):
    path = write(tmp_path / "a", kohya("x", *with_spectrum([4, 2, 1, 0.1]), alpha=8))
    report = lora.analyze(path).to_dict()
    (module,) = report["modules"]
    assert module["singular_values"] == pytest.approx([8, 4, 2, 0.2], rel=1e-5)
    assert (module["norm"], module["stable_rank"]) == pytest.approx((84.04**0.5, 84.04 / 64))
    assert (module["rank_90"], module["rank_99"], report["parameters"]) == (2, 3, 512)
    assert report["hashes"]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert report["hashes"]["autov1"] is None


def test_unevenly_scaled_factors_keep_their_spectrum(tmp_path):
    up, down = with_spectrum([4, 2, 1])
    tilt = np.float32([1e-12, 1, 1e12])
    report = lora.analyze(write(tmp_path / "a", kohya("x", up * tilt, down / tilt[:, None])))
    assert report.modules[0].spectrum.values == pytest.approx([4, 2, 1], rel=1e-5)


def test_the_promised_saving_is_what_resize_saves(tmp_path):
    path = write(tmp_path / "a", kohya("x", *with_spectrum([1] * 9 + [0.01] * 23)))
    (advice,) = lora.analyze(path).recommendations
    assert "rank 32 holds 99% of its energy in 9" in advice.message
    assert advice.message.endswith("saves 72%")
    assert not advice.rule_of_thumb
    assert lora.resize(path, tmp_path / "b.safetensors", energy=0.99).written.parameters == 9 * 128


def test_the_training_record(tmp_path):
    metadata = {
        "ss_sd_model_name": "base.safetensors",
        "ss_network_dim": "Dynamic",
        "ss_learning_rate": "0.01",
        "ss_unet_lr": "None",
        "ss_steps": "20000",
        "ss_resolution": "(768, 512)",
        "ss_datasets": json.dumps([{"batch_size_per_device": 2}]),
        "ss_num_train_images": "1204",
        "ss_dataset_dirs": json.dumps({"10_quince": {"img_count": 100}, "7_misc": {"img_count": 30}}),
        "ss_tag_frequency": json.dumps({"10_quince": {"qnc": 100, " tree": 40}, "7_misc": {"qnc": 28}}),
        "ss_training_comment": "Trigger words: golden fruit",
        "modelspec.trigger_phrase": "quince",
        "unheard_of": "kept",
    }
    report = lora.analyze(write(tmp_path / "a", kohya("x", UP, DOWN), metadata))
    record = report.training
    assert (record.images, record.images_with_repeats, record.batch_size) == (130, 1204, 2)
    assert (record.dim, record.learning_rate, record.resolution) == (None, 0.01, "768x512")
    words = [(trigger.word, trigger.guess) for trigger in report.trigger_words]
    assert words == [("quince", False), ("golden fruit", True), ("qnc", True), ("misc", True)]
    assert report.to_dict()["metadata"] == metadata
    assert "130 images, with repeats" in str(report)
    advice = [str(advice) for advice in report.recommendations if advice.topic != "rank"]
    assert all(line.startswith("Rule of thumb: ") for line in advice)
    assert all(figure in " ".join(advice) for figure in ("130 images", "308 times", "0.01 is above"))


@pytest.mark.parametrize(
    "value", ["", "nan", "1e999", "-1", "[]", "[[1]]", '{"a": {"b": "x"}}', '{"a": 5}', "{"]
)
def test_odd_metadata_breaks_nothing(tmp_path, value):
    fields = (
        "datasets dataset_dirs tag_frequency steps learning_rate network_dim network_alpha num_train_images"
    )
    report = lora.analyze(
        write(tmp_path / "a", kohya("x", UP, DOWN), {f"ss_{f}": value for f in fields.split()})
    )
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["metadata"]["ss_steps"] == value
    assert report.to_text(full=True) and report.to_html()


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("SD1", "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k", (1280, 768)),
        ("SD2", "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v", (1280, 1024)),
        ("SDXL", "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k", (640, 2048)),
        ("SDXL", "lora_unet_middle_block_1_transformer_blocks_5_attn1_to_q", (1280, 1280)),
        ("ambiguous", "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q", (1280, 1280)),
        ("SD2", "lora_te_text_model_encoder_layers_0_mlp_fc1", (4096, 1024)),
        ("ambiguous", "lora_te2_text_model_encoder_layers_0_mlp_fc1", (5120, 1280)),
        ("SD3", "lora_unet_joint_blocks_0_x_block_attn_qkv", (4608, 1536)),
        ("Flux.1", "transformer.single_transformer_blocks.37.attn.to_q", (3072, 3072)),
        ("Qwen-Image", "transformer.transformer_blocks.3.img_mlp.net.0.proj", (12288, 3072)),
        ("Wan", "diffusion_model.blocks.0.self_attn.q", (1536, 1536)),
        ("Llama-like", Q, (576, 576)),
        ("GPT-2", "transformer.h.0.attn.c_attn", (2304, 768)),
        ("unknown", "head", (8, 8)),
    ],
)
def test_families(tmp_path, family, name, shape):
    report = lora.analyze(write(tmp_path / "a", kohya(name, normal(0, shape[0], 1), normal(0, 1, shape[1]))))
    assert report.family.name == family
    assert bool(report.family.evidence) == (family != "unknown")


def test_shapes_outrank_metadata(tmp_path):
    tensors = kohya("lora_unet_double_blocks_0_img_attn_proj", normal(0, 3072, 1), normal(0, 1, 3072))
    family = lora.analyze(write(tmp_path / "a", tensors, {"ss_base_model_version": "sd_1.5"})).family
    assert family.name == "Flux.1"
    assert any("sd_1.5, but the shapes outrank it" in line for line in family.evidence)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_a_files_text_stays_text(tmp_path):
    metadata = {HOSTILE: HOSTILE, "ss_training_comment": HOSTILE, "modelspec.trigger_phrase": HOSTILE}
    path = write(tmp_path / "<b>\x1b.safetensors", kohya(HOSTILE, UP, DOWN) | {HOSTILE: UP}, metadata)
    report, listing = lora.analyze(path), lora.list_adapters(tmp_path)
    for text in (report.to_text(full=True), str(listing), str(lora.check(path)), str(lora.diff(path, path))):
        assert "<script>" in text
        assert not {"\x1b", "\u202e"} & set(text)
    for page in map(Page, (report.to_html(), listing.to_html())):
        assert "<script>alert(1)" in page.text
        assert not {"script", "img", "link"} & page.tags
        assert not {"src", "href"} & page.attributes
    assert {"svg", "polyline", "table"} <= Page(report.to_html()).tags


def poisoned(array, value):
    array = array.copy()
    array[-1, -1] = value
    return array


@pytest.mark.parametrize(
    ("code", "tensors"),
    [
        ("empty", {}),
        ("no-adapter", {"layer.weight": UP, "layer.bias": UP[0]}),
        ("non-finite", kohya("a", UP, DOWN) | kohya("z", poisoned(UP, np.nan), DOWN)),
        ("non-finite", kohya("a", UP, poisoned(DOWN, np.inf))),
        ("non-finite", kohya("a", UP, DOWN, np.nan)),
        ("non-finite", kohya("a", UP * 1e30, DOWN * 1e30)),
        ("all-zero", kohya("a", 0 * UP, DOWN) | kohya("b", 0 * UP, DOWN)),
        ("half-paired", kohya("a", UP, DOWN) | {"b.lora_down.weight": DOWN}),
        ("half-paired", kohya("a", UP, DOWN) | {"b.alpha": np.float32(1)}),
        ("half-paired", {"a.hada_w1_a": UP, "a.hada_w1_b": DOWN}),
        ("misshapen", kohya("a", UP, normal(0, 3, 4))),
        ("misshapen", kohya("a", UP[:, :0], DOWN[:0])),
        ("misshapen", kohya("a", UP, DOWN) | {"a.dora_scale": normal(0, 5, 1)}),
    ],
)
def test_a_broken_adapter_is_named_and_its_json_stays_valid(tmp_path, code, tensors):
    path = write(tmp_path / "a", tensors)
    verdict, report = lora.check(path), lora.analyze(path)
    assert not verdict.ok
    assert {problem.code for problem in verdict.problems} == {code}
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["problems"][0]["code"] == code
    assert "error" in report.to_text(full=True) and "error" in Page(report.to_html()).text


def test_some_untrained_modules_are_only_a_warning(tmp_path):
    verdict = lora.check(write(tmp_path / "a", kohya("a", UP, DOWN) | kohya("b", 0 * UP, DOWN)))
    assert verdict.ok
    assert [(problem.code, problem.modules) for problem in verdict.problems] == [("zero-modules", ("b",))]


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"r": 8}, "rank 8"),
        ({"rank_pattern": {"v_proj": 4}}, "rank 4"),
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"target_modules": r".*\.(q|k)_proj"}, "target_modules"),
        ({"exclude_modules": ["v_proj"]}, "exclude_modules"),
        ({"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}, "layers_to_transform"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        (
            {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
            None,
        ),
        ({"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0]}, None),
    ],
)
def test_a_config_against_its_tensors(tmp_path, config, word):
    verdict = lora.check(peft_folder(tmp_path, {Q: (UP, DOWN), V: (UP, DOWN)}, **config))
    assert verdict.ok == (word is None)
    assert (word or "ok") in str(verdict).replace(str(tmp_path), "")


def test_against_a_base(tmp_path):
    weight = normal(2, 6, 4)
    base = model_folder(tmp_path / "base", {f"{Q}.weight": weight, f"{V}.weight": normal(3, 8, 4)})
    verdict = lora.check(peft_folder(tmp_path / "a", dict.fromkeys((Q, V, "other"), (UP, DOWN))), base=base)
    fit = verdict.to_dict()["base"]
    assert (verdict.ok, fit["unmatched"], fit["misshapen"][0]["name"], fit["prefix"]) == (
        False,
        ["other"],
        V,
        None,
    )
    assert fit["matched"][0]["relative_norm"] == pytest.approx(
        np.linalg.norm(UP @ DOWN) / np.linalg.norm(weight)
    )


@pytest.mark.parametrize(("ours", "theirs"), [("", "language_model."), ("language_model.", "")])
def test_the_prefix_that_would_fit(tmp_path, ours, theirs):
    base = model_folder(tmp_path / "base", {f"{theirs}{name}.weight": normal(2, 6, 4) for name in (Q, V)})
    adapter = peft_folder(tmp_path / "a", {ours + name: (UP, DOWN) for name in (Q, V)})
    verdict = lora.check(adapter, base=base)
    assert (verdict.ok, verdict.prefix) == (False, (ours, theirs, 2, 2))
    assert "0 of 2 matched" in str(verdict) and "language_model." in str(verdict)
    assert lora.check(adapter, base=base, prefix=f"{ours}={theirs}").ok
    lora.convert(adapter, tmp_path / "fixed", prefix=f"{ours}={theirs}")
    assert lora.check(tmp_path / "fixed", base=base).ok


def test_a_bad_file_does_not_stop_a_listing(tmp_path):
    good = write(tmp_path / "good.dat", pair("x", UP, DOWN))
    peft_folder(tmp_path / "runs/peft", {Q: (UP, DOWN)})
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-10])
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page.ckpt").write_text("<!DOCTYPE html><html>")
    (tmp_path / "notes.txt").write_text("not an adapter")
    (tmp_path / "runs/loop").symlink_to(tmp_path)
    entries = {entry.name: entry for entry in lora.list_adapters(tmp_path).entries}
    assert list(entries) == ["cut.safetensors", "good.dat", "lfs.pt", "page.ckpt", "runs/peft"]
    assert entries["good.dat"].parameters == entries["runs/peft"].parameters == 20
    for name, words in (("cut.safetensors", "10 bytes"), ("lfs.pt", "LFS"), ("page.ckpt", "HTML")):
        assert words in str(entries[name].problems[0])
        assert words in str(lora.check(tmp_path / name).problems[0])


def test_progress_reaches_its_total(tmp_path):
    calls = []
    lora.analyze(
        write(tmp_path / "a", pair("a", UP, DOWN) | pair("b", UP, DOWN)), progress=lambda *c: calls.append(c)
    )
    assert [call[1:] for call in calls if call[0] == "Measuring"] == [(0, 2), (1, 2), (2, 2)]


def test_files_with_the_same_tensors_are_still_told_apart(tmp_path):
    tensors = kohya("lora_unet_middle_block_1_proj_in", UP, DOWN)
    for name, version in (("a", "sdxl_base_v1-0"), ("b", "sd_v2"), ("c", "sd_v2")):
        write(
            tmp_path / f"{name}.safetensors",
            tensors,
            {"ss_base_model_version": version, "modelspec.trigger_phrase": name},
        )
    (tmp_path / "c.safetensors").write_bytes((tmp_path / "c.safetensors").read_bytes()[:-1])
    a, b, c = lora.list_adapters(tmp_path).entries
    assert [(entry.family, entry.trigger_words) for entry in (a, b)] == [("SDXL", ("a",)), ("SD2", ("b",))]
    assert b.bytes == (tmp_path / "b.safetensors").stat().st_size
    assert "cut short" in c.problems[0].message


def test_advice_for_a_language_model(tmp_path):
    metadata = {"examples": "40", "epochs": "20", "learning_rate": "2e-4"}
    advice = " ".join(
        map(str, lora.analyze(write(tmp_path / "a", pair(Q, UP, DOWN), metadata)).recommendations)
    )
    assert all(figure in advice for figure in ("40 examples is few", "20 times", "0.0002 is within"))


@pytest.mark.parametrize(("rslora", "expected"), [(False, True), (True, False)])
def test_advice_on_a_small_scale_allows_for_rslora(tmp_path, rslora, expected):
    folder = peft_folder(
        tmp_path / "a", {Q: (UP, DOWN)}, lora_alpha=0.1, use_rslora=rslora, learning_rate=1e-4
    )
    assert (
        any("a scale of only" in str(advice) for advice in lora.analyze(folder).recommendations) == expected
    )


@pytest.mark.parametrize("name", ["mistyped", "runs/mistyped"])
def test_a_mistyped_folder_is_a_verdict(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (problem,) = lora.check(name).problems
    assert problem.code == "missing"
    assert ("does not exist" in problem.message) == ("/" not in name)  # only the other could be on the hub


def test_advice_on_data_goes_by_what_was_seen(tmp_path):
    path = write(tmp_path / "a", pair(Q, UP, DOWN), {"examples": "10000", "epochs": "0.15"})
    advice = " ".join(map(str, lora.analyze(path).recommendations))
    assert "saw only about 1500 of 10,000" in advice
    assert "examples is enough" not in advice
