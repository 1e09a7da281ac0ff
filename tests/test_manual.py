"""The manual's examples run, and the public surface documents itself."""

import ast
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import budwood as bw
from budwood.cli.app import app
from release.surface import subcommands

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(command=app, path=()):
    yield path, command
    for name, child in subcommands(command).items():
        yield from commands(child, (*path, name))


COMMANDS = dict(commands())


def check_command_line(line):
    words = shlex.split(line, comments=True)
    words = words[words.index("budwood") + 1 :]
    path = max((path for path in COMMANDS if tuple(words[: len(path)]) == path), key=len)
    known = {flag for option in COMMANDS[path].params for flag in (*option.opts, *option.secondary_opts)}
    assert path, line
    assert {word for word in words if word.startswith("--")} <= {*known, "--help"}, line


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_command_lines_and_links_are_real(page):
    for block in blocks(page, "sh|bash|console"):
        for line in block.replace("\\\n", " ").splitlines():
            if re.match(r"(\$ )?(mpiexec -n \d+ )?budwood ", line):
                check_command_line(line)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_command_has_an_example(path):
    text = f"{COMMANDS[path].help}\n{COMMANDS[path].epilog or ''}"
    assert "Example: " in text
    check_command_line(text.split("Example: ")[1].strip().split("\n\n")[0])


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def test_every_public_name_has_a_docstring():
    documented = (inspect.isclass, inspect.isfunction, inspect.ismodule)
    bare = [
        name for name, value in public_names(bw) if any(f(value) for f in documented) and not value.__doc__
    ]
    assert bare == []


def test_the_stub_shows_every_top_level_name():
    stub = ast.parse(Path(bw.__file__).with_suffix(".pyi").read_text())
    shown = {alias.name for node in stub.body if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert shown - {"*"} == set(bw.__all__) - set(sys.modules["budwood.tensors"].__all__)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, click; from budwood.cli.app import app; app.get_help(click.Context(app))\n"
        "print(*{'numpy', 'rich', 'pydantic', 'budwood._core'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
