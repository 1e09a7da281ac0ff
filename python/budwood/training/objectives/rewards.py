"""Reward functions with TRL's signature: finding them by name, calling them, and checking what they give."""

import asyncio
import dataclasses
import functools
import importlib.util
import inspect
import math
import reprlib
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.chat.messages import Message
from budwood.checks import real_number, refusal
from budwood.errors import InvalidArgumentError, NotFoundError, RewardError
from budwood.generation import Completion
from budwood.io.paths import as_path
from budwood.models import Tokenizer
from budwood.terminal import printable
from budwood.training.config import RewardChoice
from budwood.training.data.corpus import EncodedRow
from budwood.training.data.prompts import Task
from budwood.training.objectives.base import Series
from budwood.training.objectives.graders import GRADERS, Grader, Written, read_replies


@dataclasses.dataclass
class Grades:
    """What the reward functions made of a group.

    Attributes:
        by_function: A number for each sample; NaN where a function gave None, as not applying.
        rewards: Their weighted sum; NaN where none applies.
        logged, extra: What the functions gave to `log_metric` and `log_extra`.
    """

    by_function: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    rewards: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.empty(0))
    logged: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    extra: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def series(self) -> dict[str, Series]:
        """The step's figures, under TRL's names."""
        found = {name: Series("mean", values) for name, values in self.logged.items()}
        named = [(f"rewards/{name}/mean", f"rewards/{name}/std", x) for name, x in self.by_function.items()]
        for mean, std, values in [("reward", "reward_std", self.rewards), *named]:
            given = values[~np.isnan(values)].tolist()
            found |= {mean: Series("mean", given), std: Series("std", given)}
        return found

    def columns(self) -> dict[str, list[Any]]:
        """For the file of samples."""
        series = {"reward": self.rewards} | {f"rewards/{name}": x for name, x in self.by_function.items()}
        numbers = {name: [None if math.isnan(x) else x for x in xs.tolist()] for name, xs in series.items()}
        return self.extra | numbers

    def log_metric(self, name: str, value: float) -> None:
        """Add to a figure in metrics.jsonl, which is the mean over a step."""
        self.logged.setdefault(str(name), []).append(real_number(f"the metric {name}", value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """Add a column to the file of samples."""
        self.extra[str(column)] = [x if isinstance(x, str | int | None) else str(x) for x in values]


class Rewards:
    """A run's reward functions. Each is called with one group at a time, so a fault has one row."""

    CHOICES = f"FILE.py:FUNCTION, or one of {', '.join(GRADERS)}"

    def __init__(
        self,
        choices: RewardChoice | Sequence[RewardChoice],
        weights: Sequence[float] | None,
        tokenizer: Tokenizer,
    ) -> None:
        listed: list[Any] = list(choices) if isinstance(choices, list | tuple) else [choices]
        self._functions: dict[str, Callable[..., Any] | Grader] = {}
        self.identity: list[str] = []  # not the code, so that a run can resume with a mended function
        for function in map(_find, listed):
            named = function.func if isinstance(function, functools.partial) else function
            name = function.name if isinstance(function, Grader) else getattr(named, "__name__", None)
            name = name or type(function).__name__
            unique = f"{name}_{len(self.identity) + 1}" if name in self._functions else name
            self._functions[unique] = function
            self.identity.append(function.identity if isinstance(function, Grader) else name)
        if weights is not None and (not isinstance(weights, list | tuple) or len(weights) != len(listed)):
            raise refusal("reward_weights", f"one number for each of the {len(listed)} rewards", weights)
        self.weights = [real_number("a reward's weight", weight) for weight in weights or [1] * len(listed)]
        self._tokenizer = tokenizer

    def check(self, task: Task) -> None:
        """Refuse a row that a built-in reward could not grade."""
        for function in self._functions.values():
            if isinstance(function, Grader):
                function.test_for(task)

    def grade(self, row: EncodedRow[Task], group: Sequence[Completion], step: int) -> Grades:
        """Every function's rewards for one row's samples."""
        task, size, grades = row.example, len(group), Grades()
        replies = read_replies(group, task, self._tokenizer)
        arguments = {name: [value] * size for name, value in task.columns.items()} | {
            "prompts": [task.prompt] * size,
            "completions": [_completion(reply, task) for reply in replies],
            "completion_ids": [sample.token_ids[:] for sample in group],
            "trainer_state": SimpleNamespace(global_step=max(step - 1, 0)),
            "log_metric": grades.log_metric,
            "log_extra": grades.log_extra,
        }
        for name, function in self._functions.items():
            try:
                given = (
                    function(task, replies) if isinstance(function, Grader) else _call(function, arguments)
                )
            except Exception as error:
                problem = f"raised {type(error).__name__}: {error}"
                raise RewardError(f"{row.place}: the reward {name} {problem}") from error
            grades.by_function[name] = _checked(given, size, f"{row.place}: the reward {name}")
        table = np.array(list(grades.by_function.values()))
        unscored = np.isnan(table).all(0)
        if unscored.any():
            message = f"{row.place}: every reward is None for a sample, so nothing is learnt from it"
            warnings.warn(printable(message), stacklevel=1)
        grades.rewards = np.where(unscored, np.nan, np.nansum(table.T * self.weights, 1))
        return grades


def _completion(reply: Written, task: Task) -> str | list[Message]:
    """In the prompt's form. Unless there are tools it is left whole, for rewards that check its marks."""
    if isinstance(task.prompt, str):
        return reply.text
    return [reply.message if task.conversation.tools else {"role": "assistant", "content": reply.text}]


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A function with no **kwargs gets only the arguments that it names."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    result = function(**arguments)
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as thread:  # this one may have a running loop, as in a notebook
            return thread.submit(asyncio.run, result).result()
    return list(result) if inspect.isgenerator(result) else result


def _checked(given: Any, size: int, source: str) -> NDArray[np.float64]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple) or len(values) != size:
        raise RewardError(f"{source} gave {reprlib.repr(given)}; it must give a list of {size} numbers")
    for value in values:
        if value is not None and not _is_finite(value):
            raise RewardError(f"{source} gave {reprlib.repr(value)}, which is not a finite number")
    return np.array([math.nan if value is None else float(value) for value in values])


def _is_finite(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):
        return math.fabs(value) <= float(np.finfo(np.float32).max)
    return False


def _find(choice: RewardChoice) -> Callable[..., Any] | Grader:
    if callable(choice):
        return choice
    if isinstance(choice, str):
        name, _, argument = choice.partition(":")
        if (name := name.replace("-", "_")) in GRADERS:
            return Grader(name, argument or None)
        file, _, name = choice.rpartition(":")
        if file.endswith(".py"):
            function: Callable[..., Any] | None = getattr(_import_file(as_path(file)), name, None)
            if not callable(function):
                raise InvalidArgumentError(f"{file} has no function called {name!r}")
            return function
    raise refusal("a reward", f"a function, {Rewards.CHOICES}", choice)


def _import_file(path: Path) -> ModuleType:
    """Run a file as a script is run: it may import its neighbours."""
    spec = importlib.util.spec_from_file_location(f"budwood_reward_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise NotFoundError(f"there is no reward file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InvalidArgumentError(f"{path} cannot be imported: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    return module
