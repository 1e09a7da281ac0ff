"""Fuzz the parsers with atheris, each for a bounded time and under a memory limit.

    python tests/fuzz/run.py                          every target
    python tests/fuzz/run.py pytorch_zip --seconds 300
    python tests/fuzz/run.py pytorch_zip --replay FILE

One input is kept for each kind of fault. The status is 1 if there was any.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # as under pytest

HANG_SECONDS = 20
MEMORY_MEGABYTES = 1024
MAX_INPUT_BYTES = 4096
TOKENS = (b"\\ud800", b"\\u0000", b"\xef\xbb\xbf", b"\r\n", b"NaN", b"1e999", b"{99999999999}", b"[[", b"(?")


def fuzz(name, options, scratch):
    """Run one target in this process, which then exits: libFuzzer cannot be stopped in any other way."""
    import atheris

    with atheris.instrument_imports(include=["budwood"]):
        from budwood.errors import BudwoodError
        from fuzz.mutation import mutate_json
        from fuzz.targets import TARGETS

    check, seeds = TARGETS[name]
    corpus = scratch / "corpus"
    corpus.mkdir()
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)
    warnings.simplefilter("error")  # a warning would reach the user's terminal
    faults, runs, accepted = set(), 0, 0
    deadline = cpu_seconds() + options.seconds

    def run(data):
        nonlocal runs, accepted
        runs += 1
        try:
            check(data, scratch)
            accepted += 1
        except BudwoodError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [
                frame
                for frame in frames
                if "budwood" in frame.filename or frame.filename.startswith(sys.path[0])
            ][-1]
            kind = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if kind not in faults:
                faults.add(kind)
                (options.faults / f"{name}-{kind}").write_bytes(data)
                print(f"  {name}-{kind}: {str(error)[:200]!a}", flush=True)
        if cpu_seconds() > deadline:
            print(f"{name:20} {runs:9,} inputs {accepted:8,} accepted {len(faults):3} faults", flush=True)
            os._exit(bool(faults))

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.5 and (mutated := mutate_json(data, rng)):
            return mutated[:max_size]
        if rng.random() < 0.1:
            at = rng.randint(0, len(data))
            return (data[:at] + rng.choice(TOKENS) + data[at:])[:max_size]
        return atheris.Mutate(data, max_size)

    flags = {
        "seed": options.seed,
        "timeout": HANG_SECONDS,
        "rss_limit_mb": MEMORY_MEGABYTES,
        "max_len": max(
            MAX_INPUT_BYTES, *(len(seed) * 5 // 4 for seed in seeds)
        ),  # libFuzzer cuts seeds to it
        "artifact_prefix": f"{options.faults}/{name}-",
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, run, custom_mutator=mutate)
    atheris.Fuzz()


def cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=float, default=30, help="CPU time for each target")
    parser.add_argument("--seed", type=int, default=0, help="0 draws a new one")
    parser.add_argument("--faults", type=Path, default=Path("build/fuzz"), help="where to keep inputs")
    parser.add_argument("--replay", type=Path, help="run one target on one input, without atheris")
    parser.add_argument("--child-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child_in:
        fuzz(options.targets[0], options, options.child_in)

    from fuzz.targets import TARGETS

    if not set(options.targets) <= set(TARGETS) or (options.replay and len(options.targets) != 1):
        parser.error(f"the targets are {', '.join(TARGETS)}; --replay takes one")
    failed = False
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            if options.replay:
                warnings.simplefilter("error")
                return TARGETS[name].check(options.replay.read_bytes(), Path(scratch))
            options.faults.mkdir(parents=True, exist_ok=True)
            settings = [f"--{key}={getattr(options, key)}" for key in ("seconds", "seed", "faults")]
            command = [sys.executable, __file__, name, *settings, f"--child-in={scratch}"]
            child = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        if child.returncode:
            failed = True
            # A hang, a crash or too much memory is reported by libFuzzer, among its progress lines.
            print(
                *(
                    line
                    for line in child.stderr.splitlines()[-30:]
                    if not line.startswith(("#", "INFO", "WARNING"))
                ),
                sep="\n",
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
