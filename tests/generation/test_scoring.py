"""Scoring continuations, answering many conversations, and constraints that are not JSON."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import budwood as bw
from budwood.errors import BudwoodError
from support.serving import HELLO

LABELS = ["pear", "pear tree", "社区", 'say "no"', "x" * 70]


def summed_logprob(llm, prompt, tokens, adapter):
    logits = llm.logits(prompt + tokens, adapter).astype(np.float64)[len(prompt) - 1 : -1]
    return (logits[range(len(tokens)), tokens] - np.log(np.exp(logits).sum(1))).sum()


@pytest.mark.parametrize("limits", [{}, {"max_running": 2, "max_step_tokens": 7}])
@pytest.mark.parametrize(("prompt", "adapter"), [("Which of these? " * 3, None), (HELLO, "a")])
def test_scores_are_summed_logprobs_and_the_prompt_is_read_once(folder, adapters, limits, prompt, adapter):
    llm = bw.LLM(folder, adapters=adapters, limits=bw.SchedulerLimits(**limits), draft="lookup")
    ids = llm.encode_chat(prompt) if adapter else llm.tokenizer.encode(prompt)
    scores = llm.score(prompt, [*LABELS, "", [2]], adapter=adapter)
    assert llm.stats().prompt_tokens == len(ids)
    expected = [summed_logprob(llm, ids, llm.tokenizer.encode(label), adapter) for label in LABELS]
    assert scores == pytest.approx([*expected, 0, summed_logprob(llm, ids, [2], adapter)], rel=1e-5)
    assert llm.score(prompt, LABELS[1:2], adapter=adapter) == scores[1:2]


def test_a_continuation_beyond_the_context_is_refused(llm):
    with pytest.raises(BudwoodError, match="context allows 1024"):
        llm.score("a", ["x" * 1024])


def test_conversations_are_answered_as_each_would_be_alone(llm):
    conversations = [HELLO, [{"role": "user", "content": "Bye"}]]
    assert llm.chat(conversations, max_tokens=5) == [llm.chat(each, max_tokens=5) for each in conversations]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choices": LABELS}, "|".join(map(re.escape, LABELS))),
        ({"regex": r"[A-C]{2}-[0-9]"}, r"[A-C]{2}-\d"),
        ({"grammar": 'start: "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'root ::= "<" digit digit ">"\ndigit ::= [0-9]'}, r"<\d\d>"),
    ],
)
def test_answers_keep_to_their_constraint(llm, constraint, pattern):
    texts = {out.text for out in llm.generate("Pick", n=20, temperature=3, seed=0, **constraint)}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"choices": []}, "one or more strings"),
        ({"choices": "yes"}, "one or more strings"),
        ({"regex": "("}, "regex"),
        ({"grammar": "start: absent"}, "absent"),
        ({"regex": "a", "choices": ["a"]}, "one constraint"),
        ({"regex": "a" * 300_000}, "limit"),
        ({"json_schema": {"properties": {f"p{i}": {} for i in range(4990)}}}, "4,990 optional.*2,000"),
    ],
)
def test_a_bad_constraint_is_refused(llm, constraint, words):
    with pytest.raises(BudwoodError, match=words):
        llm.generate("Pick", **constraint)


def test_a_schema_may_have_hundreds_of_optional_properties(llm):
    schema = {
        "type": "object",
        "properties": {f"p{i}": {"const": 1} for i in range(600)},
        "additionalProperties": False,
    }
    assert llm.generate("Pick", json_schema=schema, max_tokens=8)[0].text.startswith("{")


def test_lookup_works_where_a_draft_token_costs_as_much_as_a_pass(folder):
    code = (
        f"import budwood as bw; bw.LLM({str(folder)!r}, weights='int4', draft='lookup').generate('a a "
        "a', max_tokens=4)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"BUDWOOD_ISA": "portable"}, check=True)
