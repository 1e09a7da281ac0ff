"""Print pip constraints that hold each of Budwood's dependencies to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        name, version = re.match(r"([\w.-]+)>=([\w.]+)", requirement).groups()
        print(f"{name}=={version}")
