"""`budwood info`."""

import json

from budwood.cli import options
from budwood.cli.declaring import subcommand

_EXTRAS = {"serve": "uvicorn", "plot": "matplotlib", "gguf": "gguf", "parquet": "pyarrow", "mpi": "mpi4py"}


@subcommand("info")
@options.as_json
def command(as_json: bool) -> None:
    """Show the version, instruction set, threads and installed extras.

    Example: budwood info --json
    """
    import platform
    from importlib.util import find_spec

    from budwood import __version__, _core

    facts = {
        "version": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "instruction_set": _core.isa(),
        "available_instruction_sets": _core.available_isas(),
        "threads": _core.get_num_threads(),
        "extras": [extra for extra, module in _EXTRAS.items() if find_spec(module)],
    }
    if as_json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        shown = ", ".join(value) or "none" if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):28}{shown}")
