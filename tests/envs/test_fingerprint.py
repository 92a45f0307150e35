"""Equal environments get equal fingerprints, and different ones don't."""

import argparse
import dataclasses
import functools
import socket
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from acritic.envs.resolution import resolve_env


class Plant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, load=None):
        self.load, self.lock = load, threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.state, {}

    def step(self, action):
        return self.state, 0.0, True, False, {}


@dataclasses.dataclass
class Config:
    mass: float


def get_fingerprint(env, kwargs=None):
    resolved_env = resolve_env(env, kwargs)
    resolved_env.env.reset()
    fingerprint = resolved_env.compute_fingerprint()
    resolved_env.close()
    return fingerprint


def create_subclass(value):
    class Subclass(Plant):
        def step(self, action):
            return self.state, value, True, False, {}

    return Subclass


def create_spec(value):
    return gymnasium.envs.registration.EnvSpec("Plant-v0", Plant, kwargs={"load": (value,)})


SOURCES = {
    "tuple": lambda x: (Plant, {"load": (0, x)}),
    "array": lambda x: (Plant, {"load": np.r_[np.zeros(2000), x, np.zeros(2000)]}),
    "masked array": lambda x: (Plant, {"load": np.ma.array([1, 2], mask=[x == 1, False])}),
    "ufunc": lambda x: (Plant, {"load": [np.sin, np.cos][x - 1]}),
    "table": lambda x: (Plant, {"load": [[row, x] for row in range(60_000)]}),
    "object": lambda x: (Plant, {"load": Config(x)}),
    "set": lambda x: (Plant, {"load": {"a", "b", x}}),
    "callable": lambda x: (Plant, {"load": lambda: x}),
    "path": lambda x: (Plant, {"load": Path(f"{x}.csv")}),
    "partial": lambda x: (functools.partial(Plant, x),),
    "closure": lambda x: (lambda: Plant(x),),
    "lambdas on one line": lambda x: ([lambda: Plant(1), lambda: Plant(2)][x - 1],),
    "class": lambda x: (create_subclass(x),),
    "instance": lambda x: (Plant(x),),
    "wrapper": lambda x: (gymnasium.wrappers.TimeLimit(Plant(), x),),
    "gymnasium instance": lambda x: (gymnasium.make("Pendulum-v1", g=x),),
    "spec": lambda x: (create_spec(x),),
}


@pytest.mark.parametrize("create_source", SOURCES.values(), ids=SOURCES)
def test_fingerprint_follows_the_env(create_source):
    first, repeated, other = (get_fingerprint(*create_source(x)) for x in (1, 1, 2))
    assert first == repeated != other
    assert "-" not in first


def test_reused_instance_is_the_same_env_until_the_user_changes_it():
    env = Plant(1)
    first = get_fingerprint(env)
    assert get_fingerprint(env) == first
    env.load = 2
    assert get_fingerprint(env) != first


def test_unused_fields_of_a_configuration_are_ignored():
    def get_config_fingerprint(**fields):
        args = argparse.Namespace(**fields)
        return get_fingerprint(lambda: Plant(args.load))

    assert (
        get_config_fingerprint(load=1, seed=0)
        == get_config_fingerprint(load=1, seed=1)
        != get_config_fingerprint(load=2, seed=0)
    )


def test_input_file_counts_by_content_and_output_file_does_not(tmp_path):
    def create_logging_env(load):
        with open(load, "a") as file:
            file.write("started\n")
        return Plant()

    kwargs = {"load": tmp_path / "load.csv"}
    kwargs["load"].write_text("1")
    first = get_fingerprint(Plant, kwargs)
    kwargs["load"].write_text("2")
    assert get_fingerprint(Plant, kwargs) != first
    assert len({get_fingerprint(create_logging_env, kwargs) for _ in range(2)}) == 1


def test_unreadable_object_matches_only_itself():
    with socket.socket() as first, socket.socket() as second:
        fingerprints = [get_fingerprint(Plant, {"load": each}) for each in (first, first, second)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


SCRIPT = """
import dataclasses, sys
from acritic.user_code.object_hash import ObjectHasher
MASS, seed = sys.argv[1:]
@dataclasses.dataclass
class Config:
    names: frozenset = frozenset("abcdef")
class Env:
    def step(self, seed):
        self.seed = seed
        return MASS, Config()
print(ObjectHasher().hash_value(Env).hex())
"""


def test_hash_is_equal_across_processes_and_covers_globals(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    first, repeated, other = (
        subprocess.check_output([sys.executable, tmp_path / "script.py", *arguments])
        for arguments in ("10", "11", "20")
    )
    assert first == repeated != other
