"""How probing classifies the instances of an environment. No test here trains."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from support import probed_envs as envs
from support.envs import Walk
from support.probed_envs import ScenarioEnv, make_licensed_env
from support.probing import prepare_ppo_run, probe_properties

import acritic
from acritic import AcriticError


def list_cases(relation, *env_list, seeding="once"):
    return [
        pytest.param(env, relation, seeding, id=getattr(env, "__name__", str(env)[:20]))
        for env in env_list
    ]


@pytest.mark.parametrize(
    ("env", "relation", "seeding"),
    [
        *list_cases(
            "independent",
            ScenarioEnv,
            Walk,
            envs.PrivateGenerator,
            envs.GlobalGenerators,
            envs.HiddenGenerator,
        ),
        *list_cases("independent", envs.CopiedModuleVariable, envs.GoalFromOptions, envs.DeepCopy),
        *list_cases(
            "independent",
            envs.NativeHandle,
            lambda: wrappers.RecordEpisodeStatistics(ScenarioEnv()),
        ),
        *list_cases(
            "independent", "FrozenLake-v1", "Blackjack-v1", "Hopper-v5", "BipedalWalker-v3"
        ),
        *list_cases(
            "independent", envs.ReseedsEveryReset, envs.SeedOrZero, envs.NeedsSeed, seeding="each"
        ),
        *list_cases("stateful", envs.HiddenCurriculum, envs.CountsEndings, envs.RunningMaximum),
        *list_cases("stateful", envs.SuccessCurriculum, envs.LastAction, envs.AliasedStart),
        *list_cases(
            "unverified",
            envs.UnseededNoise,
            envs.NoisySharedState,
            envs.UnseededModuleGenerator,
            envs.CachedQueue,
        ),
        *list_cases("unverified", envs.ShallowCopy),
        *list_cases(
            "sequential", envs.CursorResetBySeed, envs.IteratorResetBySeed, envs.SeededInConstructor
        ),
        *list_cases("sequential", envs.LongSequence, envs.DateCursor, envs.SlottedCursor),
        *list_cases(
            "heterogeneous", envs.RandomOffset, envs.HiddenGoal, envs.RareOffset, envs.LazyOffset
        ),
        *list_cases("heterogeneous", envs.HarmlessAttributes),
        *list_cases("nonstationary", envs.MinMaxWrapper),
        *list_cases("shared", envs.SharedState, envs.LateSharedState, make_licensed_env(1)[0]),
        *list_cases("shared", envs.ModuleVariable, envs.ClassVariable),
        *list_cases("shared", functools.partial(envs.SharedArray, np.zeros(2**18))),
    ],
)
def test_relation_and_seeding(env, relation, seeding):
    properties = probe_properties(env)
    assert (properties.instance_relation, properties.seeding) == (relation, seeding), (
        properties.reason
    )
    assert (properties.choose_env_count(8, 1, 10**6) == 8) == (relation == "independent")


@pytest.mark.parametrize("env", [envs.Curriculum, envs.ListCurriculum, envs.HiddenCurriculum])
def test_a_curriculum_gets_one_environment_and_a_message_with_the_evidence_and_the_flag(env):
    prepared = prepare_ppo_run(env)
    [line] = prepared.env.properties.list_findings()
    assert prepared.algorithm.envs == 1
    assert "--envs" in line
    assert env.__name__ in line


def test_a_constructor_that_modifies_shared_data_is_rejected():
    class Rescaling(ScenarioEnv):
        prices = np.ones(3)

        def __init__(self):
            self.prices *= 2

        def sample_scenario(self, seed):
            return self.prices[0]

    with pytest.raises(AcriticError, match=r"modifies Rescaling\.prices"):
        probe_properties(Rescaling)


@pytest.mark.parametrize(("count", "marks_done"), [(20, False), (6, True)])
def test_shuffled_records_are_shared_only_if_steps_write_to_them(count, marks_done):
    records = [{"size": size, "done": False} for size in range(count)]

    class Jobs(ScenarioEnv):
        def sample_scenario(self, seed):
            self.jobs = [record.update(done=False) or record for record in records]
            self.np_random.shuffle(self.jobs)
            return 0

        def step(self, action):
            job = min(self.jobs, key=lambda job: job["done"])
            self.scenario, job["done"] = job["size"], marks_done
            return super().step(action)

    assert probe_properties(Jobs).instance_relation == ("shared" if marks_done else "independent")


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (
            lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(ScenarioEnv()), 9),
            "NormalizeObs",
        ),
        (wrappers.NormalizeReward(ScenarioEnv()), "NormalizeReward"),
        (
            wrappers.vector.NormalizeReward(gymnasium.vector.SyncVectorEnv([ScenarioEnv])),
            "NormalizeRew",
        ),
        (lambda: envs.RunningMeanWrapper(ScenarioEnv()), "RunningMeanWrapper.mean"),
    ],
)
def test_running_statistics_in_a_wrapper_are_rejected_by_name(env, name):
    with pytest.raises(AcriticError, match=f"{name}.* rescales by running statistics"):
        prepare_ppo_run(env)
    assert not acritic.check(env).ok


@pytest.mark.parametrize(
    "env", [envs.NativeHandle, envs.RandomOffset, envs.Curriculum, envs.UnseededNoise]
)
def test_explicit_envs_and_workers_are_kept(env):
    assert prepare_ppo_run(env, steps=2000, envs=4).algorithm.envs == 4
    prepared = prepare_ppo_run(env, steps=2000, workers=2)
    assert prepared.options.workers == 2 <= prepared.algorithm.envs


def test_explicit_envs_is_rejected_where_instances_corrupt_each_other():
    with pytest.raises(
        AcriticError, match="envs=4 can't be used: Stepping one SharedState changes"
    ):
        prepare_ppo_run(envs.SharedState, envs=4)
