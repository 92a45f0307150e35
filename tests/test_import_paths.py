"""The dotted paths in the docs work after a bare `import acritic`."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import operator, sys
import acritic

assert not {"jax", "acritic.envs.team", "acritic.policy"} & sys.modules.keys()
assert not any(hasattr(acritic, name) for name in ("missing", "__main__", "a.b"))
assert not hasattr(acritic.envs, "missing")
for path in sys.argv[1:]:
    operator.attrgetter(path)(acritic)
"""


def test_documented_paths_resolve_after_a_bare_import():
    root = Path(__file__).parent.parent
    text = "".join(page.read_text("utf-8") for page in (root / "docs").glob("*.md"))
    paths = set(re.findall(r"\bacritic\.((?:envs|policy|experiments|parts)[\w.]*\w|parts)", text))
    assert {"envs.team.Team", "policy.video", "experiments.solvers", "parts"} <= paths
    subprocess.run([sys.executable, "-c", SCRIPT, *sorted(paths)], check=True)
