"""The whole loop: teach a small chat model to log garden notes as JSON, inspect the adapter, and try it."""

import json
import textwrap
from pathlib import Path

import budwood as bw
from budwood.terminal import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).resolve().parent / "garden"
ADAPTER = Path(__file__).resolve().parents[1] / "out" / "demo"


def heading(text: str) -> None:
    print(f"\n== {text} ==\n", flush=True)


def one_line(text: str) -> str:
    return printable(textwrap.shorten(text, 100, placeholder=" ..."))


def main() -> None:
    heading(f"1. Fine-tune {MODEL}")
    print(bw.finetune(MODEL, DATA, ADAPTER, epochs=8, lr=1e-3, eval_every=40, overwrite=True))

    heading("2. Inspect the adapter")
    print(bw.lora.analyze(ADAPTER))

    heading("3. Answer notes that it has never seen")
    llm = bw.LLM(MODEL, adapters={"garden": ADAPTER})
    for line in (DATA / "test.jsonl").read_text(encoding="utf-8").splitlines():
        note = json.loads(line)["prompt"]
        print(note)
        for label, adapter in (("without", None), ("with", "garden")):
            reply = llm.chat(
                [{"role": "user", "content": note}], adapter=adapter, max_tokens=40, temperature=0
            )
            print(f"  {label + ':':9}{one_line(reply.text)}", flush=True)
        print()
    print(f"The adapter is a PEFT folder: {ADAPTER}")


if __name__ == "__main__":
    main()
