"""The statistics of an evaluation: returns, ranges, sparse keys of `info`, and action changes."""

import operator

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Walk
from support.policies import make_random_policy
from support.training import disable_curve_drawing, train  # noqa: F401

import acritic
from acritic.policy.evaluation.accumulator import (
    EvaluationSteps,
    accumulate_steps,
    create_totals,
    summarise_rounds,
)
from acritic.policy.evaluation.result import Evaluation
from acritic.runs.metrics import read_metrics_csv
from acritic.spaces.codec import SpaceCodec

UNIT_BOX = spaces.Box(-1, 1, (1,))
OBSERVATION_BOX = Walk().observation_space  # so that compiled functions are shared with other tests


class SparseInfoEnv(gymnasium.Env):
    """The reward is 1 on success. Some failures omit `is_success`, and all omit `fuel`."""

    observation_space = OBSERVATION_BOX
    action_space = UNIT_BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        infos = [{"is_success": True, "fuel": 7.0}, {"is_success": False}, {}]
        index = self.np_random.integers(3)
        return np.zeros(2, np.float32), float(index == 0), True, False, infos[index]


class SparseInfoJaxEnv(acritic.JaxEnv):
    """The same, with NaN for an omitted key. `cost` is omitted on the first of two steps."""

    observation_space = OBSERVATION_BOX
    action_space = UNIT_BOX
    max_steps = 2

    def reset(self, key):
        return jnp.int32(0), jnp.zeros(2)

    def step(self, state, action, key):
        index = jnp.where(state == 1, jax.random.randint(key, (), 0, 3), 2)
        info = {
            "is_success": jnp.array([1, 0, np.nan])[index],
            "fuel": jnp.array([7, np.nan, np.nan])[index],
            "cost": jnp.where(state == 1, 1, np.nan),
        }
        return state + 1, jnp.zeros(2), 1.0 * (index == 0), state == 1, info


@pytest.mark.parametrize("env", [SparseInfoEnv, SparseInfoJaxEnv])
def test_flag_is_averaged_over_all_episodes_and_other_keys_report_their_count(env):
    score = acritic.evaluate(make_random_policy("a2c", OBSERVATION_BOX, UNIT_BOX), env, 60)
    success_count = int(score.returns.sum())
    assert 0 < success_count < 40
    assert score.info["is_success"] == pytest.approx(success_count / 60)
    assert (score.info["fuel"], score.info_count) == (7, {"fuel": success_count})
    assert score.costs is None
    assert f"the {success_count} episodes that gave it" in str(score)
    assert Evaluation.from_dict(score.to_dict()).info_count == score.info_count


@pytest.mark.parametrize("env", [SparseInfoEnv, SparseInfoJaxEnv])
def test_metrics_have_the_true_success_rate(env, tmp_path):
    train(env, 1600, out=tmp_path / "run", eval_episodes=30)
    rows = read_metrics_csv(tmp_path / "run/metrics.csv")
    for row in rows:
        assert row.get("info_is_success", 0) == pytest.approx(row["return"])
        assert row.get("count_fuel", 0) == pytest.approx(row["return"] * row["episodes"])
        assert row.get("info_fuel", 7) == 7
    assert rows[-1]["eval_info_is_success"] == pytest.approx(rows[-1]["eval_return"])
    assert rows[-1]["eval_count_fuel"] == pytest.approx(30 * rows[-1]["eval_return"])


def test_is_success_is_kept_beyond_the_limit_on_keys():
    class VerboseEnv(SparseInfoEnv):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {f"key_{index}": 2 for index in range(150)} | info

    score = acritic.evaluate(lambda obs: [0], VerboseEnv(), 30)
    assert score.info["is_success"] == score.info_sum["is_success"] == pytest.approx(score.mean)
    assert len(score.info) == 101


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (spaces.Discrete(9), [0, 8], None),
        (spaces.Box(-np.inf, np.inf, (1,)), [[0], [8]], None),
        (spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 8)]), [(0, [1]), (8, [3])], 0.25),
    ],
)
def test_only_bounded_continuous_actions_have_a_mean_change(space, actions, expected):
    class TwoStepEnv(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(2), space

        def reset(self, *, seed=None, options=None):
            self.step_count = 0
            return 0, {}

        def step(self, action):
            self.step_count += 1
            return 1, 0.0, self.step_count == 2, False, {}

    score = acritic.evaluate(actions.__getitem__, TwoStepEnv(), 1, baseline=actions.__getitem__)
    assert score.action_change == expected
    assert ("chang" in str(score)) == (expected is not None)


def test_compiled_evaluation_of_discrete_actions_has_no_mean_change():
    class DiscreteJaxEnv(SparseInfoJaxEnv):
        action_space = spaces.Discrete(3)

    policy = make_random_policy("a2c", OBSERVATION_BOX, DiscreteJaxEnv.action_space)
    assert acritic.evaluate(policy, DiscreteJaxEnv, 2).action_change is None


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_totals_are_exact_however_the_steps_are_batched(batch_size):
    # Episode 0 terminates in its second step, and episode 1 is cut after three. 99 is padding.
    steps = EvaluationSteps(
        is_active=np.array([[True, True], [True, True], [False, True]]),
        components=np.float32([[0, 1], [2, -3], [99, 4]])[..., None],
        action=np.float32([[0, -1], [0.5, 1], [99, 0]])[..., None],
        reward=np.array([[1.0, 2], [-10, 3], [99, 4]]),
        terminated=np.array([[False, False], [True, False], [True, False]]),
        truncated=np.zeros((3, 2), bool),
        info={
            "cost": np.array([[1.0, 0], [2, 0], [99, 5]]),
            "fuel": np.array([[8, 6], [7, np.inf], [99, np.nan]]),
        },
    )
    spec = SpaceCodec(UNIT_BOX, UNIT_BOX).build_spec()
    totals = create_totals(spec, 2, np.float64)
    for batch_indices in np.split(np.arange(3), range(batch_size, 3, batch_size)):
        batch = jax.tree.map(operator.itemgetter(batch_indices), steps)
        totals = accumulate_steps(totals, batch, spec)
    score = summarise_rounds([totals], spec, False, lambda bounds: bounds.ravel().tolist())

    assert (score.returns.tolist(), score.lengths.tolist()) == ([-9, 9], [2, 3])
    assert (score.terminated, score.cut) == (0.5, 1)
    assert score.costs.tolist() == [3, 5]
    assert (score.info, score.info_count) == ({"cost": 3.5, "fuel": 7}, {"fuel": 1})
    assert score.info_sum == {"cost": 4, "fuel": 10.5}
    assert score.info_max == {"cost": 5, "fuel": 8}
    assert score.action_change == pytest.approx((0.25 + 1 + 0.5) / 3)
    assert score.ignored == [-3, 4]
    assert score.extremes.mean_final_reward == -10
    assert score.extremes.reward_range.tolist() == [1, 4]
    assert score.extremes.action_range.tolist() == [[-1], [1]]
