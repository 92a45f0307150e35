"""The examples, and the code in the README and the manual, run as written and give results.

A page's code blocks run in order, in an empty directory, with few steps and small networks:

- A block that starts with `# name.py` or `# name.toml` is saved as that file.
- Of a shell block, the lines that start with `acritic` run.
- A block that needs MuJoCo Playground or gymnax is skipped unless that package is installed.
"""

import ast
import inspect
import json
import re
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import loky
import numpy as np
import pytest
from support.training import disable_curve_drawing  # noqa: F401

import acritic
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.cli.main import COMMANDS, main
from acritic.training.options import RunOptions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
QUICK_PAGE = "your-environment.md"  # each other page compiles programs that no test shares
PAGES_WITH_CODE = [
    pytest.param(page, id=page.name, marks=[] if page.name == QUICK_PAGE else [pytest.mark.slow])
    for page in PAGES
    if CODE_BLOCK.search(page.read_text())
]
MAX_SETTINGS = {
    RunOptions: {"steps": 400, "eval_episodes": 2},
    acritic.Algorithm: {"width": 8, "batch_size": 16},
}
MAX_FLAGS = {"--seeds": 2, "--trials": 2, "--episodes": 2}
OUTPUT_ARGUMENTS = ("out", "record", "plot")
# What each command prints, on standard output or standard error.
EXPECTED_OUTPUT = {
    "train": r"return (is )?-?\d",
    "resume": r"return (is )?-?\d",
    "eval": r"[Mm]ean return -?\d|\"mean\": -?\d",
    "check": r"\bppo\b",
    "compare": r"IQM",
    "reproduce": r"short-corridor",
}


def limit_settings(monkeypatch, settings_class, limits):
    """Clip the integer settings of every new instance of `settings_class` to `limits`."""
    validate_settings = settings_class.__post_init__

    def validate_and_clip(settings):
        validate_settings(settings)
        for name, limit in limits.items():
            if isinstance(value := getattr(settings, name, None), int):
                object.__setattr__(settings, name, min(value, limit))

    monkeypatch.setattr(settings_class, "__post_init__", validate_and_clip)


@pytest.fixture
def short_runs(monkeypatch, tmp_path):
    """Limit every run to `MAX_SETTINGS`, and change to an empty directory."""
    for settings_class, limits in MAX_SETTINGS.items():
        limit_settings(monkeypatch, settings_class, limits)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(loky, "cpu_count", lambda: 1)  # each worker would compile separately
    monkeypatch.chdir(tmp_path)


def assert_output_exists(path):
    """Assert that `path` is a non-empty file or directory, and that each run in it succeeded."""
    path = Path(path)
    assert any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0, path
    for record_path in path.glob("**/run.json"):
        if record_path.parent.name != "private":  # a search keeps its secrets there
            result = json.loads(record_path.read_text())["result"]
            assert result["status"] not in ("failed", "interrupted")
            assert result["steps"] > 0
            assert record_path.with_name("policy.safetensors").is_file()


def check_command(line, capsys):
    """Run the shell command `line`, and check its exit status, its output and its files."""
    command, *arguments = shlex.split(line, comments=True)[1:]
    for flag, limit in MAX_FLAGS.items():
        if flag in arguments:
            arguments[arguments.index(flag) + 1] = str(limit)
    try:
        main([command, *arguments])
    except SystemExit as error:
        assert not error.code, f"{line}\n{capsys.readouterr().err}"
    output = "".join(capsys.readouterr())
    if "--help" in (command, *arguments):
        assert "usage:" in output
        return
    assert re.search(EXPECTED_OUTPUT.get(command, r"\w"), output), f"{line}\n{output}"
    for name in OUTPUT_ARGUMENTS:
        if f"--{name}" in arguments:
            assert_output_exists(arguments[arguments.index(f"--{name}") + 1])
    if command in ("export", "video"):
        assert_output_exists(arguments[1])


