"""What a run does with the findings of probing: seeding, evaluation, resuming and closing."""

import json
import random

import numpy as np
import pytest
from gymnasium import wrappers
from support.envs import Levels, Rig
from support.probed_envs import (
    CursorResetBySeed,
    GlobalGenerators,
    HarmlessAttributes,
    HiddenCurriculum,
    HiddenGenerator,
    IteratorResetBySeed,
    LongSequence,
    NativeHandle,
    PrivateGenerator,
    RandomOffset,
    ReseedsEveryReset,
    ScenarioEnv,
    SeededInConstructor,
    SeedOrZero,
    SharedState,
    make_licensed_env,
)
from support.training import (
    RecordingDisplay,
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,  # noqa: F401
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.engines.host import engine as host_engine

SMALL = {"width": 8, "depth": 1, "rollout_steps": 5, "progress": False}


@pytest.mark.parametrize(
    "env", [CursorResetBySeed, IteratorResetBySeed, CursorResetBySeed()], ids=type
)
def test_training_passes_through_a_sequence_that_a_seed_would_restart(env):
    display = RecordingDisplay()
    run = acritic.train("a2c", env, 400, **SMALL | {"progress": display})
    assert np.nanmax(run.metrics["return"]) > 4 * 90
    assert ("so training uses one environment" in display.text) == isinstance(env, type)
    assert acritic.evaluate(run.policy, env, 30).returns.tolist() == list(range(0, 120, 4))


@pytest.mark.parametrize("env", [ScenarioEnv, SeededInConstructor, SeedOrZero, GlobalGenerators])
def test_evaluation_episodes_all_differ(env):
    assert len(set(acritic.evaluate(train(ScenarioEnv).policy, env, 40).returns)) == 40


def test_an_instance_is_seeded_once_and_never_probed():
    instance = Rig()
    run = train(instance, 400, envs=1, eval_every=100)
    assert [episode["seed"] is not None for episode in instance.episodes].count(True) == 1
    assert instance.steps_taken == run.steps + run.extra_steps


@pytest.mark.parametrize("env", [SharedState, RandomOffset])
def test_instances_that_differ_or_interfere_are_replaced_by_one(env, tmp_path):
    stepped, display = [], RecordingDisplay()

    class Counted(env):
        def step(self, action):
            stepped.append(self)
            return super().step(action)

    run = acritic.train("a2c", Counted, 400, out=tmp_path, **SMALL | {"progress": display})
    probe_steps = json.loads((tmp_path / "run.json").read_text())["examination"]["env"]["steps"]
    assert len(set(stepped[probe_steps:])) == 1
    assert len(stepped) == run.steps + run.extra_steps
    assert "so one instance is used for training and evaluation" in display.text
    assert "one instance" in str(acritic.check(env))
    assert resume(tmp_path, Counted, steps=450, progress=display).steps == 450


class LongEpisode(ScenarioEnv):
    def step(self, action):
        return super().step(action)[0], float(self.time), False, self.time == 1500, {}


@pytest.mark.parametrize(("settings", "envs"), [({}, 2), ({"envs": 6}, 6)])
def test_every_environment_completes_two_episodes_unless_envs_is_explicit(settings, envs):
    run = acritic.train("a2c", LongEpisode, 6000, eval_every=0, eval_episodes=1, **SMALL | settings)
    assert run.policy.origin["algorithm"]["settings"]["envs"] == envs
    assert ("saw only the first 1,000 steps" in run.verdict) == bool(settings)


@pytest.mark.parametrize(
    "env",
    [
        PrivateGenerator,
        GlobalGenerators,
        ReseedsEveryReset,
        HiddenGenerator,
        CursorResetBySeed,
        SeededInConstructor,
        HarmlessAttributes,
    ],
)
def test_resuming_is_exact_however_an_environment_keeps_its_randomness(env, tmp_path):
    display = RecordingDisplay()
    train(env, out=tmp_path, callback=create_stop_callback(40))  # as both episodes end
    resume(tmp_path, env, callback=create_stop_callback(90), progress=display)
    assert_same_run(resume(tmp_path, env, progress=display), train(env))
    assert display.warnings == []


def test_a_long_run_restores_its_cursor_by_resetting(tmp_path, monkeypatch):
    monkeypatch.setattr(host_engine, "MAX_REPLAYED_STEPS", 10)
    train(CursorResetBySeed, out=tmp_path, callback=create_stop_callback(90))
    assert_same_run(resume(tmp_path, CursorResetBySeed), train(CursorResetBySeed))


def test_the_global_generators_are_neither_shared_nor_disturbed():
    np.random.seed(5)
    random.seed(5)
    run, expected = (
        train(GlobalGenerators),
        (np.random.RandomState(5).rand(), random.Random(5).random()),
    )
    assert (np.random.rand(), random.random()) == expected
    np.testing.assert_equal(
        run.metrics["return"], train(GlobalGenerators, eval_every=0).metrics["return"]
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callback_reaches_every_training_and_evaluation_instance(workers):
    results = []

    def set_level(report):
        results.append(report.call("set_level", level=report.step))

    run = train(lambda: wrappers.TimeLimit(Levels(), 9), callback=set_level, workers=workers)
    assert results[:2] == [[0] * 4, [4] * 4]
    assert run.metrics["eval_return"][-1] == 4 * run.metrics["step"][-2]


def test_a_resumed_run_restores_its_level_and_the_compiled_engine_rejects_calls(tmp_path):
    def set_level(report, stop=None):
        report.call("set_level", int(report.step >= 40))
        return report.step == stop and report.stop()

    train(Levels, out=tmp_path, callback=lambda report: set_level(report, 90))
    assert_same_run(resume(tmp_path, Levels, callback=set_level), train(Levels, callback=set_level))
    with pytest.raises(AcriticError, match='engine="host"'):
        train("Pendulum-v1", callback=set_level)


@pytest.mark.parametrize("ending", [(True, False), (False, True)])
def test_an_episode_may_end_with_no_observation(ending):
    class NoFinalObservation(ScenarioEnv):
        def step(self, action):
            obs, reward, _, is_over, info = super().step(action)
            return (None, reward, *ending, info) if is_over else (obs, reward, False, False, info)

    assert train(NoFinalObservation).score.lengths.tolist() == [4, 4]


def test_ordered_episodes_are_evaluated_far_into_their_sequence_and_the_score_says_so():
    score = acritic.train("a2c", LongSequence, 5000, **SMALL).score
    assert (score.mean, len(score.returns)) == (2, 1000)
    assert "come in a fixed order" in str(score)


def test_evaluating_one_instance_never_seeds_the_global_generator_of_another():
    class RecordsNoise(GlobalGenerators):
        def sample_noise(self):
            self.seen.append(np.random.normal())
            return self.seen[-1]

    trained, scored = RecordsNoise(), RecordsNoise()
    trained.seen, scored.seen = [], []
    train(trained, 400, envs=1, eval_env=scored, eval_every=40)
    assert len(set(trained.seen)) == len(trained.seen)


def test_a_run_that_began_with_several_environments_resumes_with_them_and_a_warning(tmp_path):
    display = RecordingDisplay()
    train(ScenarioEnv, out=tmp_path, callback=create_stop_callback(40))
    assert resume(tmp_path, RandomOffset, progress=display).steps == 200
    assert "may mislead this run" in display.text


@pytest.mark.parametrize(
    "env", [HiddenCurriculum, NativeHandle, HarmlessAttributes, make_licensed_env(1)[0]]
)
def test_bookkeeping_and_a_single_instance_keep_resuming_exact(env, tmp_path):
    display, settings = RecordingDisplay(), SMALL | {"eval_every": 40, "eval_episodes": 2}
    acritic.train("a2c", env, 200, out=tmp_path, callback=create_stop_callback(80), **settings)
    resume(tmp_path, env, callback=create_stop_callback(125), progress=display)
    resumed = resume(tmp_path, env, progress=display)
    assert_same_run(resumed, acritic.train("a2c", env, 200, **settings))
    assert display.warnings == []


def test_a_curriculum_beyond_probing_is_reached_and_scored_at_its_last_level():
    run = acritic.train("a2c", HiddenCurriculum, 1000, env_kwargs={"threshold": 900}, **SMALL)
    assert np.nanmax(run.metrics["return"]) == run.score.mean == 400


@pytest.mark.parametrize(("settings", "expected"), [({}, 3), ({"envs": 4}, 4)])
def test_a_run_trains_with_four_licence_seats_and_returns_them(settings, expected):
    env, open_envs = make_licensed_env(4)
    run = acritic.train("a2c", env, 240, **SMALL | settings)
    assert run.policy.origin["algorithm"]["settings"]["envs"] == expected
    assert len(run.score.returns) == 10
    assert open_envs == []
