"""The textbook algorithms converge to values and policies that are known exactly."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import acritic
from acritic import A2CQ, DPG, ActorCritic, Agent, QLearning, Reinforce
from acritic.envs.exact import ContinuousBandit, FiniteMDP, LinearQuadratic
from acritic.envs.resolution import resolve_env
from acritic.experiments import solvers
from acritic.experiments.multi_seed import train_policies

pytestmark = pytest.mark.slow

GAMMA = 0.9
UNIT_MDP = FiniteMDP.random(states=3, actions=2)
# Rewards in the hundreds, which the networks see scaled to about 1
MDP = FiniteMDP(
    UNIT_MDP.transitions, 100 * UNIT_MDP.rewards, UNIT_MDP.start, UNIT_MDP.terminal, max_steps=5
)
RESOLVED_MDP, STATES, UNIFORM = resolve_env(MDP), range(3), np.full((4, 2), 0.5)
TABULAR_SETTINGS = {"network": "tabular", "optimiser": "sgd", "gamma": GAMMA}


def train_policy(algorithm, resolved_env, steps):
    (policy,) = train_policies(algorithm, resolved_env, steps, seed=0)
    return policy


class StatelessEnv(acritic.JaxEnv):
    """Returns `reward(action)` at every step, and is truncated after three steps."""

    observation_space, max_steps, fast_keys = Discrete(1), 3, True

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, state, action, key):
        return state, state, self.reward(action), False


@pytest.mark.parametrize(
    ("algorithm", "exact"),
    [
        (QLearning(gamma=GAMMA, learning_rate=0.3), solvers.mdp_optimal_action_values(MDP, GAMMA)),
        (
            A2CQ(
                learning_rate=0, critic_learning_rate=0.3, critic_target="max", **TABULAR_SETTINGS
            ),
            solvers.mdp_optimal_action_values(MDP, GAMMA),
        ),
        (
            A2CQ(learning_rate=0, critic_learning_rate=0.3, **TABULAR_SETTINGS),
            solvers.mdp_action_values(MDP, UNIFORM, GAMMA),
        ),
    ],
    ids=["q-learning", "a2c-q learns Q*", "a2c-q learns Q of its policy"],
)
def test_action_values_are_exact_and_in_the_rewards_units(algorithm, exact):
    policy = train_policy(algorithm, RESOLVED_MDP, 400_000)
    learned = [policy.action_values(s) for s in STATES]
    np.testing.assert_allclose(learned, exact[STATES], atol=0.04 * np.abs(exact).max())
    assert policy.value(1, 0) == pytest.approx(learned[1][0])


@pytest.mark.parametrize(
    "algorithm",
    [
        ActorCritic(learning_rate=0, critic_learning_rate=0.1, **TABULAR_SETTINGS),
        Reinforce(learning_rate=0, critic_learning_rate=0.002, **TABULAR_SETTINGS),
    ],
    ids=["actor-critic", "reinforce"],
)
def test_values_are_exact_through_time_limits_and_the_actor_finds_the_best_policy(algorithm):
    policy, exact = (
        train_policy(algorithm, RESOLVED_MDP, 200_000),
        solvers.mdp_values(MDP, UNIFORM, GAMMA),
    )
    best = solvers.mdp_optimal_action_values(MDP, GAMMA)
    learned = [policy.value(s) for s in STATES]
    np.testing.assert_allclose(learned, exact[STATES], atol=0.02 * np.abs(best).max())

    rate = 10 * algorithm.critic_learning_rate
    policy = train_policy(algorithm.replace(learning_rate=rate), RESOLVED_MDP, 200_000)
    assert all(policy.probabilities(s)[best[s].argmax()] > 0.9 for s in STATES)


def test_train_policies_matches_train():
    algorithm = QLearning(gamma=GAMMA)
    run = acritic.train(algorithm, MDP, 800, progress=False)
    expected = train_policy(algorithm, RESOLVED_MDP, 800).action_values(0)
    assert expected.any()
    np.testing.assert_array_equal(run.policy.action_values(0), expected)


def test_dpg_values_a_constant_reward_by_the_geometric_series():
    resolved_env = resolve_env(StatelessEnv(Box(-1, 1), lambda action: 1.0))
    policy = train_policy(
        DPG(network="linear", gamma=GAMMA, critic_learning_rate=0.03), resolved_env, 100_000
    )
    assert policy.value(0) == pytest.approx(10, abs=0.05)
    assert policy.value(0, [0.3]) == pytest.approx(10, abs=0.05)


def test_a_gaussian_with_an_entropy_bonus_has_variance_alpha_over_two_in_env_units():
    resolved_env = resolve_env(
        StatelessEnv(Box(10, 50), lambda action: -jnp.square(action[0] - 33))
    )
    algorithm = ActorCritic(
        network="tabular", gamma=0, entropy_bonus=8, scale_rewards=False, learning_rate=0.01
    )
    mean, std = train_policy(
        algorithm.replace(critic_learning_rate=0.1), resolved_env, 200_000
    ).mean_and_std(0)
    assert (mean.item(), std.item()) == pytest.approx((33, np.sqrt(8 / 2)), abs=0.1)


def test_dpg_with_the_linear_class_finds_the_riccati_gain():
    regulator, algorithm = LinearQuadratic(), DPG(network="linear")
    policy = train_policy(algorithm, resolve_env(regulator), 500_000)
    gain = -np.transpose([policy.act(x) - policy.act(0 * x) for x in np.eye(2)])
    best = solvers.lqr_optimal_gain(regulator, algorithm.gamma)
    assert np.linalg.norm(gain - best) < 0.05 * np.linalg.norm(best)
    x, a = np.array([1.0, -0.5]), np.array([0.7])
    exact = solvers.lqr_action_values(regulator, best, algorithm.gamma, x, a)
    assert policy.value(x, a) == pytest.approx(exact, rel=0.05)


def test_the_compatible_critic_learns_the_exact_slope_and_its_actor_the_best_action():
    bandit = ContinuousBandit(dimensions=3, contexts=2)
    resolved_env, x = resolve_env(bandit), np.array([0.8, -0.5])
    best = solvers.bandit_best_action(bandit, x)
    algorithm = DPG(network="linear", compatible_critic=True, critic_learning_rate=0.01)

    policy = train_policy(algorithm.replace(learning_rate=0), resolved_env, 100_000)
    slope = [policy.value(x, action) - policy.value(x) for action in np.eye(3)]
    np.testing.assert_allclose(slope, 2 * bandit.C @ best, rtol=0.05)  # ∇_a R at a = 0

    policy = train_policy(algorithm.replace(learning_rate=0.02), resolved_env, 100_000)
    np.testing.assert_allclose(policy.act(x), best, atol=0.2)


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [
        (QLearning(gamma=0), MultiDiscrete([2, 3], start=[1, -1])),
        (
            A2CQ(**TABULAR_SETTINGS | {"gamma": 0}, learning_rate=0.02, critic_learning_rate=1),
            MultiBinary(2),
        ),
    ],
    ids=["q-learning", "a2c-q"],
)
def test_q_function_learns_interactions_between_action_dimensions(algorithm, space):
    starts, counts = (space.start, space.nvec) if hasattr(space, "nvec") else ([0, 0], [2, 2])
    rewards = np.array([[0, 1, 0], [3, -1, 2]])[:, : counts[1]]  # not additive
    env = StatelessEnv(space, lambda action: jnp.asarray(rewards)[tuple(action - np.array(starts))])
    policy = train_policy(algorithm.replace(scale_rewards=False), resolve_env(env), 40_000)
    np.testing.assert_allclose(policy.action_values(0), rewards, atol=0.05)
    np.testing.assert_array_equal(policy.act(0), np.add(starts, [1, 0]))
    probabilities = np.outer(*policy.probabilities(0))
    assert policy.value(0) == pytest.approx((probabilities * rewards).sum(), abs=0.05)


def test_epsilon_decays_from_one_and_ties_are_broken_at_random():
    def collect_actions(reward, **settings):
        agent = Agent(QLearning(gamma=0, **settings), Discrete(1), Discrete(4), steps=2000)
        actions = []
        for _ in range(2000):
            actions.append(agent.act(0))
            agent.observe(0, reward(actions[-1]), terminated=True, truncated=False)
        return np.array(actions)

    tied = collect_actions(lambda action: 0, epsilon=0, epsilon_decay=0)
    np.testing.assert_allclose(np.bincount(tied) / 2000, 0.25, atol=0.04)
    is_wrong = (
        collect_actions(lambda action: float(action == 2), epsilon=0.2, epsilon_decay=0.5) != 2
    )
    # A random action is suboptimal 3 times in 4, and ε averages 0.8, then 0.4, then stays at 0.2.
    np.testing.assert_allclose(is_wrong.reshape(4, -1).mean(1), [0.6, 0.3, 0.15, 0.15], atol=0.07)
