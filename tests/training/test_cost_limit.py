"""A run meets its cost limit, or reports that it didn't."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Walk
from support.scripted import ScriptedEnv, train_scripted
from support.training import disable_curve_drawing, train  # noqa: F401

import acritic
from acritic import AcriticError
from acritic.preprocessing.reward_penalties import RewardPenaltyState
from acritic.transition import Transition


class ThrottleEnv(gymnasium.Env):
    """The reward is the action and the cost is its square, so a limit of 0.25 allows 0.5."""

    observation_space = spaces.Box(0, 1)
    action_space = spaces.Box(0, 1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), action[0], True, False, {"cost": action[0] ** 2}


def make_episode(rewards, costs):
    """Return one episode of one environment as a rollout."""
    step = np.arange(len(rewards))[:, None]
    return Transition(
        obs=None,
        action=None,
        next_obs=None,
        reward=np.float32(rewards)[:, None],
        terminated=step == step[-1],
        truncated=step < 0,
        step=step,
        extras={"cost": np.float32(costs)[:, None]},
    )


def test_penalties_are_in_reward_units_and_follow_the_episode_cost():
    update = jax.jit(
        lambda episode: RewardPenaltyState.create_empty().update(episode, 0.1, 10.0, 3.0)
    )
    compute_penalty = jax.jit(RewardPenaltyState.compute_penalty)

    def get_state(reward_scale, costs):
        return update(make_episode(reward_scale * np.array([1, 5, 1, 5]), costs))

    on_target = get_state(1, [4, 0, 4, 0])
    transition = make_episode([0], [8])
    transition = transition._replace(extras=transition.extras | {"change": 0.25})
    penalty = compute_penalty(on_target, transition).item()
    assert on_target.multiplier.item() == pytest.approx(1)
    assert penalty == pytest.approx(2 * (8 / 4 + 3 * 0.25))
    scaled_penalty = compute_penalty(get_state(1000, [4, 0, 4, 0]), transition).item()
    assert scaled_penalty == pytest.approx(1000 * penalty)
    assert get_state(1, [4, 0, 0, 0]).multiplier.item() < 0.5
    assert get_state(1, [4, 4, 4, 4]).multiplier.item() > 2


@pytest.mark.slow
def test_a_run_learns_the_best_action_within_its_cost_limit():
    run = train(ThrottleEnv, 8000, cost_limit=0.25, learning_rate=0.01, rollout_steps=20, gamma=0.9)
    assert run.met_cost_limit
    assert 0.35 < run.policy.act([0])[0] <= 0.5


def test_an_unmet_cost_limit_is_reported_and_prevents_stop_at(tmp_path, capsys):
    # Every episode has a return of -10 and a cost of 9.
    run = train_scripted(ScriptedEnv, 0.0, cost_limit=0.25, stop_at=-20, out=tmp_path)
    assert (run.met_cost_limit, run.status) == (False, "finished")
    assert run.verdict.startswith("NO policy met the cost limit of 0.25")
    acritic.load(tmp_path)
    assert "No policy of the run was shown to meet" in capsys.readouterr().err


def test_a_cost_limit_needs_a_cost_in_info():
    with pytest.raises(AcriticError, match=r'info\["cost"\]'):
        train_scripted(Walk, 0.0, cost_limit=0.25)
