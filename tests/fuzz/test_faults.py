"""One input for each kind of fault that fuzzing has found, and hostile adapter configs and data rows."""

import tracemalloc

import numpy as np
import pytest

from budwood import lora
from budwood.errors import FormatError, UnsupportedError
from budwood.io.text import MAX_JSON_VALUES
from budwood.training import DataConfig
from budwood.training.data.sources import open_source
from fuzz.targets import TARGETS
from support.adapters import write

pytestmark = pytest.mark.filterwarnings("error")

DEEP = b"[" * 500 + b"]" * 500
SIDE = 17_000  # its square is just above the most values that factors may expand to
REFUSED = {  # name: the target, its input, and what the refusal says
    "repeat count overflows": ("adapter_pattern", b"a{99999999999}", "regular expression"),
    "pattern backtracks": ("adapter_pattern", b"(.*.*)*x", "regular expression"),
    "pattern hoards memory": ("adapter_pattern", b"(){4000000000}", r"regular expression.*\w$"),
    "pattern nests": ("adapter_pattern", b"(" * 5000 + b")" * 5000, "regular expression"),
    "config nests": ("adapter_config", b'{"rank_pattern":' + DEEP + b"}", "nests"),
    "row nests": ("data_json", b'{"text":"a","tools":' + DEEP + b"}", "nests"),
    "row of an array nests": ("data_json", b'[{"text":"a","tools":' + DEEP + b"}]", "nests"),
    "row has too many values": (
        "data_json",
        b'{"text":"a","x":[' + b"0," * MAX_JSON_VALUES + b"0]}",
        "values",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(tmp_path, name):
    target, data, message = REFUSED[name]
    with pytest.raises(FormatError, match=message):
        TARGETS[target].check(data, tmp_path)


def test_an_ambiguous_character_class_raises_no_warning(tmp_path, recwarn):
    TARGETS["adapter_pattern"].check(b"[[u]p_proj", tmp_path)
    assert not recwarn.list


def ones(tmp_path, name, shapes):
    return write(tmp_path / name, {f"x.{role}": np.ones(shape, "f2") for role, shape in shapes.items()})


def loha(rank):
    return {f"hada_w{i}_a": (SIDE, rank) for i in "12"} | {f"hada_w{i}_b": (rank, SIDE) for i in "12"}


@pytest.mark.parametrize(
    ("shapes", "norm"),
    [
        pytest.param(loha(1), SIDE, id="thin LoHa"),
        pytest.param(loha(90), None, id="LoHa whose paired factors are huge"),
        pytest.param(loha(131), None, id="LoHa of full rank"),
        pytest.param({"lokr_w1": (SIDE, 1), "lokr_w2": (1, SIDE)}, SIDE, id="LoKr"),
        pytest.param(
            {"lokr_w1_a": (SIDE, 1), "lokr_w1_b": (1, SIDE), "lokr_w2": (1, 1)},
            SIDE,
            id="LoKr with one huge side",
        ),
    ],
)
def test_factors_that_stand_for_a_huge_matrix_are_not_expanded(tmp_path, shapes, norm):
    path = ones(tmp_path, "a", shapes)
    plain = ones(tmp_path, "b", {"lora_up.weight": (SIDE, 1), "lora_down.weight": (1, SIDE)})
    tracemalloc.start()
    try:
        report = lora.analyze(path)
        for expand in (lora.load(path).modules["x"].delta, lambda: lora.diff(plain, path)):
            with pytest.raises(UnsupportedError, match="289,000,000 values"):
                expand()
        assert tracemalloc.get_traced_memory()[1] < SIDE * SIDE  # a quarter of the matrix
    finally:
        tracemalloc.stop()
    assert report.norm == pytest.approx(norm)
    assert [problem.code for problem in report.problems] == ([] if norm else ["unmeasured"])


def wide_table(tmp_path, before, after):
    names = [f"c{i}" for i in range(before + after)]
    names.insert(before, "text")
    path = tmp_path / "wide.csv"
    path.write_text(",".join(names) + "\n" + ",".join(name.upper() for name in names) + "\n")
    return path


def test_a_wide_table_is_read(tmp_path):
    assert open_source(wide_table(tmp_path, 10_000, 0), DataConfig(), "train")[0].text == "TEXT"


@pytest.mark.parametrize("columns", [(0, 13_000), (13_000, 0)])
def test_a_header_beyond_the_limit_is_named_as_the_cause(tmp_path, columns):
    with pytest.raises(FormatError, match="line 1: the header must end within 65,536 characters"):
        open_source(wide_table(tmp_path, *columns), DataConfig(), "train")
