"""`Agent`, which learns inside the user's own loop."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from support.training import has_same_weights

import acritic
from acritic import AcriticError
from acritic.engines.host.learner import HostLearner

SMALL_SAC = acritic.SAC(width=8, depth=1, batch_size=8, warmup=20, collect_steps=7)
SPACES = Box(-np.inf, np.inf, (2,)), Box(0, 10)


def create_agent(env, **kwargs):
    return acritic.Agent(SMALL_SAC, env.observation_space, env.action_space, steps=100, **kwargs)


def run_steps(agent, env, obs, step_count):
    """Return the last observation and all actions of `step_count` steps that start from `obs`."""
    actions = []
    for _ in range(step_count):
        actions.append(agent.act(obs))
        assert actions[-1] in env.action_space
        obs, reward, terminated, truncated, _ = env.step(actions[-1])
        agent.observe(obs, reward, terminated, truncated)
        if terminated or truncated:
            obs, _ = env.reset()
    return obs, actions


def test_a_saved_and_loaded_agent_continues_exactly(tmp_path):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=25)
    reference_agent = create_agent(env)
    initial_policy = reference_agent.policy
    _, expected_actions = run_steps(reference_agent, env, env.reset(seed=0)[0], 130)

    agent = create_agent(env)
    obs, _ = env.reset(seed=0)
    actions = []
    for step_count in (10, 43, 77):
        obs, new_actions = run_steps(agent, env, obs, step_count)
        actions += new_actions
        agent.save(tmp_path / "agent")
        agent = acritic.Agent.load(tmp_path / "agent")
    assert agent.steps == 130
    np.testing.assert_array_equal(actions, expected_actions)
    saved_policy = acritic.load(tmp_path / "agent" / "policy.safetensors")
    assert has_same_weights(saved_policy, reference_agent.policy)
    assert saved_policy.act(obs) != initial_policy.act(obs)


def test_invalid_calls_are_rejected_and_lose_nothing(tmp_path):
    env = gymnasium.make("Pendulum-v1")
    agent = create_agent(env)
    obs, _ = env.reset(seed=0)
    with pytest.raises(AcriticError, match="call act before"):
        agent.observe(obs, 0, False, False)
    agent.act(obs)
    with pytest.raises(AcriticError, match="reward is nan"):
        agent.observe(obs, np.nan, False, False)
    agent.observe(obs, 0, False, False)

    agent.save(tmp_path)
    with pytest.raises(AcriticError, match="never overwritten"):
        create_agent(env).save(tmp_path)
    other_agent = acritic.Agent.load(tmp_path)
    run_steps(other_agent, env, obs, 3)
    other_agent.save(tmp_path)
    with pytest.raises(AcriticError, match="Another agent"):
        agent.save(tmp_path)
    assert acritic.Agent.load(tmp_path).steps == 4


def test_a_background_agent_acts_while_learning_is_blocked_and_loses_no_step(monkeypatch, tmp_path):
    agent = create_agent(gymnasium.make("Pendulum-v1"), background=True)
    unblocked = threading.Event()
    learn = HostLearner._run_learn_function
    monkeypatch.setattr(
        HostLearner, "_run_learn_function", lambda *args: unblocked.wait(30) and learn(*args)
    )
    for step in range(140):
        obs = np.float32([step, 0, 0])
        agent.act(obs)
        agent.observe(obs + 1, step % 3, False, False)
    unblocked.set()
    agent.save(tmp_path / "agent")
    state = acritic.Agent.load(tmp_path / "agent")._learner.get_learner_state()
    # Of 20 rollouts of 7 steps, those with more than 10 queued behind them get no updates.
    assert (state.storage.write_count, state.updates) == (140, 11 * 7)


def test_an_on_policy_agent_cannot_learn_in_the_background():
    with pytest.raises(AcriticError, match=r"ppo .* can't learn in the background"):
        acritic.Agent("ppo", *SPACES, background=True)


def test_explicit_settings_stand_or_are_rejected_by_name():
    with pytest.raises(AcriticError, match="envs=8 can't be used"):
        acritic.Agent(acritic.PPO(envs=8), *SPACES)
    assert acritic.Agent(acritic.PPO(width=4), *SPACES).algorithm.learning_rate_decay == 0.9
    explicit = acritic.Agent(acritic.PPO(width=4, learning_rate_decay=1.0), *SPACES)
    assert explicit.algorithm.learning_rate_decay == 1


def test_an_overridden_action_is_stored_with_its_cost_and_enters_the_history():
    algorithm = acritic.DDPG(
        width=4, depth=1, collect_steps=3, batch_size=4, warmup=10, smoothness=1.0, cost_limit=1.0
    )
    agent = acritic.Agent(algorithm, *SPACES, steps=20)
    for applied_action in 10, 2.5, 5:
        agent.act([0, 0])
        with pytest.raises(AcriticError, match="cost="):
            agent.observe([0, 0], 1, False, False)
        agent.observe([0, 0], 1, False, False, action=[applied_action], cost=applied_action)
    rows = agent._learner.get_learner_state().storage.rows
    assert rows.action[:3].ravel().tolist() == rows.next_obs[:3, 0, -1].tolist() == [1, -0.5, 0]
    assert rows.extras["change"][:3].ravel().tolist() == [0, 0.75, 0.25]
    assert rows.extras["cost"][:3].ravel().tolist() == [10, 2.5, 5]


def test_an_on_policy_agent_rejects_an_overridden_action():
    agent = acritic.Agent(acritic.PPO(width=4), *SPACES)
    action = agent.act([0, 0])
    with pytest.raises(AcriticError, match="ppo learns only from its own actions"):
        agent.observe([0, 0], 1, False, False, action=action + 1)
    agent.observe([0, 0], 1, False, False, action=action)
    assert agent.steps == 1
