from budwood.chat.messages import normalize_messages
from budwood.chat.replies.style import reply_style
from budwood.chat.tool_turns import with_tool_turns

CALLS = [{"id": name, "function": {"name": name, "arguments": {"x": 1}}} for name in "fg"]
TURNS = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "g", "content": "2"},
    {"role": "tool", "content": "1"},
]


def written(turns, template=""):
    tools = [{"type": "function", "function": {"name": "f", "description": ""}}]
    return with_tool_turns(normalize_messages(turns), tools, reply_style(template, None, None))


def test_the_words_that_adapters_are_trained_on_stay():
    assert [turn["content"] for turn in written(TURNS)] == [
        'You have access to these functions:\n<tools>[{"name": "f"}]</tools>\n\n'
        "To call one or more of them, reply in exactly this format, with no other text:\n"
        '<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>\n'
        "If no call is needed, answer in plain words.",
        "Go",
        '<tool_call>[{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"x": 1}}]</tool_call>',
        "The function returned: 2\nThe function returned: 1\n"
        "Now answer me in plain words, or make the next call if one is needed.",
    ]


def test_the_users_own_words_join_the_results():
    last = written([*TURNS, {"role": "user", "content": "Stop"}])[-1]
    assert last == {"role": "user", "content": "The function returned: 2\nThe function returned: 1\nStop"}


def test_gemmas_results_get_their_tools_names():
    assert [turn["name"] for turn in written(TURNS, "tools tool_calls <|tool_call>")[2:]] == ["g", "f"]
