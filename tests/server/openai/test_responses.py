import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from budwood.server import limits
from support.replies import CLOCK, FULL_REPLY, WEATHER

PATH = "/v1/responses"
TOOLS = [{"type": "function", **each["function"]} for each in (WEATHER, CLOCK)]


def events_of(response):
    blocks = [block.split("\n") for block in response.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [f"event: {event['type']}" for event in events] == [name for name, _ in blocks]
    return events


@pytest.mark.parametrize(
    ("reply", "most", "kinds"),
    [
        (FULL_REPLY, None, ["reasoning", "message", "function_call", "function_call"]),
        ("Hello.", None, ["message"]),
        ("", None, ["message"]),
        (FULL_REPLY, 10, ["reasoning"]),
    ],
    ids=["all", "text", "empty", "cut"],
)
def test_the_events_build_the_whole_response(scripted, reply, most, kinds):
    scripted.script.reply = reply
    body = {"input": "Hi", "tools": TOOLS, "max_output_tokens": most}
    whole = Response.model_validate(scripted.request(PATH, body).json)
    assert ([item.type for item in whole.output], whole.status) == (
        kinds,
        "incomplete" if most else "completed",
    )

    events = events_of(scripted.request(PATH, body | {"stream": True}))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{whole.status}")
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, (item, same) in enumerate(zip(output, whole.output, strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[-1]["type"]) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        text = same.arguments if item["type"] == "function_call" else same.content[0].text
        assert "".join(event.get("delta", "") for event in own) == text


def test_a_previous_response_is_the_same_as_its_items(scripted):
    create, script = scripted.client.responses.create, scripted.script
    script.reply = FULL_REPLY
    with scripted.client.responses.stream(
        model="base", input="Hi", instructions="OLD", tools=TOOLS
    ) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "9"} for call in first.output[2:]
    ]
    script.reply, prompts = "Nine.", []
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for given in (
        {"previous_response_id": first.id, "input": results},
        {"input": [{"role": "user", "content": "Hi"}, *first.output, *results]},
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                *references,
                *results,
            ]
        },
    ):
        assert create(model="base", tools=TOOLS, **given).output_text == "Nine."
        prompts.append(script.prompt)
    assert len(set(prompts)) == 1
    assert ("OLD" in prompts[0], prompts[0].count("<|im_start|>assistant"), "Oslo" in prompts[0]) == (
        False,
        2,
        True,
    )


def test_the_store_is_bounded_and_a_chain_outlives_its_start(scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES", 2)
    responses, scripted.script.reply = scripted.client.responses, "Yes."
    chain = [responses.create(input="FIRST")]
    for _ in range(3):
        chain.append(responses.create(input="More", previous_response_id=chain[-1].id))
    assert "FIRST" in scripted.script.prompt
    assert responses.retrieve(chain[-1].id) == chain[-1]
    responses.delete(chain[-1].id)
    unstored = responses.create(input="Hi", store=False)
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 100)
    for gone in (chain[0], chain[-1], unstored, responses.create(input="Too large")):
        with pytest.raises(openai.NotFoundError, match="not stored"):
            responses.create(input="More", previous_response_id=gone.id)


def test_structured_output_follows_the_thought(scripted):
    class Answer(pydantic.BaseModel):
        sure: bool

    scripted.script.reply = 'Hm.</think>{"sure": true}'
    response = scripted.client.responses.parse(input="Hi", text_format=Answer, reasoning={"effort": "low"})
    assert (response.output[0].content[0].text, response.output_parsed) == ("Hm.", Answer(sure=True))
    assert response.usage.output_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 3}, "input"),
        ({"input": ["Hi"]}, "input[0]"),
        ({"input": "x" * 9000}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{", "call_id": "a"}]}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"temperature": 3}, "temperature"),
        ({"background": True}, "background"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(scripted, body, param):
    response = scripted.request(PATH, {"input": "Hi"} | body)
    assert (response.status, response.json["error"]["param"]) == (400, param)
