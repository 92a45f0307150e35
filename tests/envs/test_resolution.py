"""Every way of naming an environment, and how a stored run finds it again."""

import copy
import dataclasses
import functools
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import WrapperSpec
from support.envs import Counter, Walk
from support.training import (
    RecordingDisplay,
    assert_same_run,
    disable_curve_drawing,  # noqa: F401
    evaluate_on_run_seeds,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.envs.resolution import resolve_env
from acritic.spaces.codec import CodecOptions


@pytest.fixture(scope="module")
def drifting_run():
    return train(functools.partial(Walk, drift=0.1))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the user's file, which imports its neighbour."""
    (tmp_path / "my_parts.py").write_text("from support.envs import Walk")
    (tmp_path / "my_sim.py").write_text(
        "import gymnasium\n"
        "from my_parts import Walk\n"
        "make = lambda drift: Walk(drift=drift)\n"
        "rig = Walk()\n"
        "gymnasium.register('MyWalk-v0', Walk)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    gymnasium.registry.pop("MyWalk-v0", None)
    sys.modules.pop("my_sim", None)


@pytest.mark.parametrize(
    "env",
    [
        Walk,
        lambda drift: Walk(drift=drift),
        "my_sim.py:Walk",
        "my_sim.py:make",
        "my_sim:MyWalk-v0",
        "my_sim:Walk",
    ],
)
def test_every_way_of_naming_an_environment_gives_the_same_run(env, project, drifting_run):
    assert_same_run(train(env, env_kwargs={"drift": 0.1}), drifting_run)


def test_env_kwargs_change_the_run(drifting_run):
    assert not has_same_weights(drifting_run.policy, train().policy)


def test_a_resolved_env_and_its_codec_are_immutable():
    resolved_env = resolve_env(Walk)
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved_env.codec = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved_env.codec.options = None
    derived = resolved_env.with_codec_options(CodecOptions(history=2))
    assert (resolved_env.codec.options.history, derived.codec.options.history) == (0, 2)
    assert derived.pool is resolved_env.pool


@pytest.mark.parametrize(("origins", "keeps_key"), [(None, True), ([0, 0, 1.0], False)])
def test_a_stored_codec_that_encodes_differently_gets_a_new_compilation_key(origins, keeps_key):
    resolved_env = resolve_env("Pendulum-v1")
    codec = resolved_env.codec.with_options(origins=origins, history=1)
    derived = resolved_env.with_stored_codec(codec, "The policy")
    assert derived.codec is codec
    assert (derived.compilation_key == resolved_env.compilation_key) == keeps_key


def test_an_instance_can_be_named_in_a_file(project):
    assert_same_run(train("my_sim.py:rig", envs=1), train(Walk()))


def test_an_environment_need_not_derive_from_gymnasiums():
    class Bare:
        def __init__(self):
            inner = Walk(drift=0.1)
            self.observation_space, self.action_space = inner.observation_space, inner.action_space
            self.reset, self.step = inner.reset, inner.step

    assert_same_run(train(Bare), train(Walk, env_kwargs={"drift": 0.1}))


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Pendulum-v0", None, "Did you mean 'Pendulum-v1'"),
        ("cartpole", None, "Did you mean 'CartPole-v"),
        ("my_sim.py", None, "my_sim.py:Name"),
        ("my_sim.py:Wlak", None, "Did you mean 'Walk'"),
        ("missing.py:Walk", None, "no file missing.py"),
        ("missing_module:Walk-v0", None, "no module 'missing_module'"),
        ("Pendulum-v1", {"gravity": 9}, "unexpected keyword argument 'gravity'"),
        (Walk, {"speed": 1}, "unexpected keyword argument 'speed'"),
        (Walk(), {"drift": 1}, "already built"),
        (lambda: None, None, "returned None"),
        (gymnasium.Env, None, "has no observation_space"),
        (42, None, "42 is not an environment"),
    ],
)
def test_an_invalid_name_gets_an_error_that_says_what_to_do(env, kwargs, message, project):
    with pytest.raises(AcriticError, match=message):
        train(env, env_kwargs=kwargs, out="run")
    assert not Path("run").exists()


def test_evaluating_in_the_same_environment_keeps_its_kwargs():
    run = train(Walk, env_kwargs={"drift": 0.1})
    assert evaluate_on_run_seeds(run.policy).mean == run.score.mean
    assert evaluate_on_run_seeds(run.policy, env_kwargs={}).mean != run.score.mean


def test_a_policy_rejects_an_environment_with_other_spaces(drifting_run):
    with pytest.raises(AcriticError, match=r"policy observes Box.*\(2,\).*has Box.*\(1,\)"):
        acritic.evaluate(drifting_run.policy, Counter)
    with pytest.raises(AcriticError, match=r"policy acts in Box.*has Discrete"):
        acritic.evaluate(drifting_run.policy, Walk(discrete=True))


def modify_pendulum_spec(**changes):
    return dataclasses.replace(gymnasium.spec("Pendulum-v1"), **changes)


@pytest.mark.parametrize("registered", [False, True])
def test_a_changed_spec_is_trained_resumed_and_evaluated(registered, tmp_path, monkeypatch):
    spec, same = (
        modify_pendulum_spec(max_episode_steps=7, kwargs={"g": 2}),
        {"max_episode_steps": 7, "g": 2},
    )
    with monkeypatch.context() as patch:
        if registered:
            patch.setitem(gymnasium.registry, spec.id, spec)
        run = train(spec.id if registered else spec, out=tmp_path)
    assert_same_run(run, train(spec.id, env_kwargs=same))
    assert acritic.evaluate(tmp_path, episodes=2).lengths.tolist() == [7, 7]
    assert resume(tmp_path, None, steps=300).score.lengths.tolist() == [7, 7]
    display, longer = RecordingDisplay(), modify_pendulum_spec(max_episode_steps=9)
    assert resume(tmp_path, longer, steps=400, progress=display).score.lengths.tolist() == [9, 9]
    assert any("goes on with" in warning for warning in display.warnings)


@pytest.mark.parametrize("registered", [False, True])
def test_a_spec_that_its_id_cannot_rebuild_must_be_named_again(registered, tmp_path, monkeypatch):
    clip = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": 1})
    spec = modify_pendulum_spec(additional_wrappers=(clip,))
    with monkeypatch.context() as patch:
        if registered:
            patch.setitem(gymnasium.registry, spec.id, spec)
        assert train(spec.id if registered else spec, out=tmp_path).score.mean == 200
        assert acritic.evaluate(tmp_path, None if registered else spec, 2).mean == 200
    for call in (acritic.evaluate, acritic.resume):
        with pytest.raises(AcriticError, match=r"'Pendulum-v1 \(changed\)'.*Name it again"):
            call(tmp_path)


def test_only_an_unchanged_spec_runs_on_the_compiled_engine():
    assert resolve_env(copy.deepcopy(gymnasium.make("Pendulum-v1").spec)).has_jax_port
    assert not resolve_env(modify_pendulum_spec(entry_point=Walk)).has_jax_port
    corridor = gymnasium.spec("acritic/ShortCorridor-v0")
    resolved_env = resolve_env(dataclasses.replace(corridor, max_episode_steps=3))
    assert (resolved_env.jax_env, resolved_env.max_episode_steps) == (None, 3)
