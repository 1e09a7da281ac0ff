"""What a release stored opens whole, and what it left unfinished resumes.

Computed values are compared within rounding, since the files may come from another instruction set.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from release import pin, surface
from support.training_runs import QUIET, adapter_tensors, assert_tensors_close, losses, read_metrics

pytestmark = pytest.mark.usefixtures("release")


def assert_holds(new, old):
    """Every old field is there with its value. New ones may have been added."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item)
    else:
        assert new == (pytest.approx(old, rel=1e-5, abs=1e-8) if isinstance(old, float) else old)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_tensor_file_opens_with_its_metadata():
    loaded = bw.load("tensors.safetensors")
    assert {name: x.tolist() for name, x in loaded.items()} == {"matrix": pin.MATRIX.tolist(), "count": [7]}
    assert loaded.metadata["step"] == "7"
    assert loaded.model_metadata == bw.ModelMetadata("gpt", **pin.SHAPE)


def test_an_adapter_gives_the_loss_that_its_run_recorded():
    loss = bw.evaluate("model", "valid.jsonl", adapter="adapter").loss
    assert loss == pytest.approx(read_metrics(Path("adapter"))[-1]["valid_loss"], rel=1e-4)


def test_a_report_keeps_its_fields_and_values():
    old, new = json.loads(Path("report.json").read_text()), bw.lora.analyze("adapter").to_dict()
    del old["recommendations"]  # wording for people
    assert_holds(json.loads(json.dumps(new)), old)


def test_a_kohya_file_gives_back_its_dotted_paths():
    assert "budwood.paths.v1" in bw.load("kohya.safetensors").metadata
    bw.lora.convert("kohya.safetensors", "peft", to="peft")
    np.testing.assert_array_equal(
        adapter_tensors(Path("peft"))[f"base_model.model.{pin.UNUSUAL_PATH}.lora_A.weight"], pin.MATRIX
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_resumes_from_its_checkpoint():
    before = read_metrics(Path("run"))
    bw.finetune("model", "rows.jsonl", "run", resume=True, **pin.RUN)
    assert read_metrics(Path("run"))[:3] == before  # with their seconds, so they were not run again
    assert losses(Path("run")) == pytest.approx(losses(Path("adapter")), rel=1e-4)
    assert_tensors_close(adapter_tensors(Path("run")), adapter_tensors(Path("adapter")), 1e-3)


def test_a_batch_job_resumes_from_its_output():
    written = Path("half_answers.jsonl").read_text().rpartition("\n")[0]
    pin.run_batch("half_answers.jsonl")
    assert Path("half_answers.jsonl").read_text().startswith(written)
    assert surface.field_paths(read_rows("half_answers.jsonl")) >= surface.field_paths(
        read_rows("answers.jsonl")
    )
    assert_holds(read_rows("half_answers.jsonl"), read_rows("answers.jsonl"))


@pytest.mark.parametrize("release", [Path(__file__).with_name("0.1.0")], indirect=True, ids=["0.1.0"])
def test_a_run_resumes_with_a_warning_if_its_rows_now_read_differently(release):
    """That release joined text parts otherwise, ignored `train`, and left JSON in texts and arguments."""
    settings = {"steps": 2, "rank": 1, "resume": True, **QUIET}
    with pytest.raises(bw.errors.StateError, match="other training data"):
        bw.finetune("model", "valid.jsonl", "reread_run", **settings)
    with pytest.warns(UserWarning) as caught:
        assert bw.finetune("model", "reread.jsonl", "reread_run", **settings).finished
    assert any("come out differently" in str(warning.message) for warning in caught)
