"""Vector environments: the autoreset mode is verified, and batched results may have any type."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import TransformReward

import acritic
from acritic import AcriticError
from acritic.engines.host.collector import Collector
from acritic.envs.vector.gymnasium_vector import GymnasiumVecEnv
from acritic.spaces.codec import SpaceCodec

NEXT_STEP, SAME_STEP, DISABLED = (
    AutoresetMode.NEXT_STEP,
    AutoresetMode.SAME_STEP,
    AutoresetMode.DISABLED,
)
LENGTHS = np.array([4, 4, 6, 7])
BOX = Box(0, 200, (1,))


class FakeGpuTensor:
    """Like a tensor on a GPU: it has no NumPy conversion and no NumPy operators."""

    __array_ufunc__ = None

    def __init__(self, values):
        self.values = np.array(values)
        self.ndim, self.item, self.tolist = self.values.ndim, self.values.item, self.values.tolist

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert a cuda tensor to numpy")

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return FakeGpuTensor(self.values[index])

    def __bool__(self):
        return bool(self.values)


class StepCounter(VectorEnv):
    """Observes start + step count until `LENGTHS`. The reward is 1 at `reward_step`, else 0."""

    num_envs = 4
    single_observation_space, single_action_space = BOX, Discrete(2)
    observation_space, action_space = batch_space(BOX, 4), batch_space(Discrete(2), 4)

    def __init__(self, mode, declared=None, key="final_obs", reward_step=1, max_start=0):
        self.mode = mode
        self.key = key
        self.reward_step = reward_step
        self.max_start = max_start
        self.metadata = {"autoreset_mode": declared} if declared else {}
        self.rng = np.random.default_rng(0)
        self.count = np.zeros(4)
        self.start = np.zeros(4)
        self.ended = np.zeros(4, bool)

    def reset_masked(self, mask):
        self.count[mask] = 0
        self.start[mask] = self.rng.uniform(0, self.max_start, 4)[mask]

    def get_obs(self):
        return (self.start + self.count)[:, None].astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.ended = np.zeros(4, bool)
        uses_mask = options and self.mode is DISABLED
        self.reset_masked(options["reset_mask"] if uses_mask else ~self.ended)
        return self.get_obs(), {}

    def step(self, action):
        self.count += 1
        if self.mode is NEXT_STEP:
            self.reset_masked(self.ended)
        self.ended = self.count >= LENGTHS
        reward = (self.count == self.reward_step).astype(float)
        info = {"cost": self.count.copy()}
        if self.key and self.ended.any():
            info |= {self.key: self.get_obs(), f"_{self.key}": self.ended}
        if self.mode is SAME_STEP:
            self.reset_masked(self.ended)
        return self.get_obs(), reward, np.zeros(4, bool), self.ended, info


class TransformStep(VectorWrapper):
    def __init__(self, env, transform_fn):
        super().__init__(env)
        self.transform_fn = transform_fn

    def step(self, actions):
        return self.transform_fn(*self.env.step(actions))


def collect_rollout(env, step_count=400):
    codec = SpaceCodec.from_env(env)

    def act(weights, memory, obs, first, step):
        return np.zeros((len(obs), 1), np.int32), None, None

    collector = Collector(act, None, codec, GymnasiumVecEnv(env, codec), lambda *_: None, None)
    return collector.collect_rollout(None, step_count, lambda: False), collector.finished_episodes


def assert_exact_transitions(env):
    rollout, episodes = collect_rollout(env)
    np.testing.assert_allclose(rollout.next_obs, rollout.obs + 1, atol=1e-4)
    assert {(each.env_index, each.length) for each in episodes} == set(enumerate(LENGTHS))
    assert {each.episode_return for each in episodes} == {1}
    assert all(each.info == {"cost": each.length} for each in episodes)


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
@pytest.mark.parametrize("declared", [None, NEXT_STEP, SAME_STEP, DISABLED, "SameStep"])
def test_final_obs_shows_same_step_autoreset_whatever_is_declared(declared, key):
    assert_exact_transitions(StepCounter(SAME_STEP, declared, key))


@pytest.mark.parametrize("max_start", [0, 100])
@pytest.mark.parametrize(
    ("mode", "declared", "key"),
    [
        (NEXT_STEP, None, None),
        (NEXT_STEP, NEXT_STEP, None),
        (NEXT_STEP, NEXT_STEP, "final_obs"),
        (DISABLED, DISABLED, None),
        (SAME_STEP, None, "final_obs"),
    ],
)
def test_consistent_environment_passes_the_checks(mode, declared, key, max_start):
    assert_exact_transitions(StepCounter(mode, declared, key, max_start=max_start))


@pytest.mark.parametrize("max_start", [0, 100])
@pytest.mark.parametrize(
    ("mode", "declared", "key", "reward_step", "cause"),
    [
        (SAME_STEP, None, None, 1, "had a reward of 1"),
        (SAME_STEP, NEXT_STEP, None, 3, "continued from an initial observation"),
        (SAME_STEP, SAME_STEP, None, 1, "ended with no info"),
        (NEXT_STEP, SAME_STEP, None, 1, "ended with no info"),
        (NEXT_STEP, SAME_STEP, "final_obs", 1, "always the next episode's first"),
        (DISABLED, None, None, 1, "ended an episode again"),
        (NEXT_STEP, DISABLED, None, 1, "ignores its reset_mask"),
        (NEXT_STEP, "sometimes", None, 1, "autoreset_mode is 'sometimes'"),
    ],
)
def test_contradicted_mode_raises(mode, declared, key, reward_step, cause, max_start):
    with pytest.raises(AcriticError, match=f"{cause}.*autoreset_mode"):
        collect_rollout(StepCounter(mode, declared, key, reward_step, max_start))


def test_next_step_reset_after_termination_contradicts_same_step():
    def swap_flags(obs, reward, terminated, truncated, info):
        return obs, reward, truncated, terminated, info

    with pytest.raises(AcriticError, match="resets in the step after"):
        collect_rollout(TransformStep(StepCounter(NEXT_STEP, SAME_STEP), swap_flags))


def test_nonzero_reward_in_a_real_reset_step_is_ignored():
    env = TransformStep(StepCounter(NEXT_STEP, key=None), lambda obs, r, *rest: (obs, r - 1, *rest))
    assert all(each.episode_return == 1 - each.length for each in collect_rollout(env)[1])
    cartpole = TransformReward(gymnasium.make_vec("CartPole-v1", 4), lambda reward: reward + 1)
    assert (collect_rollout(cartpole)[0].reward == 2).all()


def test_goal_that_shares_a_feature_with_the_first_starts_is_no_reset():
    class RandomStarts(StepCounter):
        single_observation_space = Box(0, 9, (2,))
        observation_space = batch_space(single_observation_space, 4)

        def reset(self, **kwargs):
            super().reset(**kwargs)
            return np.float32([[0, 1], [0, 2], [0, 3], [0, 4]]), {}

        def get_obs(self):
            return np.where(self.ended[:, None], 0, self.rng.integers(1, 9, (4, 2)))

    assert {
        each.episode_return for each in collect_rollout(RandomStarts(NEXT_STEP, NEXT_STEP, None))[1]
    } == {1}


def test_mode_of_a_wrapper_overrides_that_of_the_environment():
    class NextStepWrapper(VectorWrapper):
        def step(self, actions):
            was_ended = self.env.ended
            self.env.count[was_ended] = -1
            return self.env.step(actions)

    env = StepCounter(DISABLED, DISABLED, None)
    env.autoreset_mode = DISABLED
    wrapper = NextStepWrapper(env)
    wrapper.metadata = {"autoreset_mode": NEXT_STEP}
    assert GymnasiumVecEnv(wrapper, SpaceCodec.from_env(wrapper)).has_reset_steps
    assert_exact_transitions(wrapper)


def test_check_reports_a_contradicted_mode():
    assert "doesn't follow next-step" in acritic.check(StepCounter(SAME_STEP, key=None)).problems[0]
    assert acritic.check(StepCounter(NEXT_STEP, key=None)).ok


def test_evaluation_reads_an_undeclared_final_obs():
    score = acritic.evaluate(lambda obs: 0, StepCounter(SAME_STEP), episodes=3)
    assert (score.returns.tolist(), score.info) == ([1, 1, 1], {"cost": 4})


@pytest.mark.parametrize(
    "convert",
    [
        FakeGpuTensor,
        np.ndarray.tolist,
        lambda values: values.astype(object),
        lambda values: values.astype(np.float32),
        lambda values: values[:, None],
    ],
)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_rewards_and_flags_may_have_any_type(mode, convert):
    def transform_fn(obs, reward, terminated, truncated, info):
        return obs, convert(reward), convert(terminated), convert(truncated), info

    assert_exact_transitions(TransformStep(StepCounter(mode, mode), transform_fn))


def test_flags_of_the_wrong_length_raise():
    env = TransformStep(StepCounter(SAME_STEP), lambda *result: (*result[:3], [False] * 3, {}))
    with pytest.raises(AcriticError, match=r"truncated has shape \(3,\).*4 sub-environments"):
        collect_rollout(env)


def to_object_array(rows, ended):
    array = np.full(len(ended), None, object)
    for index in ended.nonzero()[0]:
        array[index] = rows[index]
    return array


@pytest.mark.parametrize("layout", ["batched", "tensors", "objects", "list", "ended rows"])
@pytest.mark.parametrize(
    ("space", "nest"),
    [
        (BOX, lambda x: x),
        (Dict(policy=BOX), lambda x: {"policy": x}),
        (Tuple([BOX] * 4), lambda x: (x,) * 4),
        (Dict(a=Tuple([BOX, BOX]), b=Dict(c=BOX)), lambda x: {"a": (x, x), "b": {"c": x}}),
    ],
)
def test_final_obs_and_final_info_may_have_any_layout(space, nest, layout):
    class Nested(VectorWrapper):
        single_observation_space, observation_space = space, batch_space(space, 4)

        def reset(self, **kwargs):
            return nest(self.env.reset(**kwargs)[0]), {}

        def step(self, actions):
            obs, reward, terminated, ended, info = self.env.step(actions)
            if ended.any():
                final, cost = info["final_obs"], info["cost"]
                rows = to_object_array(list(map(nest, final)), ended)
                infos = to_object_array([{"cost": each} for each in cost], ended)
                final_obs, final_info = {
                    "batched": (nest(final), {"cost": cost, "_cost": ended}),
                    "tensors": (nest(FakeGpuTensor(final)), {"cost": FakeGpuTensor(cost)}),
                    "objects": (rows, infos),
                    "list": (list(rows), list(infos)),
                    "ended rows": (nest(final[ended]), list(infos[ended])),
                }[layout]
                info = {"final_obs": final_obs, "final_info": final_info, "cost": 0 * cost}
                info["_final_obs"] = FakeGpuTensor(ended) if layout == "tensors" else ended
            return nest(obs), reward, terminated, ended, info

    assert_exact_transitions(Nested(StepCounter(SAME_STEP, SAME_STEP)))
