"""What HTTP costs: 16 streams against the same requests in process, then a soak. All of it is on loopback.

The two sides alternate, with no prefix cache, and throughputs are medians. The status is 1 if the soak
finds a fault.
"""

import argparse
import asyncio
import itertools
import time
from statistics import median
from typing import Any

import numpy as np

from budwood.generation import LLM
from serving_client import Exchange, exchange, running_server
from serving_soak import soak

STREAMS = 16
SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "seed": 0, "ignore_eos": True}
TOPICS = ("tides", "volcanoes", "bees", "glaciers", "comets", "rivers", "mushrooms", "storms")
CONVERSATIONS = [
    [{"role": "user", "content": f"Write a long {form} about {topic}."}]
    for form in ("essay", "story")
    for topic in TOPICS
]


async def stream_all(port: int, tokens: int) -> list[Exchange]:
    bodies = [{"messages": each, "stream": True, "max_tokens": tokens} | SETTINGS for each in CONVERSATIONS]
    return await asyncio.gather(*(exchange(port, "/v1/chat/completions", body) for body in bodies))


def token_times(reply: Exchange) -> list[float]:
    """When each piece of text arrived, counted from the request."""
    return [
        at - reply.sent_at for at, data in reply.packets for _ in range(data.count(b'"delta":{"content":'))
    ]


def text_of(reply: Exchange) -> str:
    return "".join(event["choices"][0]["delta"]["content"] for event in reply.events)


def compare(model: str, weights: Any, tokens: int, repeats: int) -> None:
    llm = LLM(model, weights=weights, prefix_cache=False)
    direct, served, firsts, gaps = [], [], [], []
    with running_server("--model", model, "--weights", weights, "--no-prefix-cache") as port:
        llm.generate([llm.encode_chat(each) for each in CONVERSATIONS], max_tokens=4)
        asyncio.run(stream_all(port, 4))
        for _ in range(repeats):
            start = time.perf_counter()
            outs = llm.generate(
                [llm.encode_chat(each) for each in CONVERSATIONS], max_tokens=tokens, **SETTINGS
            )
            middle = time.perf_counter()
            replies = asyncio.run(stream_all(port, tokens))
            served.append(STREAMS * tokens / (time.perf_counter() - middle))
            direct.append(STREAMS * tokens / (middle - start))
            assert [text_of(reply) for reply in replies] == [out.text for out in outs], "the two sides differ"
            for times in map(token_times, replies):
                firsts.append(times[0])
                gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
    first, gap = (1000 * np.percentile(seconds, [50, 99]) for seconds in (firsts, gaps))
    print(
        f"{weights:<9}{median(direct):>11.0f}{median(served):>9.0f}{median(served) / median(direct):>8.0%}"
        f"{first[0]:>14.0f} /{first[1]:>5.0f}{gap[0]:>15.1f} /{gap[1]:>5.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["auto", "int8"], help="the soak takes the last")
    parser.add_argument("--only", choices=["streams", "soak"])
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    arguments = parser.parse_args()

    if arguments.only != "soak":
        tokens, repeats = (16, 1) if arguments.quick else (128, 3)
        print(f"{arguments.model}: {STREAMS} chats at once, {tokens} new tokens each")
        print("Throughputs are in tokens/s; times are in ms, as median / 99th percentile")
        print(f"weights   in process   served   ratio{'first token':>21}{'between tokens':>22}")
        for weights in arguments.weights:
            compare(arguments.model, weights, tokens, repeats)
    if arguments.only != "streams":
        requests, clients = (200, 16) if arguments.quick else (2000, 64)
        if not soak(arguments.model, arguments.weights[-1], requests, clients, seconds=600):
            raise SystemExit("the soak found a fault")


if __name__ == "__main__":
    main()
