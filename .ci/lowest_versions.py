"""Print each dependency in pyproject.toml as a requirement pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
for requirement in pyproject["project"]["dependencies"]:
    if not (match := re.match(r"(.+?)>=([\w.]+)", requirement)):
        raise SystemExit(f"The dependency {requirement!r} has no lower bound.")
    print(f"{match[1]}=={match[2]}")
