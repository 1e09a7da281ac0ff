"""Which tokens a row becomes, and which of them carry loss."""

import itertools

import pytest

from budwood.chat.loss_masks import Renderer
from budwood.chat.prompt_format import PromptFormat
from budwood.errors import UnsupportedError
from budwood.models import Tokenizer
from budwood.training.data.layouts import ExampleParser
from support.loss_masks import replies, spell
from support.tiny_models import CHAT_TEMPLATE, END_ID, START_ID, make_tokenizer

END = "<|im_end|>"
# Keeps reasoning in the last reply only, where it writes an empty block if there is none.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content }}</think>"
    "{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRIMMING = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %}:{{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
MARKED = CHAT_TEMPLATE.replace(
    "{{ '<|im_start|>' + m", "{% generation %}{% endgeneration %}{{ '<|im_start|>' + m"
)


def chat(*texts):
    roles = itertools.cycle(("user", "assistant"))
    return {"messages": [{"role": next(roles), "content": text} for text in texts]}


@pytest.fixture
def render(tmp_path):
    """Gives a row's tokens, and each run of text that carries loss."""

    def render(row, template=CHAT_TEMPLATE, kind="bytes", max_length=500):
        (tmp_path / "config.json").write_text("{}")
        tokenizer = Tokenizer(make_tokenizer(tmp_path, kind, template))
        tokenizer = tokenizer.with_templates(format=PromptFormat(chat_template=bool(template)))
        encoding = Renderer(tokenizer, max_length)(ExampleParser()(row))
        return encoding, [
            spell(tokenizer, run) for sequence in encoding.sequences for _, run in replies(sequence)
        ]

    return render


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("template", [CHAT_TEMPLATE, MARKED, REWRITING], ids=["plain", "marked", "rewriting"])
def test_both_replies_and_their_end_tokens_carry_loss_and_nothing_else(render, template, kind):
    _, with_loss = render(chat("Say 果", "果", "assistant", "assistant\n"), template, kind)
    assert with_loss == [f"果{END}", f"assistant\n{END}"]


def test_reasoning_carries_loss_even_where_later_turns_drop_it(render):
    _, with_loss = render(chat("a", "<think>x</think>One", "b", "<think>y</think>Two"), REWRITING)
    assert with_loss == [f"<think>x</think>One{END}", f"<think>y</think>Two{END}"]


@pytest.mark.parametrize("reply", ["user", "\ue000", f"a{END}b", " x ", "<|im_start|>assistant\n", "<"])
def test_a_reply_may_look_like_the_template(render, reply):
    assert render(chat(reply, reply, reply, reply))[1] == [reply + END] * 2


def test_a_template_that_trims_and_spaces_its_end_token(render):
    assert render(chat("a", " One\n", "b", "Two"), TRIMMING)[1] == [f":One {END}", f":Two {END}"]


def test_a_turn_may_end_with_a_token_that_no_file_calls_an_end(render):
    assert render(chat("a", "One", "b", "Two"), CHAT_TEMPLATE.replace(END, "<|endoftext|>"))[1] == [
        "One<|endoftext|>",
        "Two<|endoftext|>",
    ]


def test_a_template_with_no_end_token_gets_one(render):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert render(chat("a", "One", "b", "Two"), template)[1] == [f"One{END}", f"Two{END}"]


def test_tool_calls_carry_loss_and_their_results_do_not(render):
    template = CHAT_TEMPLATE.replace(
        "message['content']",
        "message['content'] + message.get('tool_calls', []) | join(attribute='function.name')",
    )
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "clock()"}]},
        {"role": "tool", "content": "12"},
        {"role": "assistant", "content": "Noon"},
    ]
    assert render({"messages": messages}, template)[1] == [f"clock(){END}", f"Noon{END}"]


@pytest.mark.parametrize(
    ("row", "template"),
    [
        (chat("a", "b"), TRIMMING),
        ({"text": "<|im_start|>a"}, None),
        ({"text": "a"}, None),
        ({"prompt": "a", "completion": "b"}, None),
    ],
)
def test_there_is_one_start_token(render, row, template):
    tokens = render(row, template, "sentencepiece")[0].sequences[0].tokens
    assert tokens[0] == START_ID
    assert tokens.count(START_ID) == 1


def test_text_has_loss_on_all_but_its_first_token_and_ends_once(render):
    for text in ("xyz", f"xyz{END}"):
        assert render({"text": text})[1] == [f"yz{END}"]


