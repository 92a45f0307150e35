"""The exact solvers, checked against known values, finite differences, iteration and rollouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from acritic.envs.exact import ContinuousBandit, FiniteMDP, LinearQuadratic, ShortCorridor
from acritic.errors import AcriticError
from acritic.experiments import solvers

GAMMA = 0.9
MDP = FiniteMDP()
LOGITS = np.random.default_rng(0).normal(size=MDP.rewards.shape)
POLICY = softmax(LOGITS, axis=1)
# No matrix is square, diagonal or symmetric unless it must be, so a wrong transpose is detected.
LQR = LinearQuadratic(
    A=[[0.9, 0.4, 0], [-0.1, 0.8, 0.2], [0, 0.1, 0.7]],
    B=[[0.1, 0], [0.5, 0.2], [0, 1]],
    Q=[[1, 0.2, 0], [0.2, 2, 0], [0, 0, 0.5]],
    R=[[1, 0.3], [0.3, 0.5]],
    noise=0.3,
)
GAIN = np.array([[0.2, 0.5, 0.0], [-0.1, 0.1, 0.3]])


def simulate_episodes(env, act, steps, gamma, episodes=4000):
    """Return observations, rewards and weights (γⁿ, or 0 once ended), as [episode, step]."""

    def run_episode(key):
        def step_env(carry, keys):
            state, obs, weight = carry
            state, next_obs, reward, terminated = env.step(state, act(obs, keys[0]), keys[1])
            return (state, next_obs, weight * gamma * ~terminated), (obs, reward, weight)

        keys = jax.random.split(key, (steps + 1, 2))
        return jax.lax.scan(step_env, (*env.reset(keys[0, 0]), jnp.float32(1)), keys[1:])[1]

    run = jax.jit(lambda: jax.vmap(run_episode)(jax.random.split(jax.random.key(0), episodes)))
    return map(np.asarray, run())


def assert_mean_close(samples, expected):
    standard_error = samples.std(axis=0) / np.sqrt(len(samples))
    assert (np.abs(samples.mean(axis=0) - expected) <= 4 * standard_error + 1e-9).all()


def compute_finite_differences(function, point, step=1e-6):
    offsets = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [
        (function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets
    ]
    return np.reshape(slopes, point.shape)


def test_the_short_corridor_has_the_textbooks_returns():
    best = solvers.SHORT_CORRIDOR_BEST_P
    returns = solvers.short_corridor_return([best, 0.05, 0.5, 0, 1])
    assert_allclose(returns, [-11.657, -82.1, -12, -np.inf, -np.inf], rtol=1e-4)
    grid = np.linspace(0, 1, 10_001)
    assert grid[solvers.short_corridor_return(grid).argmax()] == pytest.approx(best, abs=1e-4)


def test_the_short_corridors_return_matches_rollouts():
    _, rewards, weights = simulate_episodes(
        ShortCorridor(), lambda _, key: jax.random.bernoulli(key, 0.7), steps=150, gamma=1
    )
    assert_mean_close((rewards * weights).sum(axis=1), solvers.short_corridor_return(0.7))


def test_the_corridor_as_a_finite_mdp_agrees_without_discounting():
    transitions = np.eye(4)[[[0, 1], [2, 0], [1, 3], [3, 3]]]
    mdp = FiniteMDP(transitions, -np.ones((4, 2)), [1, 0, 0, 0], [0, 0, 0, 1])
    assert solvers.mdp_return(mdp, [[0.5, 0.5]] * 4, gamma=1) == pytest.approx(-12)
    assert_allclose(solvers.mdp_optimal_action_values(mdp, 1).max(axis=1), [-3, -2, -1, 0])


def test_a_reward_of_one_for_ever_is_worth_ten():
    mdp = FiniteMDP([[[1]]], [[1]], [1], max_steps=5)
    assert_allclose(solvers.mdp_values(mdp, [[1]], 0.9), [10])
    with pytest.raises(AcriticError, match="never end"):
        solvers.mdp_values(mdp, [[1]], 1)


def test_mdp_values_and_visits_match_rollouts():
    states, rewards, weights = simulate_episodes(
        MDP, lambda s, key: jax.random.categorical(key, jnp.asarray(LOGITS)[s]), 50, GAMMA
    )
    returns = (rewards * weights).sum(axis=1)
    assert_mean_close(returns, solvers.mdp_return(MDP, POLICY, GAMMA))
    for state, value in enumerate(solvers.mdp_values(MDP, POLICY, GAMMA)[:-1]):
        assert_mean_close(returns[states[:, 0] == state], value)
    visits = (np.eye(len(POLICY))[states] * weights[..., None]).sum(axis=1)
    assert_mean_close(visits, solvers.mdp_visits(MDP, POLICY, GAMMA))


@pytest.mark.parametrize("gamma", [GAMMA, 1])
def test_the_mdp_gradient_matches_finite_differences(gamma):
    expected = compute_finite_differences(
        lambda logits: solvers.mdp_return(MDP, softmax(logits, axis=1), gamma), LOGITS
    )
    assert_allclose(solvers.mdp_gradient(MDP, LOGITS, gamma), expected, atol=1e-7)


def run_value_iteration(value_fn):
    q = np.zeros_like(MDP.rewards)
    for _ in range(200):
        q = MDP.rewards + GAMMA * MDP.transitions @ np.where(MDP.terminal, 0, value_fn(q))
    return q


def test_mdp_action_values_match_value_iteration():
    on_policy = run_value_iteration(lambda q: (POLICY * q).sum(axis=1))
    assert_allclose(solvers.mdp_action_values(MDP, POLICY, GAMMA), on_policy)
    best = run_value_iteration(lambda q: q.max(axis=1))
    assert_allclose(solvers.mdp_optimal_action_values(MDP, GAMMA), best)


def test_the_soft_optimal_policy_matches_soft_value_iteration():
    # Here, unlike in MDP, actions differ in how soon they end the episode and its entropy bonus.
    stay_or_stop = FiniteMDP([[[1, 0], [0, 1]]] * 2, [[0, 1], [0, 0]], [1, 0], [0, 1])
    value = 0
    for _ in range(300):
        value = 0.5 * logsumexp(np.array([GAMMA * value, 1]) / 0.5)
    stop = solvers.mdp_soft_optimal_policy(stay_or_stop, GAMMA, 0.5)[0, 1]
    assert stop == pytest.approx(np.exp((1 - value) / 0.5))

    q = run_value_iteration(lambda q: 0.5 * logsumexp(q / 0.5, axis=1))
    assert_allclose(solvers.mdp_soft_optimal_policy(MDP, GAMMA, 0.5), softmax(q / 0.5, axis=1))


def test_an_entropy_regularised_bandit_has_the_boltzmann_policy():
    bandit = FiniteMDP([[[0, 1]] * 3] * 2, [[0, 1, 2]] * 2, [1, 0], [False, True])
    odds = np.exp(np.array([0, 1, 2]) / 0.7)
    assert_allclose(solvers.mdp_soft_optimal_policy(bandit, 1, 0.7)[0], odds / odds.sum())


def test_regulator_values_match_rollouts():
    states, rewards, weights = simulate_episodes(
        LQR, lambda x, _: -jnp.float32(GAIN) @ x, 80, GAMMA
    )
    returns = (rewards * weights).sum(axis=1)
    assert_mean_close(returns, solvers.lqr_return(LQR, GAIN, GAMMA))
    assert_mean_close(returns - solvers.lqr_values(LQR, GAIN, GAMMA, states[:, 0]), 0)


def test_regulator_action_values_obey_the_bellman_equation():
    x, a = np.array([1.0, -2.0, 0.5]), np.array([0.3, -1.0])
    # Six points with the noise's mean and covariance average a quadratic exactly.
    noise = LQR.noise * np.sqrt(3) * np.vstack([np.eye(3), -np.eye(3)])
    next_value = solvers.lqr_values(LQR, GAIN, GAMMA, LQR.A @ x + LQR.B @ a + noise).mean()
    expected = -x @ LQR.Q @ x - a @ LQR.R @ a + GAMMA * next_value
    assert_allclose(solvers.lqr_action_values(LQR, GAIN, GAMMA, x, a), expected)
    on_policy = solvers.lqr_action_values(LQR, GAIN, GAMMA, x, -GAIN @ x)
    assert_allclose(on_policy, solvers.lqr_values(LQR, GAIN, GAMMA, x))


def test_the_regulator_gradient_matches_finite_differences():
    expected = compute_finite_differences(lambda gain: solvers.lqr_return(LQR, gain, GAMMA), GAIN)
    assert_allclose(solvers.lqr_gradient(LQR, GAIN, GAMMA), expected, atol=1e-6)


def test_the_riccati_gain_is_where_the_gradient_vanishes():
    gain = solvers.lqr_optimal_gain(LQR, GAMMA)
    assert_allclose(solvers.lqr_gradient(LQR, gain, GAMMA), 0, atol=1e-9)
    # For x' = x + a with unit costs, P is the golden ratio and K its inverse.
    scalar = LinearQuadratic([[1]], [[1]], noise=0)
    assert_allclose(solvers.lqr_optimal_gain(scalar, 1), [[(np.sqrt(5) - 1) / 2]])


def test_infinite_regulator_costs_are_reported():
    with pytest.raises(AcriticError, match="unstable"):
        solvers.lqr_return(LQR, -10 * GAIN, GAMMA)
    with pytest.raises(AcriticError, match="gamma below 1"):
        solvers.lqr_return(LQR, GAIN, 1)
    with pytest.raises(AcriticError, match="No gain"):
        solvers.lqr_optimal_gain(LinearQuadratic([[2]], [[0]]), GAMMA)


@pytest.mark.parametrize("contexts", [0, 2])
def test_the_bandits_cost_and_optimum_match_its_rewards(contexts):
    bandit = ContinuousBandit(dimensions=3, contexts=contexts)
    rng = np.random.default_rng(0)
    mean, std = np.array([3.0, 4.5, 4.0]), np.array([0.2, 1.0, 0.5])
    weights = rng.normal(size=(3, contexts))
    keys = jax.random.split(jax.random.key(0), 20_000)
    states, obs = jax.jit(jax.vmap(bandit.reset))(keys)
    step = jax.jit(jax.vmap(bandit.step))

    actions = rng.normal(mean, std, (len(keys), 3))
    if contexts:
        actions += np.asarray(obs) @ weights.T
    costs = -np.asarray(step(states, actions, keys)[2])
    assert_mean_close(costs, solvers.bandit_expected_cost(bandit, mean, std, weights))

    best = np.broadcast_to(solvers.bandit_best_action(bandit, obs), actions.shape)
    assert_allclose(step(states, best, keys)[2], 0, atol=1e-9)
    assert best.min() >= 3 and best.max() <= 5
