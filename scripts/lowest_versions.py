"""Prints a constraints file with the lowest version that pyproject.toml allows of each direct dependency."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
for line in [*project["dependencies"], *extras]:
    if lowest := re.match(r"([\w-]+).*?>=([\w.]+)", line):
        print(f"{lowest[1]}=={lowest[2]}")
