"""What 0.2.0 stored of each objective's run, and of an unfinished file of vectors, opens and resumes.

In `tests/`, `python -m release.test_stored_training` wrote the files. They are never changed afterwards.
Values are compared within rounding, since the files may come from another instruction set.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import budwood as bw
from budwood.chat.prompt_format import PromptFormat
from budwood.encoding import embed_table, table
from support import tiny_encoders
from support.training_runs import QUIET, read_metrics

STORED = Path(__file__).resolve().parent / "0.2.0" / "training"
WORDS = ["pear", "plum", "fig", "lime", "sloe", "quince"]
ROWS = [
    {"note": word, "kind": "ab"[index % 2], "chosen": word.upper(), "rejected": "no"}
    for index, word in enumerate(WORDS)
]
PAIRED = {"prompt_column": "note", "completion_column": "kind"}
LABELLED = {"text_column": "note", "label_column": "kind"}
RUNS = {
    "sft": PAIRED | {"system": "Sort.", "prompt_template": "Is {note} ripe?", "valid_fraction": 0.3},
    "dpo": {"prompt_column": "note"},
    "grpo": PAIRED | {"reward": "regex:[a-m]", "max_tokens": 4, "num_generations": 4},
    "distill": PAIRED | {"teacher": "teacher", "max_tokens": 4},
    "classify": LABELLED,
    "embed": LABELLED,
}
ENCODERS = {"classify": "logits", "embed": "embed", "full_classify": "logits", "full_embed": "embed"}
TEXTS = "".join(f"{index}\n" for index in range(300))

pytestmark = pytest.mark.filterwarnings("ignore:.*not used")


def copy_inputs(folder):
    """The language model and the teacher are those of the first release."""
    first = STORED.parents[1] / "0.1.0"
    shutil.copytree(first / "model", folder / "model")
    shutil.copytree(first / "adapter", folder / "teacher")
    (folder / "texts.txt").write_text(TEXTS)


def tune(objective, out, **more):
    model = "bert" if objective in ENCODERS else "model"
    shape = (
        {} if more.get("full") else {"rank": 1, "target_modules": "value" if model == "bert" else "v_proj"}
    )
    settings = {"steps": 5, "lr": 0.02, "batch_size": 3, "keep_best": False} | shape | RUNS[objective] | more
    return bw.finetune(model, ROWS, out, objective=objective, **settings, **QUIET)


def figures(metrics):
    return [[record["loss"], record["grad_norm"]] for record in metrics]


def outputs(name):
    if name in ENCODERS:
        return getattr(bw.Encoder(name), ENCODERS[name])(WORDS).tolist()
    return bw.evaluate(name, ROWS, progress=False).loss  # under the columns and prompts that it keeps


def embed_texts():
    # The model's fingerprint is a vector's bits, which hold for one instruction set.
    with mock.patch.object(table, "_model_fingerprint", return_value="any"):
        return embed_table(bw.Encoder("bert", dimensions=2), "texts.txt", "vectors.npy", progress=False)


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """What was recorded, with a copy of the files as the working folder."""
    copy_inputs(shutil.copytree(STORED, tmp_path, dirs_exist_ok=True))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("objective", RUNS)
def test_a_run_resumes(expected, objective):
    before = read_metrics(Path(objective))
    result = tune(objective, objective, resume=True)
    assert result.metrics[:3] == before  # with their seconds, so they were not run again
    np.testing.assert_allclose(figures(result.metrics), expected["runs"][objective], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["sft", *ENCODERS])
def test_a_result_gives_its_outputs(expected, name):
    np.testing.assert_allclose(outputs(name), expected["outputs"][name], rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("expected")
def test_prompts_and_labels_are_kept():
    kept = PromptFormat.load(Path("sft"))
    assert (kept.system, kept.prompt_template) == ("Sort.", "Is {note} ripe?")
    assert bw.Encoder("classify").labels == bw.Encoder("full_classify").labels == ("a", "b")


@pytest.mark.usefixtures("expected")
def test_a_file_of_vectors_resumes():
    assert embed_texts().resumed == 256
    whole = bw.Encoder("bert", dimensions=2).embed(TEXTS.split())
    np.testing.assert_allclose(np.load("vectors.npy"), whole, atol=1e-4)


def write_files():
    with mock.patch.multiple(tiny_encoders, WIDTH=8, INNER=8, LAYERS=1):
        tiny_encoders.add_sentence_files(tiny_encoders.make_bert("bert"), dense=[(4, "Tanh")])
    for objective in RUNS:
        tune(objective, objective, stop_after=3)
    for objective in ("classify", "embed"):
        (tune(objective, f"full_{objective}", full=True).path / "checkpoint.safetensors").unlink()
    expected = {
        "runs": {name: figures(tune(name, "whole", overwrite=True).metrics) for name in RUNS},
        "outputs": {name: outputs(name) for name in ("sft", *ENCODERS)},
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")

    chunks = table._Texts.chunks

    def first_chunk(texts, start):
        yield next(chunks(texts, start))
        raise KeyboardInterrupt

    with (
        mock.patch.object(table._Texts, "chunks", first_chunk),
        mock.patch.object(table, "_SYNC_SECONDS", -1),
        contextlib.suppress(KeyboardInterrupt),
    ):
        embed_texts()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        copy_inputs(Path())
        write_files()
        unneeded = shutil.ignore_patterns("model", "teacher", "whole", "texts.txt", "README.md")
        shutil.copytree(scratch, STORED, ignore=unneeded)
