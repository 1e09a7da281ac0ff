"""JSON schemas in process, checked by an independent validator."""

import functools
import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

from budwood.errors import BudwoodError, UnsupportedError
from budwood.generation import LLM
from budwood.generation.sampling.constraint import GrammarCompiler, schema_text
from support.serving import BOUNDED_SCHEMA
from support.tiny_models import END_ID, VOCAB_SIZE, make_model


def chain(length, wrap):
    def link(index):
        return {"$ref": f"#/$defs/{index}"}

    return link(0) | {"$defs": {str(i): wrap(link(i + 1)) for i in range(length)} | {str(length): {}}}


def nested(schema):
    return functools.reduce(lambda inner, _: {"additionalProperties": inner}, range(90), schema)


@pytest.fixture
def compiler(llm):
    return GrammarCompiler(llm.tokenizer, VOCAB_SIZE + 40, [0, END_ID])


def allowed(constraint):
    logits = np.zeros(VOCAB_SIZE + 40, np.float32)
    constraint.mask(logits)
    return set(np.flatnonzero(logits == 0))


def test_the_mask_follows_the_text_and_copies_are_independent(compiler, llm):
    start = compiler.compile("json_schema", {"enum": [10, 25]})
    constraint = start.copy()
    assert allowed(constraint) == set(llm.tokenizer.encode("12"))
    for token in llm.tokenizer.encode("25"):
        constraint.accept(token)
    assert allowed(constraint) == {0, END_ID}
    assert (
        allowed(start)
        == allowed(compiler.compile("json_schema", {"enum": [10, 25]}))
        == set(llm.tokenizer.encode("12"))
    )
    with pytest.raises(UnsupportedError):
        start.accept(llm.tokenizer.encode("x")[0])


def test_no_special_or_padding_token_enters_a_string(compiler, llm):
    constraint = compiler.compile("json_schema", {"type": "string"})
    constraint.accept(*llm.tokenizer.encode('"'))
    assert allowed(constraint) <= set(range(3, VOCAB_SIZE))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_samples_validate_and_speculation_changes_nothing(tmp_path, kind):
    folder = make_model(tmp_path, tokenizer=kind, vocab_size=300)
    settings = {"json_schema": BOUNDED_SCHEMA, "temperature": 1, "seed": 0, "n": 10}
    prompt = '{"name": "an", "age": 1, "code": "AB-12", "tags": ["red", "green"]}'
    outs = LLM(folder).generate(prompt, **settings)
    for out in outs:
        jsonschema.validate(json.loads(out.text), BOUNDED_SCHEMA)
    assert LLM(folder, draft="lookup").generate(prompt, **settings) == outs


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "zork"}, "zork"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "anyOf"),
        ({"$ref": "#"}, "no JSON fits"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"const": float("nan")}, "not plain JSON"),
        ({"const": {1, 2}}, "not plain JSON"),
        ({"const": "\ud800"}, "JSON schema"),
        (nested(nested({})), "JSON schema"),
        ({"required": list(map(str, range(5001)))}, "5,001 properties"),
        (chain(1000, lambda link: {"properties": {"next": link}}), "different \\$refs"),
        (chain(25, nested), "different \\$refs"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused(compiler, schema, words):
    with pytest.raises(BudwoodError, match=words) as caught:
        compiler.compile("json_schema", schema)
    assert isinstance(caught.value, ValueError) and len(str(caught.value)) < 500


def test_the_deepest_references_that_are_allowed_compile(compiler):
    assert allowed(compiler.compile("json_schema", chain(10, nested)))


def test_the_generate_command_takes_a_schema(folder, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(BOUNDED_SCHEMA))
    command = [sys.executable, "-m", "budwood", "generate", "Hi", "--model", folder, "--json-schema", path]
    output = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    jsonschema.validate(json.loads(output), BOUNDED_SCHEMA)


def test_a_tools_schema_is_held_to_the_limits_whatever_its_length():
    with pytest.raises(ValueError, match="the limit is 262,144"):
        schema_text({"description": "x" * 262_144})