def find_output_paths(tree):
    """Yield each literal path that the code passes to `save`, `export` or an output argument."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        values = [keyword.value for keyword in call.keywords if keyword.arg in OUTPUT_ARGUMENTS]
        if getattr(call.func, "attr", None) in ("save", "export"):
            values += call.args[:1]
        yield from (value.value for value in values if isinstance(value, ast.Constant))


def check_python_results(code, namespace, stdout):
    """Check the files that `code` wrote, the lines that it printed and the objects that it made."""
    tree = ast.parse(code)
    for path in find_output_paths(tree):
        assert_output_exists(path)
    print_count = sum(ast.unparse(statement).startswith("print(") for statement in tree.body)
    assert len(stdout.splitlines()) >= print_count
    assert not re.search(r"\bnan\b| object at 0x", stdout), stdout
    for value in namespace.values():
        if isinstance(value, acritic.Run):
            assert value.status not in ("failed", "interrupted")
            assert value.steps > 0
            value = value.score
        if isinstance(value, acritic.Evaluation):
            assert value.mean == pytest.approx(np.mean(value.returns))


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_the_code_of_a_page_runs_and_gives_results(page, capsys):
    namespace = {"__name__": "__main__"}
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if not all(map(find_spec, re.findall(r"(mujoco_playground|gymnax):", code))):
            continue
        if file_name := re.match(r"# (\S+\.(py|toml))\n", code):
            Path(file_name[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            check_python_results(code, namespace, capsys.readouterr().out)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("acritic "):
                    check_command(line, capsys)


@pytest.mark.slow
@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example_runs_and_gives_results(example, capsys):
    namespace = runpy.run_path(str(example), run_name="__main__")
    stdout, stderr = capsys.readouterr()
    assert re.search(r"mean return -?\d", stdout + stderr)
    check_python_results(example.read_text(), namespace, stdout)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert not broken_links


def has_attribute(owner, name):
    """Return whether `owner` has `name`, or is a class whose instances have it."""
    if hasattr(owner, name) or name in getattr(owner, "__annotations__", {}):
        return True
    return inspect.isclass(owner) and f"self.{name} " in inspect.getsource(owner).replace(":", " ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_attribute_exists(page):
    owners = {"acritic": acritic, "run": acritic.Run, "policy": acritic.Policy}
    owners["agent"] = acritic.Agent
    # Algorithms are omitted, because `PPO.load` may be Stable-Baselines3's.
    for name in ("Run", "Policy", "Evaluation", "Report", "Agent", "JaxEnv", "Algorithm"):
        owners[name] = getattr(acritic, name)
    file_suffixes = {"json", "safetensors", "c", "py", "onnx", "h", "so"}
    missing = [
        f"{owner}.{name}"
        for owner, name in re.findall(r"`(\w+)\.(\w+)", page.read_text())
        if owner in owners and name not in file_suffixes and not has_attribute(owners[owner], name)
    ]
    assert not missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_benchmark_exists(page):
    scripts = set(re.findall(r"\bbenchmarks/\w+\.py", page.read_text()))
    assert {script for script in scripts if not (ROOT / script).is_file()} == set()


def list_reference_names(section, column=0):
    """Return the names in one column of the tables in a section of the reference."""
    text = (ROOT / "docs" / "reference.md").read_text().split(f"\n## {section}\n")[1]
    rows = re.findall(r"^\|(.+)", text.split("\n#")[0], re.MULTILINE)
    cells = " ".join(row.split("|")[column] for row in rows)
    return set(re.findall(r"`(?:acritic )?([\w-]+)[^`]*`", cells))


def test_the_reference_lists_each_public_name_algorithm_command_and_option():
    public_names = list_reference_names("Python") | list_reference_names("Algorithms", column=1)
    assert public_names == set(acritic.__all__)
    assert list_reference_names("Algorithms") == set(BUILT_IN_ALGORITHMS)
    assert list_reference_names("Commands") == set(COMMANDS)
    settings_page = (ROOT / "docs" / "settings.md").read_text()
    assert set(RunOptions().to_dict()) <= set(re.findall(r"^\| `(\w+)`", settings_page, re.M))
