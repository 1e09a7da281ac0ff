"""Pin the installed release: in `tests/`, `python -m release.pin` writes its files and surface here.

Run it once, on the commit that is released. What it wrote is never changed afterwards.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import budwood as bw
from release import surface
from support.serving import serving
from support.tiny_models import make_model
from support.training_runs import QUIET, make_rows, write_rows

RUN = {"steps": 6, "rank": 2, "lr": 1e-2, "eval_every": 2, "valid": "valid.jsonl", **QUIET}
BATCH = "batch --model model --adapter tuned=adapter --input requests.jsonl --max-tokens 5 --keep note"
REQUESTS = [
    {"id": 1, "prompt": "the pear"},
    {"id": 2, "messages": surface.HELLO, "adapter": "tuned", "note": "kept"},
    {"id": 3, "prompt": "a fig", "temperature": -1},
    {"id": 4, "prompt": "the plum", "temperature": 0.8, "n": 2},
    {"id": 5, "messages": surface.HELLO, "adapter": "tuned"},
    {"custom_id": "6", "method": "POST", "url": "/v1/completions", "body": {"model": "model", "prompt": "a"}},
]
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
SHAPE = {"vocab_size": 65, "embedding_dim": 8, "num_layers": 2, "num_heads": 4, "block_size": 16}
UNUSUAL_PATH = "my_tower.first_stage.fancy_proj"  # kohya's underscores cannot be turned back into these dots


def run_batch(output):
    surface.app([*BATCH.split(), "--output", output], standalone_mode=False)


def write_files():
    make_model(Path("model"), dtype="bfloat16", hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    write_rows(Path("rows.jsonl"), make_rows(16))
    write_rows(Path("valid.jsonl"), make_rows(4, seed=1))
    write_rows(Path("requests.jsonl"), REQUESTS)

    tensors = {"matrix": MATRIX, "count": np.array([7])}
    bw.save(tensors, "tensors.safetensors", {"step": "7"}, model_metadata=bw.ModelMetadata("gpt", **SHAPE))

    bw.finetune("model", "rows.jsonl", "adapter", keep_best=False, **RUN)
    Path("adapter/checkpoint.safetensors").unlink()
    bw.finetune("model", "rows.jsonl", "run", stop_after=3, **RUN)
    Path("report.json").write_text(json.dumps(surface.json_output("lora", "inspect", "adapter")) + "\n")

    run_batch("answers.jsonl")
    lines = Path("answers.jsonl").read_text().splitlines(keepends=True)
    Path("half_answers.jsonl").write_text("".join(lines[:3]) + lines[3][:40])

    with tempfile.TemporaryDirectory() as scratch:
        factors = {"lora_A.weight": MATRIX, "lora_B.weight": MATRIX.T}
        bw.save({f"{UNUSUAL_PATH}.{key}": x for key, x in factors.items()}, f"{scratch}/a.safetensors")
        bw.lora.convert(f"{scratch}/a.safetensors", "kohya.safetensors", to="kohya")


def write_surface(folder):
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(shutil.copytree(folder, f"{scratch}/copy")),
    ):
        parts = {"names": surface.describe_names(), "commands": surface.describe_commands()}
        parts["json"] = surface.describe_json()
        with serving(bw.LLM("model")) as server:
            parts["routes"] = surface.describe_routes(server.url)
    lines = [
        json.dumps([part, key, value]) for part, entries in parts.items() for key, value in entries.items()
    ]
    (folder / "surface.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / bw.__version__
    folder.mkdir(exist_ok=True)  # the tests of single formats write theirs here too
    with contextlib.chdir(folder):
        write_files()
    write_surface(folder)
