"""Each instance gets its own copy of the constructor's arguments."""

import functools
import json
import queue
import threading
import types

import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from support.envs import Walk
from support.training import (
    assert_same_run,
    disable_curve_drawing,  # noqa: F401
    train,
)

from acritic.envs.resolution import resolve_env


class ConsumesConfig(Walk):
    def __init__(self, config, read_drift=lambda config: config.pop("drift", 0.0)):
        super().__init__(drift=read_drift(config))
        self.config = config


class PlainObject:
    def __init__(self, **values):
        vars(self).update(values)


def build_instances(*arguments):
    resolved_env = resolve_env(*arguments)
    return [
        env.unwrapped for env in (resolved_env.env, resolved_env.factory(), resolved_env.factory())
    ]


def test_a_constructor_that_modifies_its_arguments_trains_on_the_original_values(tmp_path):
    env_kwargs = {"config": {"drift": 0.1}}
    assert_same_run(
        train(ConsumesConfig, env_kwargs=env_kwargs, out=tmp_path), train(lambda: Walk(drift=0.1))
    )
    stored = json.loads((tmp_path / "run.json").read_text())["env"]["kwargs"]
    assert stored == env_kwargs == {"config": {"drift": 0.1}}


def halve_in_place(array):
    array /= 2
    return array[-1]


@pytest.mark.parametrize(
    ("config", "read_drift"),
    [
        ([0.0, 0.1], list.pop),
        ([0.0] * 100 + [0.1], list.pop),
        ({"lock": threading.Lock(), "wind": {"drift": 0.1}}, lambda c: c["wind"].pop("drift")),
        (np.array([0.2]), halve_in_place),
        (np.full(500_000, 0.2), halve_in_place),
        (types.SimpleNamespace(drift=0.1), lambda c: vars(c).pop("drift")),
        (PlainObject(drifts=[0.1]), lambda c: c.drifts.pop()),
    ],
)
def test_every_instance_gets_the_original_arguments(config, read_drift):
    bound = functools.partial(ConsumesConfig, config, read_drift=read_drift)
    for arguments in [
        (ConsumesConfig, {"config": config, "read_drift": read_drift}),
        (
            EnvSpec("ConsumesConfig-v0", ConsumesConfig),
            {"config": config, "read_drift": read_drift},
        ),
        (bound,),
        (EnvSpec("ConsumesConfig-v0", bound),),
    ]:
        assert [env.drift for env in build_instances(*arguments)] == [0.1] * 3


def test_large_data_that_is_only_read_and_objects_with_an_identity_are_shared():
    prices, frozen, freed = np.zeros(500_000), np.zeros(3), []
    frozen.flags.writeable = False
    handle = type("Handle", (), {"__del__": lambda self: freed.append(1)})()
    shared_values = {"frozen": frozen, "jobs": queue.Queue(), "ports": iter([1]), "handle": handle}
    shared_values |= {"mode": PlainObject(), "log": freed.append}
    built = build_instances(
        ConsumesConfig, {"config": {"drift": 0.1, "prices": prices} | shared_values}
    )
    assert [env.drift for env in built] == [0.1] * 3 and not freed
    assert all(env.config[name] is shared_values[name] for env in built for name in shared_values)
    assert all(env.config["prices"] is prices for env in built[1:])
