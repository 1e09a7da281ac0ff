"""An option has one name and one default, in every command and in Python."""

import inspect

import pytest

import budwood as bw
from budwood.cli.app import app
from budwood.encoding import embed_table
from budwood.server import run_batch, serve
from budwood.training import FinetuneConfig
from release.surface import option_default, subcommands

GENERATING = (bw.LLM, bw.GenerateConfig, bw.SchedulerLimits)
PYTHON = {
    "generate": GENERATING,
    "chat": GENERATING,
    "serve": (serve, *GENERATING),
    "batch": (run_batch, *GENERATING),
    "embed": (embed_table, bw.Encoder),
    "finetune": (bw.finetune, FinetuneConfig),
    "eval": (bw.evaluate, bw.GenerateConfig, FinetuneConfig),
    "export": (bw.export,),
    "quantize": (bw.quantize,),
}
RENAMED = {
    "adapter": "adapters",
    "encoder": "encoders",
    "max_length": "max_sequence_length",
    "kv_memory": "kv_bytes",
    "choices_file": "choices",
}
COMMANDS_OWN = {"prompt", "raw", "as_json", "dry_run", "strict"}
OTHER_DEFAULTS = {
    ("batch", "seed"): 0,  # which None stands for in a job
    ("eval", "temperature"): 1.0,  # the objective's
}


@pytest.fixture(scope="module")
def commands():
    return subcommands(app)


@pytest.mark.parametrize("command", PYTHON)
def test_each_option_is_a_keyword_with_the_same_default(commands, command):
    keywords = {}
    for function in reversed(PYTHON[command]):
        keywords |= {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for option in commands[command].params:
        if option.name in COMMANDS_OWN:
            continue
        default = keywords[option.name if option.name in keywords else RENAMED[option.name]]
        default = None if default in (inspect.Parameter.empty, ()) else default
        assert option_default(option) == OTHER_DEFAULTS.get((command, option.name), default), option.name


def test_progress_is_a_flag_wherever_a_command_has_a_function():
    for function in (run_batch, embed_table, bw.finetune, bw.evaluate, bw.export, bw.quantize):
        assert isinstance(inspect.signature(function).parameters["progress"].default, bool)


def test_an_option_has_the_same_spellings_everywhere(commands):
    spellings = {frozenset(option.opts) for command in PYTHON for option in commands[command].params}
    assert sum(map(len, spellings)) == len(frozenset().union(*spellings))
