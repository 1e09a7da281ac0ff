import json
from types import SimpleNamespace

import pytest

from budwood.errors import BudwoodError
from budwood.models import Tokenizer
from budwood.training import preview_data
from budwood.training.data.prompts import TaskParser
from budwood.training.objectives.graders import Grader, Written, read_replies

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CALL, OTHER = ({"name": "add", "arguments": {"a": a, "b": 2}} for a in (1, 3))


def grade(choice, row, content="", calls=()):
    name, _, argument = choice.partition(":")
    reply = {"role": "assistant", "content": content, "tool_calls": [{"function": call} for call in calls]}
    return Grader(name, argument or None)(TaskParser()({"prompt": "?"} | row), [Written(content, reply)])[0]


@pytest.mark.parametrize(
    ("choice", "row", "right", "wrong"),
    [
        ("exact_match", {"answer": "Paris"}, [" Paris\n"], ["paris", "Paris.", ""]),
        ("exact_match", {"completion": 0}, ["0"], ["0.0"]),
        ("exact_match", {"completion": [{"role": "assistant", "content": "a"}]}, ["a"], ["b"]),
        (
            "final_number",
            {"answer": "3 + 4\n#### 1,200"},
            ["1200", "So $1,200.00.", "7-1200"],
            ["1200 or 3", "-1200", "", "1,2000"],
        ),
        ("final_number", {"solution": -0.5}, ["x = -.5", "\N{MINUS SIGN}0.50", "-$0.5"], ["0.5", "1-0.5"]),
        (r"regex:^\d+:\d+$", {}, ["12:30\n"], ["at 12:30"]),
        ("regex", {"regex": "b+"}, ["abc"], ["ac"]),
        ("json_schema", {}, ["[1]", " {} "], ["{", "NaN", "[" * 100_000, "Here: {}"]),
        ("json_schema", {"schema": SCHEMA}, ['{"n": 1}'], ['{"n": "1"}', "{}"]),
        ("json_schema", {"schema": json.dumps(SCHEMA)}, ['{"n": 1}'], ["[]"]),
    ],
)
def test_replies_are_graded(choice, row, right, wrong):
    assert [grade(choice, row, reply) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_a_schema_comes_from_a_file(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    assert [grade(f"json_schema:{tmp_path}/s.json", {}, reply) for reply in ('{"n": 1}', "{}")] == [1, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"answer": json.dumps([CALL, OTHER])},
        {"tool_calls": [{"type": "function", "function": call} for call in (CALL, OTHER)]},
        {"prompt": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [CALL, OTHER]}]},
    ],
)
def test_tool_calls_must_all_be_right(row):
    made = [[OTHER, CALL], [CALL], [CALL, CALL], [CALL, OTHER, OTHER], []]
    assert [grade("tool_call", row, calls=calls) for calls in made] == [1, 0, 0, 0, 0]


def test_a_sample_is_read_as_the_server_reads_it(model):
    tokenizer = Tokenizer(model)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    task = TaskParser()({"prompt": "?", "tools": tools, "answer": [CALL]})
    texts = [f"<think>3?</think><tool_call>{json.dumps([call])}</tool_call>" for call in (CALL, OTHER)]
    samples = [
        SimpleNamespace(prompt_token_ids=[5], token_ids=[*tokenizer.encode(text), 2], finish_reason="stop")
        for text in texts
    ]
    replies = read_replies(samples, task, tokenizer)
    assert [reply.text for reply in replies] == texts
    assert replies[0].message["reasoning_content"] == "3?"
    assert Grader("tool_call", None)(task, replies) == [1, 0]


def test_an_answer_in_words_asks_for_no_call():
    assert [grade("tool_call", {"answer": "Hello"}, calls=calls) for calls in ([], [CALL])] == [1, 0]


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        ("exact_match", {}, "index 0: the reward exact_match needs the right reply"),
        ("final-number", {"answer": "none"}, "index 0: .* needs a number"),
        ("regex", {}, "needs a pattern"),
        ("regex:(", {}, "malformed"),
        ("json_schema", {"schema": {"type": 3}}, "index 0: the schema is malformed"),
        ("json_schema:missing.json", {}, "missing.json"),
        ("tool_call", {"answer": [3]}, "a tool call"),
        ("exact_match:x", {}, "takes no argument"),
        ("exact", {}, "one of exact_match"),
        ("missing.py:f", {}, "no reward file"),
        (f"{__file__}:missing", {}, "no function called 'missing'"),
    ],
)
def test_a_dry_run_finds_what_cannot_be_graded(model, reward, row, message):
    with pytest.raises(BudwoodError, match=message):
        preview_data(model, [{"prompt": "?"} | row], objective="grpo", reward=reward)


@pytest.mark.parametrize(("answer", "reply"), [("7E+00", "7"), (1e-05, "0.00001"), ("1,234", "1.234e3")])
def test_a_number_is_read_as_spreadsheets_write_it(answer, reply):
    assert grade("final_number", {"answer": answer}, reply) == 1


@pytest.mark.parametrize("answer", ["2,5", "1.234,5", "0,125", "(3)", "3-", "12 345"])
def test_an_ambiguous_number_is_refused(answer):
    with pytest.raises(BudwoodError, match="needs a number"):
        grade("final_number", {"answer": answer})


def test_an_empty_cell_is_no_answer():
    assert grade("exact_match", {"completion": "", "answer": "a"}, "a") == 1
    with pytest.raises(BudwoodError, match="needs the right reply"):
        grade("exact_match", {"answer": ""})


def test_true_is_not_the_argument_1():
    made = ({"name": "add", "arguments": {"a": a, "b": 2}} for a in (1.0, True))
    assert [grade("tool_call", {"answer": repr([CALL])}, calls=[call]) for call in made] == [1, 0]


def test_a_blank_prompt_is_skipped(model):
    rows = [{"prompt": "3 + 4?", "answer": 7}, {"prompt": "", "answer": 7}]
    assert preview_data(model, rows, objective="grpo", reward="final_number").train.empty == 1
