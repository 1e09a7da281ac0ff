"""One input for each kind of fault that fuzzing has found, and hostile adapter configs and data rows."""

import pytest

from budwood.errors import FormatError
from budwood.io.text import MAX_JSON_VALUES
from fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("error")

DEEP = b"[" * 500 + b"]" * 500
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
