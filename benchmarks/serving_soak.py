"""The soak: many clients send a mix of good, bad and abandoned requests to a server that is short of room."""

import asyncio
import collections
import json
import random
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from budwood.generation import LLM
from engine import write_adapter
from serving_client import Exchange, exchange, running_server, scrape

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
OPENING = "A grower keeps notes on the orchard, on its trees, and on the work that each season brings. "
WORDS = ["apple", "bark", "bud", "frost", "graft", "knife", "pear", "root", "sap", "spring", "社区", "😊"]
SCHEMA = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}, "kind": {"enum": ["apple", "pear"]}},
    "required": ["ripe", "kind"],
    "additionalProperties": False,
}
BAD_BODIES: list[Any] = [
    b"",
    b'{"prompt": "cut sh',
    b'{"prompt": "caf\xe9"}',
    b"[" * 5000,
    [],
    {"prompt": [1, -1]},
    {"prompt": "\ud800"},
    {"prompt": "a", "n": 10**6},
    {"prompt": "a", "temperature": float("nan")},
    {"prompt": "a", "tools": [{"type": "function"}]},
    {"prompt": "a", "model": "no-such-adapter"},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
    {"prompt": ["a", "word " * 2000]},
]
MAX_LENGTH = 256
KV_SEQUENCES = 6  # of the greatest length: too few for a full batch, so that sequences are preempted
MOST_GROWTH = 0.03  # of resident memory, over the second half


class Request(NamedTuple):
    path: str
    body: dict[str, Any]


@dataclass
class Tally:
    statuses: collections.Counter[int | None] = field(default_factory=collections.Counter)
    answers: list[tuple[int, Any]] = field(default_factory=list)  # each with its request's place in the pool
    surprises: int = 0  # a good request that failed, or a bad one that did not
    abandoned: int = 0
    memory: list[float] = field(default_factory=list)


def seeded_request(rng: random.Random, models: list[str]) -> Request:
    def text() -> str:
        return OPENING * (rng.random() < 0.3) + " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))

    body = {"model": rng.choice(models), "seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 20)}
    extras: list[dict[str, Any]] = [
        {"n": 2},
        {"temperature": 0},
        {"top_p": 0.8, "top_k": 30},
        {"min_p": 0.05, "repetition_penalty": 1.2},
        {"presence_penalty": 0.5, "logit_bias": {"70": 3}},
        {"stop": [".", " the"]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}},
    ]
    for extra in rng.sample(extras, 2):
        body |= extra
    scored = rng.random() < 0.3
    if rng.random() < 0.5:
        return Request(CHAT, body | {"messages": [{"role": "user", "content": text()}], "logprobs": scored})
    prompt = rng.choice([text(), [text(), text()], [rng.randrange(3, 200) for _ in range(12)]])
    scores = {"logprobs": 1, "echo": rng.random() < 0.3} if scored else {}
    return Request(COMPLETIONS, body | {"prompt": prompt} | scores)


def substance(reply: Exchange, streamed: bool) -> Any:
    """Each choice's text, log-probabilities and finish reason, in one form whether it was streamed or not."""
    choices: dict[int, list[Any]] = collections.defaultdict(lambda: ["", [], None])
    for part in reply.events if streamed else [json.loads(reply.body)]:
        if "error" in part:
            return part
        for choice in part["choices"]:
            message, scores = choice.get("delta") or choice.get("message"), choice["logprobs"] or {}
            whole = choices[choice["index"]]
            whole[0] += message["content"] if message else choice["text"]
            whole[1] += scores.get("token_logprobs") or [
                each["logprob"] for each in scores.get("content", [])
            ]
            whole[2] = choice["finish_reason"]
    return dict(choices)


async def send_one(port: int, rng: random.Random, pool: list[Request], tally: Tally) -> None:
    kind, place, streamed = rng.random(), rng.randrange(len(pool)), rng.random() < 0.5
    path, body = pool[place].path, pool[place].body | {"stream": streamed}
    if kind < 0.1:
        reply = await exchange(port, COMPLETIONS, rng.choice(BAD_BODIES))
        tally.surprises += reply.status not in (400, 404, 429)
    elif kind < 0.25:
        # It leaves halfway through its body, while queued, in prefill or during its answer.
        missing, patience = 10 * (rng.random() < 0.2), rng.choice([0, 0.01, 0.1, 0.5, 1.5])
        reply = await exchange(
            port, path, body | {"max_tokens": 100}, leave_after=patience, missing_bytes=missing
        )
        tally.abandoned += 1
    else:
        while (reply := await exchange(port, path, body)).status == 429:
            tally.statuses[429] += 1
            await asyncio.sleep(rng.uniform(0.1, 0.5))
        if reply.status == 200:
            tally.answers.append((place, substance(reply, streamed)))
        else:
            tally.surprises += 1
    tally.statuses[reply.status] += 1


