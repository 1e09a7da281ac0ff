"""Keys, queues, clients that leave or lag, failures, metrics and shutdown."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pytest

from budwood.cli.serving_options import named_adapters
from budwood.errors import InvalidArgumentError
from budwood.generation import LLM, SchedulerLimits
from budwood.server import serve
from budwood.server.http import lifecycle
from budwood.server.http.listener import bind
from support.serving import HELLO, HOST, Address, finish, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

COMPLETIONS = "/v1/completions"
LONG = {"prompt": [5] * 100, "max_tokens": 900, "ignore_eos": True, "seed": 0}
BULKY = LONG | {"stream": True, "logprobs": 20, "max_tokens": 600}  # far more than a socket holds


def streamed_text(response):
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)


def test_the_key_guards_everything_but_health(llm):
    with serving(llm, api_key="sesame") as server:
        with pytest.raises(openai.AuthenticationError) as caught:
            server.client.models.list()
        assert caught.value.code == "invalid_api_key"
        assert server.client.with_options(api_key="sesame").models.retrieve("a").id == "a"
        for path, body in [
            ("/metrics", None),
            ("/tokenizer_info", None),
            ("/tokenize", {}),
            (COMPLETIONS, {}),
        ]:
            for header in (None, "Bearer sesam", "Basic sesame", "Bearer é"):
                assert server.request(path, body, headers={"Authorization": header}).status == 401
        assert server.request("/health").json == {"status": "ok"}


def test_a_full_queue_gives_429_and_queues_no_part_of_a_request(llm):
    with serving(llm, SchedulerLimits(max_queued=2)) as server:
        with server.held():
            first = server.begin(COMPLETIONS, {"prompt": "a"})
            wait_until(lambda: server.scheduler.queued_count == 1)
            with pytest.raises(openai.RateLimitError) as caught:
                server.client.completions.create(model="base", prompt=["a", "b"], stream=True)
            assert caught.value.response.headers["retry-after"] == "1"
            assert server.metrics()["budwood_requests_queued"] == 1
            assert server.request(COMPLETIONS, {"prompt": ["a"] * 3}).status == 400  # it could never fit
        assert finish(first).status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 10], ids=["queued", "in prefill", "decoding"])
def test_a_client_that_leaves_is_cancelled(llm, stream, steps):
    with serving(llm, SchedulerLimits(max_step_tokens=32)) as server, server.held() as advance:
        with server.begin(COMPLETIONS, LONG | {"stream": stream, "n": 2}):
            wait_until(lambda: server.scheduler.queued_count == 1)
            if steps:
                advance(steps)
                wait_until(lambda: server.scheduler.stats().kv_pages_used > 0)
        wait_until(lambda: server.metrics()["budwood_requests_cancelled_total"] == 1)
        assert server.is_empty() and server.scheduler.stats().steps == steps


def test_a_slow_reader_stalls_no_one_and_loses_nothing(server, llm):
    finished = server.scheduler.stats().finished
    slow = server.begin(COMPLETIONS, BULKY, receive_buffer=2048)
    wait_until(lambda: server.scheduler.stats().finished > finished)
    wait_until(lambda: any(each.flow.write_paused for each in list(server.server.server_state.connections)))
    assert server.request(COMPLETIONS, {"prompt": "a"}).status == 200
    expected = llm.generate(LONG["prompt"], max_tokens=600, temperature=1, seed=0, ignore_eos=True)[0].text
    assert streamed_text(finish(slow)) == expected


def test_an_answer_that_is_ready_before_submit_returns_is_delivered(llm):
    with serving(llm) as server:
        add_requests = server.scheduler.add_requests

        def add_and_linger(requests):
            add_requests(requests)
            if requests[0].prompt == [5]:
                with server.begin(COMPLETIONS, {"prompt": [6]}):  # wakes the engine
                    wait_until(lambda: server.scheduler.stats().generated_tokens >= 3)
                    wait_until(server.is_empty)

        server.scheduler.add_requests = add_and_linger
        response = server.request(COMPLETIONS, {"prompt": [5], "temperature": 0, "stream": True})
    assert streamed_text(response) == llm.generate([5], max_tokens=16)[0].text


def test_a_failure_reaches_its_own_client_only(folder, caplog):
    llm = LLM(folder)
    forward_step = llm.model.forward_step

    def fragile(batch, cache):
        if 99 in batch.tokens.tolist():
            raise KeyError("a private detail")
        return forward_step(batch, cache)

    llm.model.forward_step = fragile
    with serving(llm) as server:
        with server.held():
            bodies = [{"prompt": [[5], [99]]}, {"prompt": [5], "logit_bias": {99: -100}}]
            bad, good = (server.begin(COMPLETIONS, body | {"seed": 0}) for body in bodies)
            wait_until(lambda: server.scheduler.queued_count == 3)
        failed = finish(bad)
        assert (failed.status, failed.json["error"]["type"], finish(good).status) == (
            500,
            "server_error",
            200,
        )
        with pytest.raises(openai.APIError, match="its log has the details"):
            list(server.client.completions.create(model="base", prompt=[99], stream=True))
    assert "private" not in failed.text and "a private detail" in caplog.text


def test_the_engine_survives_a_step_that_raises(llm):
    with serving(llm) as server:
        step, server.scheduler.step = server.scheduler.step, lambda: 1 / 0
        assert server.request(COMPLETIONS, {"prompt": "a"}).status == 500
        server.scheduler.step = step
        assert server.request(COMPLETIONS, {"prompt": "a"}).status == 200


def test_an_unforeseen_error_in_a_route_has_the_usual_shape_and_is_counted(llm, monkeypatch):
    with serving(llm) as server:
        monkeypatch.setattr(llm.tokenizer, "encode", lambda *_, **__: 1 / 0)
        response = server.request("/tokenize", {"prompt": "a"})
        assert (response.status, response.json["error"]["type"]) == (500, "server_error")
        assert server.metrics()["budwood_http_responses_total500"] == 1


def test_metrics_count_what_happened(folder):
    fields = {"prompt": [70] * 70, "max_tokens": 20, "logit_bias": {70: 100}}
    with serving(LLM(folder, draft="lookup")) as server:
        assert [server.request(COMPLETIONS, body).status for body in (fields, fields, {})] == [200, 200, 400]
        metrics = {name.removeprefix("budwood_"): value for name, value in server.metrics().items()}
    expected = {
        "prompt_tokens_total": 140,
        "generated_tokens_total": 40,
        "prefix_cache_hit_tokens_total": 64,
        "requests_finished_total": 2,
        "time_to_first_token_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "http_responses_total200": 2,
        "http_responses_total400": 1,
        "kv_pages_used": 0,
        "kv_pages_cached": 2,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["speculation_accepted_tokens_total"] == metrics["speculation_proposed_tokens_total"] > 0


def test_shutdown_finishes_queued_requests_then_drops_a_reader_that_stalls(llm, monkeypatch):
    with serving(llm, SchedulerLimits(max_running=1)) as server:
        with server.held():
            stalled = server.begin(COMPLETIONS, BULKY, receive_buffer=2048)
            waiting = server.begin(COMPLETIONS, LONG | {"max_tokens": 50})
            wait_until(lambda: server.scheduler.queued_count == 2)
            server.server.handle_exit(signal.SIGTERM, None)
            wait_until(lambda: not server.server.servers[0].is_serving())
        assert finish(waiting).json["usage"]["completion_tokens"] == 50
        monkeypatch.setattr(lifecycle, "READER_GRACE_SECONDS", 0.1)
        with stalled:
            wait_until(lambda: not server.thread.is_alive())


def test_a_second_signal_drops_what_is_running(llm):
    with serving(llm) as server, server.held(), server.begin(COMPLETIONS, LONG) as connection:
        wait_until(lambda: server.scheduler.queued_count == 1)
        for _ in range(2):
            server.server.handle_exit(signal.SIGINT, None)
        wait_until(lambda: server.scheduler.stats().cancelled == 1)
        assert connection.recv(1) == b""


def test_the_command_serves_on_loopback_and_finishes_its_streams_on_sigterm(folder, adapters, llm):
    arguments = ["serve", "--model", folder, "--adapter", f"sql={adapters['a']}", "--port", "0"]
    environment = os.environ | {"BUDWOOD_API_KEY": "sesame"}
    command = [sys.executable, "-m", "budwood", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            ready = re.fullmatch(rf"serving .*, sql at http://{HOST}:(\d+)/v1\n", process.stderr.readline())
            address = Address(int(ready[1]))
            assert address.request("/v1/models").status == 401
            client = address.client.with_options(api_key="sesame")
            assert client.models.retrieve(str(folder)).id == str(folder)
            stream = client.chat.completions.create(
                model="sql", messages=HELLO, temperature=0, stream=True, extra_body={"ignore_eos": True}
            )
            process.terminate()
            text = "".join(chunk.choices[0].delta.content for chunk in stream)
            assert process.wait() == 0 and "Traceback" not in process.stderr.read()
        finally:
            watchdog.cancel()
            process.kill()
    assert text == llm.chat(HELLO, adapter="a", ignore_eos=True).text


def test_mistakes_in_the_setup_are_explained(llm):
    with bind(HOST, 0) as taken:
        taken.listen()
        with pytest.raises(InvalidArgumentError, match="choose another port"):
            serve(llm, "base", port=taken.getsockname()[1])
    with pytest.raises(InvalidArgumentError, match="API key"):
        serve(llm, "base", port=0, api_key="")
    with pytest.raises(InvalidArgumentError, match="both called 'a'"):
        serve(llm, "a", port=0)
    assert named_adapters(["x=p=q", "runs/sql/"]) == {"x": "p=q", "sql": "runs/sql/"}
    for given in (["x="], ["=p"], ["x=p", "x=q"]):
        with pytest.raises(InvalidArgumentError, match="NAME=PATH"):
            named_adapters(given)


def test_a_missing_extra_gives_the_install_command(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlette", None)
    with pytest.raises(ImportError, match=r"pip install .*\[serve\]"):
        serve(llm, "base", port=0)


def test_a_small_soak_finds_no_fault(folder):
    script = Path(__file__).parents[3] / "benchmarks" / "serving.py"
    command = [sys.executable, script, "--model", folder, "--weights", "auto", "--only", "soak", "--quick"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stdout + result.stderr
    assert int(re.search(r"seeded answers compared +(\d+)", result.stdout)[1]) > 100
