"""Prints each lower bound in pyproject.toml as an exact version, one a line, for use as a constraints file."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in [project["dependencies"], *project["optional-dependencies"].values()]:
    for requirement in requirements:
        bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
        if bound:
            print(f"{bound[1]}=={bound[2]}")
