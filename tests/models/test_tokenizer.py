"""The tokenizer and its chat templates."""

import json
from datetime import datetime

import pytest
from hypothesis import given, strategies as st

from budwood.errors import (
    DTypeError,
    FormatError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    UnsupportedError,
)
from budwood.models import Tokenizer, load_tokenizer
from support.tiny_models import (
    CHAT_TEMPLATE,
    END,
    END_ID,
    START,
    START_ID,
    VOCAB_SIZE,
    make_model,
    make_tokenizer,
    write_json,
)

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_TEXT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Tokenizer(make_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return Tokenizer(make_tokenizer(tmp_path_factory.mktemp("pieces"), "sentencepiece"))


@given(text=st.text(min_size=1).filter(lambda text: "▁" not in text))
def test_text_survives_encoding(byte_level, pieces, text):
    for tokenizer, prefix in ((byte_level, b""), (pieces, b" ")):
        ids = tokenizer.encode(text, special=False)
        assert tokenizer.decode(ids) == text
        assert b"".join(map(tokenizer.token_bytes, ids)) == prefix + text.encode()


def test_every_byte_has_its_token(byte_level):
    assert {byte_level.token_bytes(token) for token in range(3, 259)} == {
        bytes([byte]) for byte in range(256)
    }


def test_there_is_one_start_token(pieces):
    plain = pieces.encode("the")
    assert plain == [START_ID, *pieces.encode("the", special=False)]
    assert pieces.encode(f"{START}the") == plain
    assert pieces.encode_batch(["the", f"{START}the"]) == [plain, plain]
    assert pieces.encode_with_offsets(f"{START}the") == (plain, [(0, 12), (12, 15)])
    assert pieces.encode_chat(HELLO)[:2].count(START_ID) == 1


@pytest.mark.parametrize("special", [False, True])
def test_start_tokens_that_the_text_repeats_are_kept(byte_level, special):
    assert byte_level.encode(START * 2, special) == [START_ID] * 2


def test_offsets_count_characters(byte_level):
    assert byte_level.encode_with_offsets("é the")[1] == [(0, 1), (0, 1), (1, 5)]


def test_end_tokens_come_from_every_file(tmp_path):
    tokenizer = load_tokenizer(make_model(tmp_path, eos_token_id=7, generation={"eos_token_id": [8, 9]}))
    assert (tokenizer.eos_token_id, tokenizer.end_token_ids) == (END_ID, {END_ID, 7, 8, 9})


def test_special_and_padding_ids_have_no_text(byte_level):
    ids = [*byte_level.encode("a"), END_ID, VOCAB_SIZE + 5]
    assert (byte_level.decode(ids), byte_level.decode(ids, skip_special=False)) == ("a", f"a{END}")
    assert [token in byte_level.special_token_ids for token in ids] == [False, True, False]
    assert byte_level.token_bytes(VOCAB_SIZE + 5) == b""


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t: t.encode(b"a"), DTypeError),
        (lambda t: t.encode_batch("one string"), DTypeError),
        (lambda t: t.encode("a\udcff"), InvalidArgumentError),
        (lambda t: t.decode([-1]), OutOfRangeError),
        (lambda t: t.decode(["a"]), DTypeError),
        (lambda t: t.token_bytes(-1), OutOfRangeError),
        (lambda t: t.render_chat([]), InvalidArgumentError),
        (lambda t: t.render_chat("Hello"), InvalidArgumentError),
        (lambda t: t.render_chat([{"content": "Hello"}]), InvalidArgumentError),
        (lambda t: t.render_chat([{"role": "user", "content": 5}]), InvalidArgumentError),
        (lambda t: t.render_chat([{"role": "user"}]), InvalidArgumentError),
        (lambda t: t.render_chat(HELLO, chat_template=5), InvalidArgumentError),
    ],
)
def test_bad_arguments(byte_level, call, error):
    with pytest.raises(error):
        call(byte_level)


def test_the_fingerprint_follows_the_vocabulary_alone(byte_level, pieces, tmp_path):
    assert Tokenizer(make_tokenizer(tmp_path, chat_template=None)).fingerprint == byte_level.fingerprint
    assert pieces.fingerprint != byte_level.fingerprint


def test_saved_padding_and_truncation_are_ignored(byte_level, tmp_path):
    saved = json.loads(byte_level.to_json())
    saved["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    saved["padding"] = {
        "strategy": {"Fixed": 50},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "",
    }
    write_json(tmp_path / "tokenizer.json", saved)
    assert Tokenizer(tmp_path).encode("abcdef") == byte_level.encode("abcdef")


def test_older_layouts(byte_level, tmp_path):
    model = json.loads(byte_level.to_json())["model"]
    write_json(tmp_path / "vocab.json", model["vocab"])
    (tmp_path / "merges.txt").write_text(
        "\n".join(["#version: 0.2", *map(" ".join, model["merges"])]), "utf-8"
    )
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": END}})
    write_json(tmp_path / "added_tokens.json", {"<b>": VOCAB_SIZE + 1, "<a>": VOCAB_SIZE})
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, END_ID)
    assert tokenizer.encode(f"in the{END}<b>") == [*byte_level.encode(f"in the{END}"), VOCAB_SIZE + 1]