def test_without_a_template_the_prompt_keeps_the_tokens_that_generation_would_see(render):
    row, with_loss = render({"prompt": "xt", "completion": "hx"}, None)  # "th" is one token
    tokens = row.sequences[0].tokens
    assert (len(tokens), tokens[-1], with_loss) == (5, END_ID, [f"hx{END}"])
    with pytest.raises(UnsupportedError, match="needs a chat template"):
        render(chat("a", "b", "c", "d"), None)


def test_a_cut_row_gets_no_end_token(render):
    row, with_loss = render({"prompt": "x", "completion": "0123456789"}, None, max_length=5)
    assert (row.cut, with_loss) == (True, ["0123"])


def test_turns_share_a_sequence_until_the_template_rewrites_one(render):
    row = chat("a", "<think>x</think>One", "b", "Two")
    assert [len(render(row, template)[0].sequences) for template in (CHAT_TEMPLATE, REWRITING)] == [1, 2]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_reply_never_merges_with_its_prompt(render, kind):
    template = "{% for m in messages %}{{ ' t' if not loop.first }}{{ m.content }}{% endfor %}"
    template += "{{ ' t' if add_generation_prompt }}"
    assert render(chat("a", "he end"), template, kind)[1] == [f"he end{END}"]  # " the" is one token


def test_a_thought_that_the_prompt_opens_is_closed(render):
    template = CHAT_TEMPLATE.replace("assistant\\n'", "assistant\\n<think>\\n'")
    assert render(chat("a", "One"), template)[1] == [f"\n</think>\n\nOne{END}"]


@pytest.mark.parametrize("mark", [{"train": False}, {"weight": 0}])
def test_a_turn_can_be_kept_from_the_loss(render, mark):
    row = chat("a", "One", "b", "Two")
    row["messages"][1] |= mark
    assert render(row)[1] == [f"Two{END}"]


def test_what_the_template_leaves_out_is_named(render):
    call = {"role": "assistant", "reasoning": "Hmm", "tool_calls": [{"name": "clock"}]}
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": 'Say "hi"'}, call]
    row = {"messages": messages, "tools": [{"name": "almanac"}]}
    assert render(row)[0].omitted == {"reasoning"}
    unknown_format = CHAT_TEMPLATE + "{# tool_calls #}"
    assert render(row, unknown_format)[0].omitted == {"reasoning", "a tool call", "the list of tools"}
    assert (
        "a system prompt"
        in render(row, TRIMMING.replace("{% else %}", "{% elif m.role != 'system' %}"))[0].omitted
    )
    escaping = CHAT_TEMPLATE.replace("message['content']", "message['content'] | tojson")
    assert not render({"messages": [*messages[:2], {"role": "assistant", "content": "hi"}]}, escaping)[
        0
    ].omitted


def test_only_a_prefix_of_a_huge_row_is_tokenised(render, monkeypatch):
    lengths, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(
        Tokenizer,
        "encode_batch",
        lambda self, texts, special: (lengths.append(len(texts[0])), encode(self, texts, special))[1],
    )
    text = "the pear " * 500_000
    for row in ({"text": text}, {"prompt": text, "completion": "a"}, {"prompt": "a", "completion": text}):
        assert render(row, max_length=64)[0].cut
    assert render({"text": text}, max_length=64)[1] == render({"text": text[:900]}, max_length=64)[1]
    assert max(lengths) < 10_000


THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content }}\n"
    "</think>\n\n{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if hurry %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.mark.parametrize("hurry", [False, True])
def test_an_empty_thought_takes_no_indentation_with_it(render, hurry):
    encoding, with_loss = render(chat("a", "    b") | {"chat_template_kwargs": {"hurry": hurry}}, THINKING)
    assert (with_loss, encoding.omitted) == ([f"    b{END}"], set())


def test_a_thought_after_a_closed_one_is_left_out_and_reported(render):
    row = chat("a", "<think>x</think>b") | {"chat_template_kwargs": {"hurry": True}}
    encoding, with_loss = render(row, THINKING)
    assert with_loss == [f"b{END}"]
    assert encoding.omitted


def test_trimmed_indentation_is_reported(render):
    assert render(chat("a", "    b"), TRIMMING)[0].omitted == {"a reply's indentation"}


def test_what_stands_before_an_opening_reply_carries_no_loss(render):
    row = {"messages": chat("", "Hello", "a", "b")["messages"][1:]}
    assert render(row, "Be kind. " + CHAT_TEMPLATE)[1] == [f"Hello{END}", f"b{END}"]


def test_a_reply_keeps_its_own_opening_where_the_history_is_rewritten(render):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '!' if loop.last and m.role == 'user' }}"
        "{{ ' final' if m.role == 'assistant' }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    assert render(chat("a", "b"), template)[1] == [f" final:b{END}"]
