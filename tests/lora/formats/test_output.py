"""No command destroys a file, or writes what cannot be used."""

import numpy as np
import pytest

from budwood import lora
from budwood.errors import BudwoodError, FormatError, InvalidArgumentError, OverwriteError
from support.adapters import DOWN, UP, Q, pair, peft_folder, write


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
