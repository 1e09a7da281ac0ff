"""Matching a config's regular expressions against module paths, in bounded time.

PEFT's patterns mean what Python's `re` says, and `re` can backtrack for years and cannot be stopped from
another thread. So only patterns that are plainly cheap run here; the rest run in a child process that the
kernel ends when its CPU time is up.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from re import compile as compile_pattern, error as PatternError

from budwood.errors import FormatError
from budwood.lora.names import matching_ends

_CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 29
_MOST_STEPS_HERE = 10**9  # a worst case; real paths take a thousandth of it

_PLAIN_PATH = compile_pattern(r"[\w.]+")
_CHILD = f"""
import contextlib, json, re, resource, signal, sys
with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
    resource.setrlimit(resource.RLIMIT_AS, ({_MEMORY_BYTES}, {_MEMORY_BYTES}))
signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_VIRTUAL, {_CPU_SECONDS})
patterns, paths = json.load(sys.stdin)
patterns = [re.compile(pattern) for pattern in patterns]
print(json.dumps([next((i for i, p in enumerate(patterns) if p.fullmatch(path)), None) for path in paths]))
"""


def first_matches(
    patterns: Sequence[str], paths: Sequence[str], *, field: str, template: str = "{}"
) -> list[int | None]:
    """For each path, the index of the first pattern that matches all of it once put into `template`."""
    if not patterns or not paths:
        return [None] * len(paths)
    whole = [template.replace("{}", pattern) for pattern in patterns]
    steps = sum(map(len, patterns)) * sum(len(path) ** 2 for path in paths)
    if steps <= _MOST_STEPS_HERE and all(map(_is_cheap, patterns)):
        try:
            compiled = [compile_pattern(pattern) for pattern in whole]
        except PatternError as error:
            raise FormatError(f"the config's `{field}` is not a valid regular expression: {error}") from error
        return [next((i for i, p in enumerate(compiled) if p.fullmatch(path)), None) for path in paths]
    return _match_in_child(whole, paths, field)


def first_end_matches(patterns: Sequence[str], paths: Sequence[str], *, field: str) -> list[int | None]:
    """`first_matches` for ranks and alphas, whose patterns may also match what follows a dot of the path."""
    known = {path for path in paths if _PLAIN_PATH.fullmatch(path)}
    if not all(pattern.removeprefix("^") in known for pattern in patterns):
        return first_matches(patterns, paths, field=field, template=r"(.*\.)?({})")
    # A resized adapter names each of its modules, and to try every name on every path would take too long.
    indices = {pattern: index for index, pattern in enumerate(patterns)}
    return [
        min((indices[name] for name in (f"^{path}", *ends) if name in indices), default=None)
        for path, ends in zip(paths, matching_ends(indices, paths), strict=True)
    ]


def _is_cheap(pattern: str) -> bool:
    """With no group and at most one repeat, the time is at worst quadratic in the path, template included.

    Counts and sets are left to the child too, since compiling them can overflow or warn.
    """
    return set(pattern).isdisjoint("({[") and sum(map(pattern.count, "*+?")) <= 1


def _match_in_child(patterns: Sequence[str], paths: Sequence[str], field: str) -> list[int | None]:
    command = [sys.executable, "-I", "-S", "-W", "ignore", "-c", _CHILD]
    child = subprocess.run(command, input=json.dumps([patterns, paths]), capture_output=True, text=True)
    if child.returncode < 0 or "MemoryError" in child.stderr:
        raise FormatError(
            f"the config's `{field}` has a regular expression that takes over {_CPU_SECONDS} s or "
            f"{_MEMORY_BYTES >> 20} MiB to match; replace it with the modules' names"
        )
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2].partition(": ")[2]
        raise FormatError(f"the config's `{field}` is not a valid regular expression: {reason}")
    found: list[int | None] = json.loads(child.stdout)
    return found