async def flood(
    port: int, pool: list[Request], requests: int, clients: int
) -> tuple[Tally, dict[str, float]]:
    tally, numbers = Tally(), iter(range(1, requests + 1))

    async def client() -> None:
        for number in numbers:
            await send_one(port, random.Random(number), pool, tally)
            if number % (requests // 4) == 0 and number < requests:
                tally.memory.append((await scrape(port)).get("process_resident_memory_bytes", 0))

    await asyncio.gather(*(client() for _ in range(clients)))
    await asyncio.sleep(0.5)  # for the last client that left to be noticed
    metrics = await scrape(port)
    tally.memory.append(metrics.get("process_resident_memory_bytes", 0))
    return tally, metrics


async def one_by_one(port: int, pool: list[Request]) -> list[Any]:
    return [substance(await exchange(port, *request), streamed=False) for request in pool]


def soak(model: str, weights: str, requests: int, clients: int, seconds: float) -> bool:
    """Print the findings, and return whether all is well. It gives up after `seconds`."""
    llm = LLM(model)
    spec = llm.model.kv_spec
    kv_mib = max(1, KV_SEQUENCES * MAX_LENGTH * spec.layers * spec.kv_heads * spec.head_dim * 4 >> 20)
    with tempfile.TemporaryDirectory() as folder:
        adapters = {name: write_adapter(Path(folder, name), llm, seed) for seed, name in enumerate("ab")}
        del llm
        pool = [seeded_request(random.Random(seed), ["base", *adapters]) for seed in range(requests // 20)]
        common = ["--model", model, "--name", "base", "--weights", weights, f"--max-length={MAX_LENGTH}"]
        common += [f"--adapter={name}={path}" for name, path in adapters.items()]
        with running_server(*common, "--no-prefix-cache") as port:
            alone = asyncio.run(asyncio.wait_for(one_by_one(port, pool), seconds))
        cramped = [f"--max-running={clients // 2}", f"--max-queued={clients // 2}", f"--kv-memory={kv_mib}"]
        with running_server(*common, *cramped, "--draft=lookup") as port:
            start = time.perf_counter()
            tally, metrics = asyncio.run(asyncio.wait_for(flood(port, pool, requests, clients), seconds))
            elapsed = time.perf_counter() - start

    counted = sum(value for name, value in metrics.items() if 'status="5' in name)
    seen = sum(count for status, count in tally.statuses.items() if status and status >= 500)
    faults = {
        "5xx responses": max(counted, seen),
        "failed in the engine": metrics["budwood_requests_failed_total"],
        "unexpected statuses": tally.surprises,
        "pages still held": metrics["budwood_kv_pages_used"],
        "requests still held": metrics["budwood_requests_queued"] + metrics["budwood_requests_running"],
        "answers unlike the request's alone": sum(answer != alone[place] for place, answer in tally.answers),
    }
    statuses = ", ".join(
        f"{status}: {tally.statuses[status]}" for status in sorted(filter(None, tally.statuses))
    )
    print(f"\nSoak: {requests} requests from {clients} clients in {elapsed:.0f} s ({weights} weights)")
    rows = {
        "statuses (a 429 is sent again)": statuses,
        "seeded answers compared": f"{len(tally.answers)}, to {len(pool)} different requests",
        "clients that left": str(tally.abandoned),
        "prompts cancelled": f"{metrics['budwood_requests_cancelled_total']:.0f}",
        "preemptions": f"{metrics['budwood_preemptions_total']:.0f}",
        "resident MiB, by quarter": ", ".join(f"{size / 2**20:.1f}" for size in tally.memory),
    }
    for name, value in (rows | {name: f"{count:.0f}" for name, count in faults.items()}).items():
        print(f"  {name:<36}{value}")
    return not any(faults.values()) and tally.memory[-1] <= tally.memory[1] * (1 + MOST_GROWTH)
