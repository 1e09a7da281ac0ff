import random

import pytest

import budwood as bw
from budwood.generation.engine.detokenizer import Detokenizer
from support.tiny_models import END_ID, START_ID, make_model
from support.toy_models import force, random_tokens


class Words:
    """A tokenizer whose ids are its tokens' own text."""

    special_token_ids = frozenset()

    def token_bytes(self, token):
        return token.encode()


def released(tokens, stop):
    stream, pieces = Detokenizer(Words(), ["prompt"], stop), []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.push(token))
    return [*pieces, stream.finish()], stream.stopped


def say(llm, tokens, prompt=(70,), **settings):
    processors = [force(tokens, len(prompt))]
    return list(llm.stream(prompt, max_tokens=len(tokens), logits_processors=processors, **settings))


def test_a_stop_string_across_tokens_is_never_emitted(llm):
    assert released(["DEF", "G", "HI", "J"], ["DEFGHIJ"]) == ([""] * 5, True)
    updates = say(llm, llm.tokenizer.encode("DEFGHIJK"), stop="DEFGHIJ")
    assert [update.text for update in updates] == [""] * 7
    assert (updates[-1].finish_reason, updates[-1].completion.text) == ("stop", "")


def test_text_is_held_no_longer_than_it_may_start_a_stop_string():
    assert released(["aD", "E", "x", "DE"], ["DEF"]) == (["a", "", "DEx", "", "DE"], False)
    assert released(["a", "a", "a", "b!"], ["aab"]) == (["", "", "a", "", ""], True)
    assert released(["xabcd"], ["c", "abcd"]) == (["x", ""], True)


def test_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def words(count):
        return ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(count)]

    for _ in range(500):
        tokens, stop = words(6), [word + "a" for word in words(2)]
        prefixes = ["".join(tokens[:count]) for count in range(7)]
        text = next((text for text in prefixes if any(word in text for word in stop)), prefixes[-1])
        cuts = [text.index(word) for word in stop if word in text]
        pieces, stopped = released(tokens, stop)
        assert ("".join(pieces), stopped) == (text[: min(cuts, default=None)], bool(cuts))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("text", ["社区很好😊", "the  tea at the theatre", " a\n\tb \ufffd c"])
def test_pieces_join_to_the_decoded_text(tmp_path, kind, text):
    llm = bw.LLM(make_model(tmp_path, tokenizer=kind))
    tokens = llm.tokenizer.encode(text, special=False)
    updates = say(llm, tokens, prompt=[START_ID])
    assert "".join(update.text for update in updates) == updates[-1].completion.text == text
    assert llm.tokenizer.decode(tokens) == text


def test_a_continuation_keeps_the_space_that_joins_it_to_its_prompt(tmp_path):
    llm = bw.LLM(make_model(tmp_path, tokenizer="sentencepiece"))
    prompt, whole = llm.tokenizer.encode("eat"), llm.tokenizer.encode("eat the tea")
    assert say(llm, whole[len(prompt) :], prompt)[-1].completion.text == " the tea"


def test_broken_utf8_and_special_tokens_read_as_the_tokenizer_reads_them(llm):
    for seed in range(10):
        tokens = random_tokens(30, seed)
        tokens[seed], tokens[seed + 9] = START_ID, END_ID
        assert say(llm, tokens, ignore_eos=True)[-1].completion.text == llm.tokenizer.decode(tokens)


def test_held_text_is_released_at_an_end_token(llm):
    result = say(llm, [*llm.tokenizer.encode("xDE"), END_ID, 70], stop=["DEF"])[-1].completion
    assert (result.text, result.token_ids[-1], result.finish_reason) == ("xDE", END_ID, "stop")
