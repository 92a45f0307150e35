"""The hash of the user's source code."""

import functools
import importlib
import sys
import types

import gymnasium
import pytest
from support.envs import Walk

import acritic
from acritic.envs.resolution import resolve_env
from acritic.user_code.loader import load_object
from acritic.user_code.source_hash import hash_source

PLANT_SOURCE = """
import acritic
import gymnasium
from acritic import AcriticError
from support.envs import Walk
from plant_parts.prices import PRICE

SIGN = 1
TABLE = {"fee": 0}
TABLE["fee"] = 2
TABLE.update(tax=3)
steps = 100

def bonus(sign=SIGN):
    return sign * TABLE["fee"]

class Plant(Walk):
    errors = AcriticError, acritic.AcriticError

    def reward(self):
        from plant_lazy import LAZY
        steps = 1
        return bonus() * PRICE * LAZY * steps

def main():
    print("a2c", Plant, steps)

if __name__ == "__main__":
    main()
"""
FILES = {
    "plant.py": PLANT_SOURCE,
    "plant_lazy.py": "LAZY = 4",
    "plant_parts/prices.py": "from .rates import RATE\nPRICE = 5 * RATE",
    "plant_parts/rates.py": "RATE = 6",
}


@pytest.fixture
def write_project(tmp_path_factory, monkeypatch):
    """A function that writes `FILES`, with one replacement, to a new directory."""

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("plant")]:
            del sys.modules[name]

    def write_files(old="", new=""):
        unload_modules()
        directory = tmp_path_factory.mktemp("project")
        (directory / "plant_parts").mkdir()
        for name, text in FILES.items():
            (directory / name).write_text(text.replace(old, new))
        monkeypatch.setattr(sys, "path", [str(directory), *original_path])
        return directory / "plant.py"

    original_path = sys.path[:]
    yield write_files
    unload_modules()


def run_as_script(file, monkeypatch):
    script = types.ModuleType("__main__")
    script.__file__ = str(file)
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(compile(file.read_text(), file, "exec"), vars(script))
    return script


@pytest.mark.parametrize(
    ("old", "new", "changes_hash"),
    [
        ("SIGN = 1", "SIGN = -1", True),
        ("* PRICE", "/ PRICE", True),
        ("return sign", "return -sign", True),
        ('"fee"] = 2', '"fee"] = 9', True),
        ("tax=3", "tax=9", True),
        ("def main", "Plant.reward = bonus\ndef main", True),
        ("LAZY = 4", "LAZY = 9", True),
        ("RATE = 6", "RATE = 9", True),
        ("SIGN = 1", "# towards the goal\n\nSIGN = (1)", False),
        ("steps = 100", "steps = 900", False),
        ('"a2c"', '"ppo"', False),
        ("    main()", "    main()\n    acritic.AcriticError()", False),
        ("import AcriticError", "import AcriticError, resume", False),
    ],
)
def test_hash_changes_only_with_the_code_that_the_env_uses(
    old, new, changes_hash, write_project, monkeypatch
):
    before, file = resolve_env(f"{write_project()}:Plant").source_digest, write_project(old, new)
    after = resolve_env(f"{file}:Plant").source_digest
    assert (after != before) == changes_hash
    assert resolve_env(importlib.import_module("plant").Plant()).source_digest == after
    assert resolve_env(run_as_script(file, monkeypatch).Plant).source_digest == after


def test_lambda_is_hashed_without_the_enclosing_call(write_project, monkeypatch):
    def get_digest(line):
        script = run_as_script(write_project("def main", f"{line}\ndef main"), monkeypatch)
        return resolve_env(script.call["env"]).source_digest

    first = get_digest("call = dict(env=lambda: Plant(drift=0.1), steps=1)")
    assert get_digest("call = dict(env=lambda: Plant(drift=0.1), steps=2)") == first
    assert get_digest("call = dict(env=lambda: Plant(drift=0.2), steps=1)") != first


def test_hash_is_of_the_module_as_it_was_loaded(write_project):
    file, plant = write_project(), importlib.import_module("plant")
    before = resolve_env(plant.Plant).source_digest
    file.write_text(PLANT_SOURCE.replace("SIGN = 1", "SIGN = -1"))
    assert resolve_env(plant.Plant).source_digest == before
    assert resolve_env(importlib.reload(plant).Plant).source_digest not in (before, None)


def test_hash_covers_the_registered_kwargs(monkeypatch):
    def get_digest(drift):
        spec = gymnasium.envs.registration.EnvSpec("W-v0", Walk, kwargs={"drift": drift})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return resolve_env(lambda: gymnasium.make("W-v0")).source_digest

    assert get_digest(0.1) == get_digest(0.1) != get_digest(0.2)


def test_installed_code_has_no_hash():
    installed_envs = (
        "CartPole-v1",
        "acritic/ShortCorridor-v0",
        functools.partial(gymnasium.make, "Acrobot-v1"),
    )
    assert [resolve_env(env).source_digest for env in installed_envs] == [None] * 3
    assert hash_source(acritic.PPO, acritic.SAC(gamma=0.9)) is None


def test_algorithm_is_hashed_with_the_objects_in_its_settings(tmp_path):
    def compute_digests(width):
        file = tmp_path / "mine.py"
        file.write_text(
            f"import acritic\nWIDTH = {width}\ndef body(*_): return WIDTH\n"
            "class Mine(acritic.PPO):\n    width = WIDTH\ninstance = acritic.PPO(network=body)"
        )
        return [hash_source(load_object(f"{file}:{name}")) for name in ("Mine", "instance")]

    assert len({None, *compute_digests(8), *compute_digests(9)}) == 5


def test_hash_equals_the_one_in_stored_runs(write_project):
    """Format 2 stored this value. Another would make those runs report changed code."""
    plant_path = write_project("from support.envs import Walk", "Walk = object")
    assert hash_source(load_object(f"{plant_path}:Plant")) == "ddaba18908a8"
