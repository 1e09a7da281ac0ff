"""`quantize`, and the folders that it writes."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import budwood as bw
from budwood import _core
from budwood.chat.prompt_format import PromptFormat
from budwood.cli.app import app
from budwood.conversion.rounding import Feedback, round_to_int4
from budwood.errors import FormatError, InvalidArgumentError, OverwriteError, UnsupportedError
from budwood.io import open_tensors
from budwood.io.quantized import KEY, WEIGHTS_FILE
from budwood.io.safetensors.writer import replace_metadata
from support.conversions import logits, relative_error
from support.families import FAMILIES, make_family
from support.tiny_models import make_adapter, make_model
from support.training_runs import losses, make_rows, write_rows

GOLDEN = Path(__file__).parents[1] / "release" / "0.2.0" / "quantized"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, base):
    return bw.quantize(base, tmp_path_factory.mktemp("saved"), tokens=1024)


def test_feedback_lowers_the_error_of_the_outputs():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(100, 100)) / np.arange(1, 101)[:, None]
    seen, unseen = (rng.normal(size=(2, 1000, 100)) @ mixing).astype("f")
    weights = rng.normal(size=(50, 100)).astype("f")
    errors = [
        np.linalg.norm(unseen @ (rounded.unpack().numpy() - weights).T) ** 2
        for rounded in (
            round_to_int4(weights, Feedback.of(seen.T @ seen)),
            _core.PackedWeight(bw.tensor(weights), "int4"),
        )
    ]
    assert errors[0] < 0.3 * errors[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gram", [np.zeros((64, 64), "f"), np.ones((64, 64), "f"), np.eye(64, dtype="f")])
def test_odd_rows_and_inputs_are_rounded(gram):
    spike = np.eye(64)[5]
    weights = np.array([np.zeros(64), np.ones(64), -np.ones(64) * 1e30, spike, spike * 1e-20], "f")
    rounded = round_to_int4(weights, Feedback.of(gram)).unpack().numpy()
    # Errors are judged by what the inputs see of them, since feedback makes some that cancel.
    damped = gram + 0.01 * np.eye(64)
    error, size = (((rows @ damped) * rows).sum(1) for rows in (rounded - weights, weights))
    assert (error <= 0.05**2 * size).all()


def divergence(original, other):
    p, q = (bw.tensor(x).log_softmax(-1) for x in (original, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def test_it_beats_plain_int4_and_reports_its_divergence(base, saved):
    ids = np.random.default_rng(0).integers(3, 260, 256).tolist()
    ours, plain = (
        divergence(logits(base, ids=ids), logits(m, ids=ids, weights="int4")) for m in (saved.path, base)
    )
    assert ours < plain
    assert saved.kl == pytest.approx(ours, rel=0.35)
    assert (saved.calibration_tokens, saved.sampled_tokens, saved.held_out_tokens) == (1024, 1024, 128)


def test_a_copy_keeps_the_calibrated_codes(saved):
    weight = bw.models.load_model(saved.path).get_submodule("model.layers.0.mlp.up_proj").weight
    for copied in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert np.array_equal(copied.unpack().numpy(), weight.unpack().numpy())


def test_a_seed_gives_the_same_file(tmp_path, base, saved):
    again = bw.quantize(base, tmp_path, tokens=1024)
    assert (again.path / WEIGHTS_FILE).read_bytes() == (saved.path / WEIGHTS_FILE).read_bytes()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_architecture_is_saved(tmp_path, architecture):
    base = make_family(tmp_path / "base", architecture)
    assert np.array_equal(
        logits(bw.quantize(base, tmp_path / "a", "int8", tokens=64).path), logits(base, weights="int8")
    )
    plain = relative_error(logits(base, weights="int4"), logits(base))
    assert (
        relative_error(logits(bw.quantize(base, tmp_path / "b", tokens=512).path), logits(base)) < 1.3 * plain
    )


def test_an_adapter_is_baked_in_with_its_prompts(tmp_path):
    base = make_model(tmp_path / "base", "smollm3")
    adapter = make_adapter(tmp_path / "adapter", base, targets=["q_proj", "lm_head"], use_dora=True)
    PromptFormat(system="Be brief.").save(adapter)
    result = bw.quantize(adapter, tmp_path / "out", "int8", make_rows(20))
    assert result.kl < 1e-3
    assert relative_error(logits(result.path), logits(base, adapter)) < 0.03
    assert bw.LLM(result.path).tokenizer.templates.format.system == "Be brief."


def test_the_command_calibrates_on_rows_and_samples_the_rest(tmp_path, base):
    write_rows(rows := tmp_path / "rows.jsonl", make_rows(10))
    arguments = [
        "quantize",
        "--model",
        base,
        "--out",
        tmp_path / "out",
        "--calibration",
        rows,
        "--tokens",
        1024,
    ]
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert 0 < report["sampled_tokens"] < report["calibration_tokens"] == 1024
    assert report["size"] == (tmp_path / "out" / WEIGHTS_FILE).stat().st_size


def test_it_is_tuned_and_exported(tmp_path, saved):
    bw.finetune(saved.path, make_rows(16), tmp_path / "tuned", steps=12, lr=1e-2)
    assert losses(tmp_path / "tuned")[-1] < 0.8 * losses(tmp_path / "tuned")[0]
    exported = bw.export(tmp_path / "tuned", tmp_path / "m.gguf", type="f16")
    assert relative_error(logits(exported.path), logits(saved.path, tmp_path / "tuned")) < 5e-3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_the_files_own_pages(saved):
    weight = bw.models.load_model(saved.path).lm_head.weight
    address = weight.panels().numpy().ctypes.data
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(WEIGHTS_FILE)]
    assert any(address in range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines)
    assert address % 32 == 0


@pytest.mark.parametrize("isa", ["portable", ""])
def test_version_1_opens_under_any_instruction_set(isa):
    """The golden folder was written with panels of 32 outputs."""
    program = (
        "import sys, numpy as np, budwood as bw; "
        "weights, expected = bw.load(sys.argv[1]), np.load(sys.argv[1] + '/values.npz'); "
        "assert all(np.array_equal(weights[name].numpy(), expected[name]) for name in expected); "
        "bw.models.load_model(sys.argv[1])(bw.Batch([[1, 2]]))"
    )
    subprocess.run([sys.executable, "-c", program, GOLDEN], env=os.environ | {"BUDWOOD_ISA": isa}, check=True)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"version": 2}, UnsupportedError),
        ({"panel_width": 7}, FormatError),
        ({"matrices": {"lm_head.weight": ["int8", 2**40, 48, False]}}, FormatError),
        ({"matrices": {"lm_head.weight": ["int4", 267, 48, False]}}, FormatError),
    ],
)
def test_a_file_that_lies_is_refused(tmp_path, saved, change, error):
    description = json.loads(open_tensors(saved.path / WEIGHTS_FILE).metadata[KEY])
    change = change | {"matrices": description["matrices"] | change.get("matrices", {})}
    replace_metadata(
        saved.path / WEIGHTS_FILE, tmp_path / WEIGHTS_FILE, {KEY: json.dumps(description | change)}
    )
    (tmp_path / "config.json").write_bytes((saved.path / "config.json").read_bytes())
    with pytest.raises(error, match=WEIGHTS_FILE):
        logits(tmp_path)


def test_bad_requests_leave_nothing(tmp_path, base):
    with pytest.raises(OverwriteError):
        bw.quantize(base, base)
    with pytest.raises(InvalidArgumentError, match="int4 or int8"):
        bw.quantize(base, tmp_path / "out", "int3")
    with pytest.raises(bw.BudwoodError, match=r"absent\.txt"):
        bw.quantize(base, tmp_path / "out", calibration=tmp_path / "absent.txt")
    assert not list(tmp_path.iterdir())