def test_tokens_that_only_the_settings_declare(tmp_path):
    declared = {str(VOCAB_SIZE): {"content": "<tool é>", "special": True}}
    tokenizer = Tokenizer(make_tokenizer(tmp_path, added_tokens_decoder=declared))
    assert tokenizer.encode("<tool é>") == [VOCAB_SIZE]
    assert VOCAB_SIZE in tokenizer.special_token_ids
    assert tokenizer.token_bytes(VOCAB_SIZE).decode() == "<tool é>"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    make_model(tmp_path, chat_template=None)
    (tmp_path / "chat_template.jinja").write_text("{% if true %}\n" + CHAT_TEMPLATE + "\n{% endif %}\n")
    for path in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat(HELLO), skip_special=False) == HELLO_TEXT


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (None, NotFoundError, "has no tokenizer.json"),
        ('{"version": "1.0", "mod', FormatError, "not valid JSON"),
        ("{}", FormatError, "not a tokenizer"),
        (
            '{"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}',
            FormatError,
            "not a tokenizer",
        ),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", FormatError, "LFS"),
    ],
)
def test_a_missing_or_damaged_tokenizer(tmp_path, content, error, message):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(error, match=message):
        Tokenizer(tmp_path)


def test_a_tokenizer_that_lacks_its_unknown_token(tmp_path):
    write_json(
        tmp_path / "tokenizer.json", {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}}
    )
    with pytest.raises(FormatError, match="cannot encode"):
        Tokenizer(tmp_path).encode("b")


def test_a_conversation(byte_level):
    assert byte_level.render_chat(HELLO) == HELLO_TEXT
    assert byte_level.render_chat(HELLO, False) == "<|im_start|>user\nHello<|im_end|>\n"
    assert byte_level.render_chat(HELLO, continue_final_message=True) == "<|im_start|>user\nHello"


def test_a_model_without_a_template(tmp_path):
    tokenizer = Tokenizer(make_tokenizer(tmp_path, chat_template=None))
    assert not tokenizer.has_chat_template
    with pytest.raises(UnsupportedError, match="no chat template"):
        tokenizer.render_chat(HELLO)


def test_named_templates_and_template_files(tmp_path):
    named = [{"name": name, "template": name.upper()} for name in ("default", "tool_use", "rag")]
    tokenizer = Tokenizer(make_tokenizer(tmp_path, chat_template=named))
    choices = ({}, {"tools": []}, {"chat_template": "rag"})
    assert [tokenizer.render_chat(HELLO, **choice) for choice in choices] == ["DEFAULT", "TOOL_USE", "RAG"]
    with pytest.raises(InvalidArgumentError, match=r"'other'.*'rag'"):
        tokenizer.render_chat(HELLO, chat_template="other")
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_text("rag file")
    assert Tokenizer(tmp_path).chat_templates == {"default": "file", "rag": "rag file"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': text, 'a': 1} | tojson }}", """{"b": "안녕 <a> & '", "a": 1}"""),
        ("{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools is none }}", f"{START}{END}True"),
        ("  {% for i in range(9) %}\n{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}\n", "01"),
    ],
)
def test_the_template_language(byte_level, template, expected):
    assert byte_level.render_chat(HELLO, chat_template=template, text="안녕 <a> & '") == expected


def test_a_template_knows_the_date(byte_level):
    before = datetime.now()
    text = byte_level.render_chat(HELLO, chat_template="{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}")
    assert before <= datetime.fromisoformat(text) <= datetime.now()


def test_messages_are_text_and_never_code(byte_level):
    assert "{{ 6 * 7 }}" in byte_level.render_chat([{"role": "user", "content": "{{ 6 * 7 }}"}])


def test_generation_tags_give_spans(byte_level):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content }}.{% endgeneration %}{% endfor %}"
    )
    text, spans = byte_level.render_chat_with_spans(HELLO * 2, chat_template=template)
    assert (text, spans) == ("[user]Hello.[user]Hello.", [(6, 12), (18, 24)])


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate\x1b') }}", InvalidArgumentError, r"must alternate\\x1b"),
        ("{% for %}", FormatError, "not valid Jinja: line 1"),
        ("{{ ''.__class__.__mro__ }}", FormatError, "sandbox"),
        ("{{ messages.append(1) }}", FormatError, "sandbox"),
        ("{% include 'tokenizer.json' %}", InvalidArgumentError, "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", InvalidArgumentError, "RecursionError"),
    ],
)
def test_a_template_that_fails(byte_level, template, error, message):
    with pytest.raises(error, match=message):
        byte_level.render_chat(HELLO, chat_template=template)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_would_run_for_hours_is_stopped(byte_level, monkeypatch, template):
    monkeypatch.setattr("budwood.chat.sandbox.MAX_SECONDS", 0.01)
    with pytest.raises(InvalidArgumentError, match="ran for more than"):
        byte_level.render_chat(HELLO, chat_template=template)


def test_a_template_that_would_write_gigabytes_is_stopped(byte_level):
    template = "{% set line = 'x' * 1000000 %}{% for a in range(99999) %}{{ line }}{% endfor %}"
    with pytest.raises(InvalidArgumentError, match="wrote more than 67,108,864"):
        byte_level.render_chat(HELLO, chat_template=template)
