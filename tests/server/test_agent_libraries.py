"""Agent libraries with their defaults, each through a call of a tool, a stream and a structured answer."""

import asyncio
import json
import socket

import openai
import pydantic
import pytest

from support.replies import OSLO, WEATHER
from support.serving import HOST

pytestmark = pytest.mark.compare

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "OTEL_SDK_DISABLED": "true",
}
QUESTION, STRUCTURED, ANSWER = "Weather in Oslo?", "Fill in the form.", "It snows."


class Form(pydantic.BaseModel):
    sure: bool


def weather(city: str) -> str:
    """The weather in a city."""
    return f"SNOW in {city}"


def reply(prompt):
    if STRUCTURED in prompt:
        name = next((name for name in ("final_result", "Form") if f'"name": "{name}"' in prompt), None)
        call = json.dumps({"name": name, "arguments": {"sure": True}})
        return f"<tool_call>{call}</tool_call>" if name else '{"sure": true}'
    thought = "" if prompt.endswith("</think>\n\n") else "<think>Hm.</think>"
    return thought + (ANSWER if "SNOW in Oslo" in prompt else OSLO)


@pytest.fixture(autouse=True)
def local_only(scripted, monkeypatch):
    """The libraries find the server through the environment, and may look up no other host."""
    scripted.script.reply = reply
    addresses = {"OPENAI_BASE_URL": f"{scripted.url}/v1", "ANTHROPIC_BASE_URL": scripted.url}
    for name, value in (
        QUIET | addresses | {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
    ).items():
        monkeypatch.setenv(name, value)
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **keywords):
        if host not in (HOST, HOST.encode()):
            others.append(host)
            raise OSError(f"a test asked for {host}")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert others == []


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_openai_agents(api):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def run():
        # Its shared client would outlive this event loop.
        provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI(), use_responses=api == "responses")
        config = agents.RunConfig(model_provider=provider)
        agent = agents.Agent(
            name="a", instructions="Help.", model="base", tools=[agents.function_tool(weather)]
        )
        assert (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output == ANSWER
        streamed = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in streamed.stream_events():
            pass
        assert streamed.final_output == ANSWER
        form = await agents.Runner.run(agent.clone(output_type=Form), STRUCTURED, run_config=config)
        assert form.final_output == Form(sure=True)

    asyncio.run(run())


@pytest.mark.parametrize("model", ["openai:base", "openai-chat:base", "anthropic:base"])
def test_pydantic_ai(model):
    library = pytest.importorskip("pydantic_ai")

    async def run():
        agent = library.Agent(model, instructions="Help.", tools=[weather])
        assert (await agent.run(QUESTION)).output == ANSWER
        async with agent.run_stream(QUESTION) as streamed:
            assert await streamed.get_output() == ANSWER
        assert (await agent.run(STRUCTURED, output_type=Form)).output == Form(sure=True)

    asyncio.run(run())


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(responses):
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model="base", use_responses_api=responses)
    bound = model.bind_tools([weather])
    first, *rest = bound.stream(QUESTION)
    for message in (bound.invoke(QUESTION), sum(rest, first)):
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call["id"], "content": weather(**call["args"])}
        assert bound.invoke([("user", QUESTION), message, result]).text == ANSWER
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Form, method=method).invoke(STRUCTURED) == Form(sure=True)


@pytest.mark.parametrize("model", ["openai/base", "anthropic/base"])
def test_litellm(scripted, model):
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    options = {"model": model, "api_base": scripted.url + "/v1" * model.startswith("openai")}
    asked = [{"role": "user", "content": QUESTION}]
    whole = litellm.completion(messages=asked, tools=[WEATHER], **options)
    chunks = list(litellm.completion(messages=asked, tools=[WEATHER], stream=True, **options))
    for response in (whole, litellm.stream_chunk_builder(chunks)):
        message = response.choices[0].message
        (call,) = message.tool_calls
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": weather(**json.loads(call.function.arguments)),
        }
        answer = litellm.completion(messages=[*asked, message, result], tools=[WEATHER], **options)
        assert answer.choices[0].message.content == ANSWER
    if model.startswith("openai"):
        form = litellm.completion(
            messages=[{"role": "user", "content": STRUCTURED}], response_format=Form, **options
        )
        assert Form.model_validate_json(form.choices[0].message.content).sure
        assert litellm.responses(input="SNOW in Oslo", **options).output_text == ANSWER
