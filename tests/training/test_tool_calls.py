import csv

import pytest

import budwood as bw
from support.replies import CLOCK, make_chat_model, tool

TOOLS = [CLOCK, tool("ring", times={"enum": [1, 2, True]})]


def row(*calls, tools=TOOLS, ends_with_calls=False):
    turns = [{"role": "user", "content": "Go"}, bw.Reply(tool_calls=list(calls)).to_message()]
    rest = [{"role": "tool", "content": "ok"}, {"role": "assistant", "content": "Done"}]
    return {"messages": turns + rest * (not ends_with_calls), "tools": tools}


def ring(times):
    return bw.ToolCall("ring", {"times": times})


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A tiny model that has learned one conversation by heart."""
    folder = tmp_path_factory.mktemp("tools")
    model = make_chat_model(folder / "model")
    bw.finetune(model, [row(ring(1))], folder / "out", full=True, steps=80, lr=1e-2, progress=False)
    return folder / "out"


def test_what_was_trained_is_what_is_served(tuned):
    llm, messages = bw.LLM(tuned), row()["messages"][:1]
    first = llm.chat(messages, tools=TOOLS)
    assert first.tool_calls == [ring(1)]
    result = {"role": "tool", "content": "ok"}
    assert llm.chat([*messages, first.to_message(), result], tools=TOOLS).content == "Done"


def test_a_call_is_right_by_its_name_and_its_arguments(tuned):
    tick = bw.ToolCall("clock", {})
    rows = [row(ring(1)), row(ring(1.0)), row(tick, ring(1)), row(ring(2)), row(ring(True)), row(tick)]
    result = bw.evaluate(tuned, rows, progress=False)
    assert (result.to_dict()["tool_call_accuracy"], result.exact_match) == (3 / 7, None)
    assert "42.9%" in str(result)


def test_exact_match_compares_the_calls(tuned, tmp_path):
    rows = [row(ring(times), ends_with_calls=True) for times in (1, 2)]
    assert bw.evaluate(tuned, rows, predictions=tmp_path / "p.csv", progress=False).exact_match == 0.5
    with (tmp_path / "p.csv").open(encoding="utf-8-sig") as file:
        assert {each["prediction"] for each in csv.DictReader(file)} == {
            '{"arguments": {"times": 1}, "name": "ring"}'
        }


def test_tools_that_cannot_be_served_still_give_a_loss(tuned):
    result = bw.evaluate(tuned, [row(ring(1), tools=[{"name": "no good"}])], progress=False)
    assert (result.loss > 0, "tool_call_accuracy" in result.metrics) == (True, False)
