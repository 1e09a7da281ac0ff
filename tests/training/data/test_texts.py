"""Labels and scores, as tables hold them."""

import pytest

from budwood.errors import FormatError
from budwood.training import DataConfig
from budwood.training.data.sources import open_source
from budwood.training.data.texts import LabelParser, MatchParser, Texts


@pytest.fixture
def read(tmp_path):
    def read(content, parser):
        (tmp_path / "rows.csv").write_text(content, encoding="utf-8")
        return list(open_source(tmp_path / "rows.csv", DataConfig(), "train", parser=parser()))

    return read


def test_spellings_of_one_label(read):
    labels = ["1", " 1 ", "1.0", "1E+00", "e\N{COMBINING ACUTE ACCENT}", "007", "1.5", "1E5"]
    rows = read("text,label\n" + "".join(f"a,{label}\n" for label in labels), LabelParser)
    assert [row.label for row in rows] == ["1"] * 4 + ["\xe9", "007", "1.5", "1E5"]


def test_an_empty_cell_makes_no_pair(read):
    rows = read("text,text_pair,label\na,b,x\nc,,y\n", LabelParser)
    assert [row.texts for row in rows] == [("a", "b"), ("c",)]


@pytest.mark.parametrize(
    "content",
    ["sentence1;sentence2;score\na;b, c;4,2\n", "a;b, c;4,2\n", 'a,"b, c",4.2,\n', "a\tb, c\t4,2\n"],
)
def test_a_scored_pair(read, content):
    assert read(content, MatchParser) == [Texts(("a", "b, c"), score=4.2)]


def test_an_ambiguous_score_is_refused(read):
    with pytest.raises(FormatError, match=r"line 2: .* such as 4\.2, not '4,200'"):
        read("sentence1;sentence2;score\na;b;4,200\n", MatchParser)


@pytest.mark.compare
def test_a_data_frame_is_read_by_rows():
    frame = pytest.importorskip("pandas").DataFrame({"text": ["a", "b"], "label": [1.0, 2.0]}, index=[7, 3])
    rows = open_source(frame, DataConfig(), "train", parser=LabelParser())
    assert list(rows) == [Texts(("a",), "1"), Texts(("b",), "2")]
