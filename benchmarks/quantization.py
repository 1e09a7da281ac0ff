"""`budwood quantize` and GGUF models beside llama.cpp: accuracy, size, speed and time to the first token.

The files are made once, in the folder `--work`, so that each part can be run by itself.
"""

import argparse
import ctypes
import functools
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import llama_cpp as ll
import numpy as np

import budwood as bw
from budwood.generation.timing import Workload, load_for_timing, tokens_per_second
from budwood.io.gguf.architectures import architecture_of
from budwood.io.hub import find_model
from budwood.models.layers import ForwardContext
from inference import CHUNK_TOKENS, divergence_from_f32, race, weight_bytes
from peer_llama_cpp import LlamaCpp

WORKLOADS = {"prefill": Workload(1, 512, 0), "decode": Workload(1, 1, 64)}
IMATRIX_TOKENS = 8192
FIRST_TOKEN = {
    "Budwood": "import budwood; budwood.LLM(sys.argv[1]).generate('Grafting is', max_tokens=1)",
    "llama.cpp": "import llama_cpp; "
    "llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=2)('Grafting is', max_tokens=1)",
}


def saved(args: argparse.Namespace) -> Path:
    if not (path := args.work / "int4").exists():
        start = time.perf_counter()
        result = bw.quantize(args.model, path)
        print(f"quantised in {time.perf_counter() - start:.0f} s; KL {result.kl:.4f} on its own samples")
    return path


def peer(args: argparse.Namespace, kind: str, importance: ctypes.Array | None = None) -> LlamaCpp:
    """Leaves the file as KIND.gguf."""
    if not (source := args.work / "source.gguf").exists():
        bw.export(args.model, source, type="bf16")
    return LlamaCpp(source, kind, args.threads, importance)


def importance_matrix(args: argparse.Namespace) -> ctypes.Array:
    """What llama-imatrix gathers: each input's mean square. The end of the test's own text favours it."""
    model, tokenizer = bw.models.load_model_and_tokenizer(args.model, "int8", compute="fast")
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8")[-100_000:])[-IMATRIX_TOKENS:]
    rows = [tokens[start : start + CHUNK_TOKENS] for start in range(0, len(tokens), CHUNK_TOKENS)]
    paths = {id(layer): path for path, layer in model.adaptable().items()}
    architecture, entries = architecture_of(model.model_type), []

    class Gathering(ForwardContext):
        def project(self, x: bw.Tensor, *layers: bw.nn.Linear) -> list[bw.Tensor]:
            squares = np.ctypeslib.as_ctypes(np.square(x.numpy()).mean(0))
            for layer in layers:
                tensor = architecture.file_name(f"{paths[id(layer)]}.weight")
                entries.append(ll.llama_model_imatrix_data(tensor.encode(), squares, len(squares)))
            return super().project(x, *layers)

        def project_onto(self, residual: bw.Tensor, x: bw.Tensor, layer: bw.nn.Linear) -> bw.Tensor:
            return residual + self.project(x, layer)[0]

    with bw.no_grad():
        model.model(Gathering(bw.Batch(rows), None, model.num_layers, False))
    return (ll.llama_model_imatrix_data * (len(entries) + 1))(*entries)


def accuracy(args: argparse.Namespace) -> None:
    divergence = divergence_from_f32(find_model(args.model), args.text, args.chunks)
    for name, llm in (("plain", bw.LLM(args.model, weights="int4")), ("calibrated", bw.LLM(saved(args)))):
        print(
            f"{name + ' int4':18}{weight_bytes(llm) / 1e6:7.1f} MB  KL {divergence(llm.logits):.4f}",
            flush=True,
        )
    for label, importance in ((" imatrix", importance_matrix(args)), ("", None)):
        with closing(peer(args, args.rival, importance)) as theirs:
            print(
                f"{args.rival + label:18}{theirs.bytes / 1e6:7.1f} MB  KL {divergence(theirs.logits):.4f}",
                flush=True,
            )


def reading(args: argparse.Namespace) -> None:
    """A file's own KL is that of its weights as f32."""
    divergence = divergence_from_f32(find_model(args.model), args.text, args.chunks)
    for kind in args.types:
        with closing(peer(args, kind)) as theirs:
            size = theirs.bytes
        llm, exact = (bw.LLM(args.work / f"{kind}.gguf", weights=weights) for weights in ("auto", "f32"))
        own, ours = divergence(exact.logits), divergence(llm.logits)
        print(
            f"{kind:8}{weight_bytes(llm) / size:5.2f}x its size, KL {ours:.4f}, {ours / own:.3f}x its own",
            flush=True,
        )


def speed(args: argparse.Namespace) -> None:
    def timer(model: str | Path, workload: Workload, **options: str) -> functools.partial[float]:
        return functools.partial(tokens_per_second, load_for_timing(model, [workload], **options), workload)

    plain = timer(args.model, WORKLOADS["decode"], weights="int4")
    ours = {"saved": timer(saved(args), WORKLOADS["decode"])}
    race("int4 decode", ours, {"plain": plain}, 3 * args.runs)
    for kind in args.types:
        with closing(peer(args, kind)) as theirs:
            for name, workload in WORKLOADS.items():
                with theirs.timer(workload) as run:
                    ours = {"Budwood": timer(args.work / f"{kind}.gguf", workload)}
                    race(f"{kind} {name}", ours, {"llama.cpp": run}, args.runs)


def first_token(args: argparse.Namespace) -> None:
    def seconds(program: str, path: Path) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import sys; {FIRST_TOKEN[program]}", path], check=True)
        return time.perf_counter() - start

    peer(args, "Q4_0").close()
    sides = [("Budwood", saved(args)), *((program, args.work / "Q4_0.gguf") for program in FIRST_TOKEN)]
    runs = [[seconds(*side) for side in sides] for _ in range(args.runs + 1)][1:]
    for (program, path), times in zip(sides, zip(*runs, strict=True), strict=True):
        print(f"first token, {program} from {path.name}: {median(times):.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, reading, speed, first_token)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's test set, or other text")
    parser.add_argument("--chunks", type=int, default=8, help="of that text")
    parser.add_argument("--work", type=Path, default=Path("out/quantization"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rival", default="Q4_0", help="llama.cpp's type to compare `quantize` with")
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS"], help="to read")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    bw.set_num_threads(args.threads)
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
