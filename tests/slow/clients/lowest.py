"""Pins each dependency to the lowest version that we allow: `python lowest.py EXTRA...`.

A resolver's own mode for that takes a higher version wherever another package prefers one.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
extras = (x for extra in sys.argv[1:] for x in project["optional-dependencies"][extra])
for requirement in (*project["dependencies"], *extras):
    if bound := re.match(r"([\w-]+)(\[.*\])?>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[3]}")
    elif not requirement.startswith("onnxjit["):
        sys.exit(f"{requirement} has no lower bound.")
