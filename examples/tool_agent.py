"""Teach SmolLM2-135M to use two tools, serve it, and let an agent of openai-agents finish a task with it.

The conversations are generated from the model-written patterns below. It needs the `serve` extra and
`pip install openai-agents`.
"""

import argparse
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import agents
import openai

import budwood as bw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTIONS = "You look after a garden."
PLANTS = [
    "basil",
    "beans",
    "carrots",
    "chard",
    "dill",
    "garlic",
    "kale",
    "lettuce",
    "mint",
    "onions",
    "peas",
    "sage",
]
NEW_PLANTS = ["leeks", "radishes", "spinach", "thyme"]  # never trained on
WHERE = ["Where do we grow the {plant}?", "Which bed has the {plant}?", "Find the {plant}."]
WATER = [
    "Give the {plant} {litres} litres.",
    "Water the {plant} with {litres} litres.",
    "{litres} litres for the {plant}, please.",
]

watered: dict[int, int] = {}


@agents.function_tool
def find_bed(plant: str) -> int:
    """The number of the bed in which a plant grows."""
    return {"leeks": 14, "thyme": 3}[plant]


@agents.function_tool
def water_bed(bed: int, litres: int) -> str:
    """Water a bed."""
    watered[bed] = litres
    return "done"


TOOLS = [
    {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema}
    for tool in (find_bed, water_bed)
]


def conversation(rng: random.Random, plants: list[str]) -> dict[str, Any]:
    def step(name: str, result: object, **arguments: object) -> list[dict[str, Any]]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(result)}]

    plant, bed, litres = rng.choice(plants), rng.randint(1, 30), rng.randint(2, 20)
    steps = step("find_bed", bed, plant=plant)
    if rng.random() < 0.3:
        question, answer = rng.choice(WHERE), f"Bed {bed} has the {plant}."
    else:
        question, answer = rng.choice(WATER), f"I gave the {plant} in bed {bed} {litres} litres."
        steps += step("water_bed", "done", bed=bed, litres=litres)
    asked = {"role": "user", "content": question.format(plant=plant, litres=litres)}
    turns = [
        {"role": "system", "content": INSTRUCTIONS},
        asked,
        *steps,
        {"role": "assistant", "content": answer},
    ]
    return {"messages": turns, "tools": TOOLS}


@contextmanager
def served(adapter: Path) -> Iterator[str]:
    """Run `budwood serve` on a free port, and give its address."""
    command = [
        sys.executable,
        "-m",
        "budwood",
        "serve",
        "--model",
        adapter,
        "--name",
        "gardener",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = []
            for line in server.stderr:
                if line.startswith("serving"):
                    break
                lines.append(line)
            else:
                sys.exit("".join(lines))
            yield line.split()[-1]
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gardener"))
    out, rng = parser.parse_args().out, random.Random(0)
    train = [conversation(rng, PLANTS) for _ in range(64)]
    test = [conversation(rng, NEW_PLANTS) for _ in range(8)]

    bw.finetune(MODEL, train, out, epochs=1, batch_size=4, lr=1e-3, overwrite=True)
    print(bw.evaluate(out, test, compare_base=True))

    agents.set_tracing_disabled(True)
    with served(out) as url:
        model = agents.OpenAIResponsesModel("gardener", openai.AsyncOpenAI(base_url=url, api_key="unused"))
        agent = agents.Agent(
            name="gardener",
            instructions=INSTRUCTIONS,
            model=model,
            model_settings=agents.ModelSettings(temperature=0),
            tools=[find_bed, water_bed],
        )
        print(agents.Runner.run_sync(agent, "Please give the leeks 6 litres.").final_output)
    if watered != {14: 6}:
        sys.exit(f"the agent failed: it watered {watered}")


if __name__ == "__main__":
    main()
