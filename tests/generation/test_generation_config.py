"""Each field of generation_config.json has its meaning in transformers, or is refused."""

import pytest

import budwood as bw
from budwood.errors import UnsupportedError
from support.tiny_models import START, START_ID, make_model

PROMPT = [5, 6, 7, 5, 6]


@pytest.fixture(scope="module")
def greedy(folder):
    return bw.LLM(folder).generate(PROMPT, max_tokens=12)[0].token_ids


@pytest.mark.compare
@pytest.mark.parametrize(
    "settings",
    [
        lambda t: {"suppress_tokens": t[:3]},
        lambda t: {"begin_suppress_tokens": t[:2]},
        lambda t: {"bad_words_ids": [t[1:3], t[5:6]]},
        lambda t: {"sequence_bias": [[t[1:3], -9.0], [[9], 3.0]], "repetition_penalty": 1.5},
        lambda t: {"no_repeat_ngram_size": 1},
        lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0]]},
        lambda t: {"eos_token_id": [2, t[2]]},
        lambda t: {"eos_token_id": [2, t[2]], "min_new_tokens": 4},
        lambda t: {"eos_token_id": [2, t[2]], "min_length": 8},
        lambda t: {"max_new_tokens": None, "max_length": 9},
    ],
)
def test_a_field_gives_the_tokens_of_transformers(tmp_path, greedy, settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = make_model(tmp_path, generation={"eos_token_id": 2, "max_new_tokens": 12} | settings(greedy))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]))
    tokens = bw.LLM(folder, kv="f32").generate(PROMPT)[0].token_ids
    assert greedy != tokens == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"do_sample": True, "typical_p": 0.9}])
def test_a_method_that_is_lacking_is_refused_until_the_request_chooses_its_own(tmp_path, settings):
    llm = bw.LLM(make_model(tmp_path, generation=settings))
    with pytest.raises(UnsupportedError, match=list(settings)[-1]):
        llm.generate("a", max_tokens=1)
    assert llm.generate("a", max_tokens=1, temperature=0)[0].token_ids


def test_every_kind_of_stop(tmp_path, llm):
    repeating = {"logit_bias": {llm.tokenizer.encode("x")[0]: 99}, "max_tokens": 9}
    stopping = bw.LLM(make_model(tmp_path, generation={"stop_strings": ["xx"]}))
    assert len(stopping.generate("a", **repeating)[0].token_ids) == 2
    assert stopping.generate("a", min_tokens=3, **repeating)[0].text == "xxx"
    assert llm.generate("a", logit_bias={START_ID: 99}, stop=START, max_tokens=9)[0].token_ids == [START_ID]


def test_a_turn_ends_at_the_templates_token_although_no_file_names_it(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    llm = bw.LLM(make_model(tmp_path, chat_template=template))
    result = llm.chat([{"role": "user", "content": "a"}], logit_bias={0: 99}, max_tokens=9)
    assert (result.token_ids, result.finish_reason) == ([0], "stop")
