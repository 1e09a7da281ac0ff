"""Rows to train on, and ways to look at what a run wrote."""

import json
import os
import random
import subprocess
import sys
import time

import numpy as np
from safetensors.numpy import load_file

WORDS = ["pear", "plum", "fig", "lime", "quince", "cherry", "the", "ripe", "grüne", "果"]
QUIET = {"progress": False, "plot": False, "threads": 1}


def make_rows(count, seed=0):
    """Prompts and completions of unequal lengths."""
    rng = random.Random(seed)
    phrases = [" ".join(rng.choices(WORDS, k=rng.randint(1, 5))) for _ in range(count)]
    return [{"prompt": f"Shout {phrase}", "completion": phrase.upper()} for phrase in phrases]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def timeless_metrics(folder):
    return [record | {"seconds": None} for record in read_metrics(folder)]


def losses(folder):
    return [record["loss"] for record in read_metrics(folder)]


def adapter_bytes(folder):
    return (folder / "adapter_model.safetensors").read_bytes(), (folder / "adapter_config.json").read_bytes()


def adapter_tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


def first_gradients(folder):
    """After one step with no clipping, AdamW's first moment is a tenth of the gradient."""
    tensors = load_file(folder / "checkpoint.safetensors")
    return {
        name.removeprefix("exp_avg."): 10 * x for name, x in tensors.items() if name.startswith("exp_avg.")
    }


def assert_tensors_close(actual, expected, tolerance):
    """Relative error per tensor."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(value) > 0, name
        assert np.linalg.norm(actual[name] - value) <= tolerance * np.linalg.norm(value), name


def start(*arguments, launcher=(), **options):
    """Start `budwood` with those arguments."""
    return subprocess.Popen(
        [*map(str, launcher), sys.executable, "-m", "budwood", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"BUDWOOD_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        **options,
    )


def wait_for_step(process, folder, step):
    log = folder / "metrics.jsonl"
    while not (log.exists() and log.read_bytes().count(b"\n") >= step):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)
