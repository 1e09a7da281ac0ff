"""For the serving benchmark: a server process on loopback, and a client that costs next to nothing."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

HOST = "127.0.0.1"


@contextlib.contextmanager
def running_server(*arguments: str) -> Iterator[int]:
    """Start `budwood serve` on a free port, and yield the port."""
    command = [sys.executable, "-m", "budwood", "serve", "--host", HOST, "--port", "0", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "BUDWOOD_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if ready := re.search(r":(\d+)/v1$", line):
                    break
                sys.stderr.write(line)
            else:
                raise SystemExit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield int(ready[1])
            process.terminate()
            process.wait(30)
        finally:
            process.kill()


@dataclass
class Exchange(asyncio.Protocol):
    """One request on a connection of its own. Data is only stamped as it comes, and is parsed afterwards."""

    done: asyncio.Future[None]
    sent_at: float = 0.0
    packets: list[tuple[float, bytes]] = field(default_factory=list)

    def data_received(self, data: bytes) -> None:
        self.packets.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.done.done():
            self.done.set_result(None)

    @property
    def status(self) -> int | None:
        return int(self.packets[0][1].split()[1]) if self.packets else None

    @property
    def body(self) -> bytes:
        head, _, rest = b"".join(data for _, data in self.packets).partition(b"\r\n\r\n")
        if b"transfer-encoding: chunked" not in head.lower():
            return rest
        return b"".join(rest.split(b"\r\n")[1::2])  # events hold no CR, so sizes and data alternate

    @property
    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line[6:]) for line in self.body.split(b"\n\n") if line.startswith(b"data: {")]


async def exchange(
    port: int, path: str, body: Any = None, *, leave_after: float | None = None, missing_bytes: int = 0
) -> Exchange:
    """POST a body (JSON, or bytes as they are), or GET. `missing_bytes` are promised and never sent."""
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    head = (
        f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data) + missing_bytes}\r\n\r\n"
    )
    loop = asyncio.get_running_loop()
    result = Exchange(loop.create_future(), time.perf_counter())
    transport, _ = await loop.create_connection(lambda: result, HOST, port)
    try:
        transport.write(head.encode() + data)
        await asyncio.wait([result.done], timeout=leave_after)
    finally:
        transport.close()
    return result


async def scrape(port: int) -> dict[str, float]:
    lines = (await exchange(port, "/metrics")).body.decode().splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}
