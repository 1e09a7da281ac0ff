"""Real servers on loopback, and the means to catch them in a chosen state without timing anything."""

import contextlib
import http.client
import json
import socket
import threading
import time
from types import SimpleNamespace

import openai
from prometheus_client.parser import text_string_to_metric_families

from budwood.server.encoders import ServedEncoders
from budwood.server.http.lifecycle import Server
from budwood.server.http.listener import bind
from budwood.server.http.settings import HttpSettings
from budwood.server.model import ServedModel

HOST = "127.0.0.1"
HELLO = [{"role": "user", "content": "Hello there"}]
BOUNDED_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
        "rival": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
    },
    "required": ["name", "age", "code", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["red", "green", "社区"]}},
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


class Address:
    """A running server, as its clients see it."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://{HOST}:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=60)

    def connect(self, receive_buffer=None):
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(60)
        connection.connect((HOST, self.port))
        return connection

    def begin(self, path, body=None, *, headers=None, receive_buffer=None):
        """Send a request (GET without a body), and return the socket without reading from it."""
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Host": HOST, "Content-Length": len(data)} | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value is not None)
        connection = self.connect(receive_buffer)
        connection.sendall(
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{lines}\r\n".encode() + data
        )
        return connection

    def request(self, path, body=None, **options):
        return finish(self.begin(path, body, **options))

    def metrics(self):
        families = text_string_to_metric_families(self.request("/metrics").text)
        return {s.name + "".join(s.labels.values()): s.value for family in families for s in family.samples}


def finish(connection):
    """Read the response on a socket, and close it."""
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        text = response.read().decode()
    is_json = response.headers["content-type"] == "application/json"
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        text=text,
        json=json.loads(text) if is_json else None,
    )


class Running(Address):
    """A server on a thread of this process, whose engine a test can hold between steps."""

    def __init__(self, port, scheduler):
        super().__init__(port)
        self.scheduler = scheduler
        self._permits = None
        step = scheduler.step

        def gated_step():
            while (permits := self._permits) and not permits.acquire(timeout=0.002):
                pass
            return step()

        scheduler.step = gated_step

    @contextlib.contextmanager
    def held(self):
        """Stop the engine. The block gets a function that lets it take so many steps, and waits for them."""

        def advance(steps):
            wanted = self.scheduler.stats().steps + steps
            self._permits.release(steps)
            wait_until(lambda: self.scheduler.stats().steps >= wanted)

        self._permits = threading.Semaphore(0)
        try:
            yield advance
        finally:
            self._permits = None

    def is_empty(self):
        stats = self.scheduler.stats()
        return (stats.queued, stats.active, stats.kv_pages_used) == (0, 0, 0)


@contextlib.contextmanager
def serving(llm, limits=None, api_key=None, defaults=None, encoders=None, **settings):
    """Serve `llm` as "base". At the end, nothing may be left in the scheduler."""
    scheduler, ready = llm.scheduler(limits), threading.Event()
    with bind(HOST, 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 << 10)  # soon full, for a slow reader
        running = Running(listener.getsockname()[1], scheduler)
        running.server = Server(
            ServedModel(llm, "base", scheduler, defaults),
            HttpSettings(api_key, **settings),
            ready.set,
            ServedEncoders(encoders or {}),
        )
        running.thread = threading.Thread(target=running.server.run, args=([listener],), daemon=True)
        running.thread.start()
        assert ready.wait(60)
        try:
            yield running
            wait_until(running.is_empty)
        finally:
            running.client.close()
            running.server.should_exit = True
            running.thread.join(60)
