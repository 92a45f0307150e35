"""Each `classic` preset against its pseudocode in NumPy, after every update.

The agent chooses the actions, and the outcomes are random, with both terminations and truncations.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from scipy.special import softmax

from acritic import A2CQ, DPG, ActorCritic, Agent, QLearning, Reinforce, load
from acritic.clock import Clock, RandomStream, derive_key
from acritic.engines.learner import to_32_bit
from acritic.optim.trainable import strip_optimisers
from acritic.policy.policy import Policy
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.policy_params import PolicyParams
from acritic.registry import serialise_algorithm
from acritic.spaces.codec import SpaceCodec
from acritic.transition import Transition

STATES, ACTIONS, GAMMA, ALPHA_THETA, ALPHA_W = 3, 2, 0.8, 0.05, 0.1
SETTINGS = {"gamma": GAMMA, "learning_rate": ALPHA_THETA, "critic_learning_rate": ALPHA_W}
DISCRETE_SPACES = Discrete(STATES), Discrete(ACTIONS)
CONTINUOUS_SPACES = Box(-1, 1, (2,)), Box(-np.inf, np.inf, (1,))


class Step(NamedTuple):
    s: object
    a: object
    r: float
    next_s: object
    m: int
    n: int
    last: bool
    policy: object  # once the step has been observed


class DirectAgent:
    """The interface of `Agent` around `act` and `update` alone, which compiles far less code."""

    def __init__(self, algorithm, observation_space, action_space, steps):
        self.codec = SpaceCodec(observation_space, action_space)
        spec = self.codec.build_spec()
        algorithm = algorithm.resolve_auto_settings(spec, steps)
        clock = Clock(0, steps, 0)

        def act_fn(state, obs, seed):
            return algorithm.act(state, None, obs, clock, derive_key(seed, RandomStream.ACT))[0]

        def update_fn(state, batch, seed):
            return algorithm.update(state, batch, clock, derive_key(seed, RandomStream.UPDATE))[0]

        self.act_fn, self.update_fn = jax.jit(act_fn), jax.jit(update_fn)
        self.state = jax.jit(lambda: to_32_bit(algorithm.init(spec, derive_key(0, 0))))()
        self.statistics = RunningStatistics.create_empty(spec, False, False)
        self.episode_length = algorithm.experience.max_length
        env = {"name": "Random", "id": "Random", "kwargs": {}}
        self.origin = {"algorithm": serialise_algorithm(algorithm), "env": env}
        self.episode = []
        self.step_count = 0

    @property
    def policy(self):
        networks = strip_optimisers((self.state.actor, self.state.critic))
        params = jax.device_get(PolicyParams(*networks, self.statistics))
        return Policy(params, self.codec, self.origin)

    def encode_observation(self, s):
        return np.float32(s if np.ndim(s) else np.eye(STATES)[s])

    def act(self, s):
        self.obs = self.encode_observation(s)
        self.action = np.array(self.act_fn(self.state, self.obs[None], self.step_count))[0]
        return self.action if self.action.dtype.kind == "f" else self.action[0]

    def observe(self, next_s, reward, terminated, truncated):
        fields = self.encode_observation(next_s), terminated, truncated, len(self.episode)
        self.episode.append(Transition(self.obs, self.action, reward, *fields))
        self.step_count += 1
        if not self.episode_length:
            self.update_state(jax.tree.map(lambda x: np.array([[x]]), self.episode[-1]))
        elif terminated or truncated:
            padding = self.episode[-1:] * (self.episode_length - len(self.episode))
            batch = jax.tree.map(lambda *steps: np.array(steps), *self.episode, *padding)
            mask = np.float32(np.arange(self.episode_length) < len(self.episode))
            self.update_state(batch._replace(mask=mask))
        if terminated or truncated:
            self.episode = []

    def update_state(self, batch):
        self.state = self.update_fn(self.state, batch, self.step_count)


def run_steps(algorithm, spaces, steps=60, agent_class=DirectAgent):
    agent = agent_class(algorithm, *spaces, steps=steps)
    random = np.random.default_rng(0)
    spaces[0].seed(0)
    s, n, ends = spaces[0].sample(), 0, set()
    for _ in range(steps):
        a, r, next_s = agent.act(s), random.normal(), spaces[0].sample()
        terminated, truncated = random.random() < 0.2, n == 4
        agent.observe(next_s, r, terminated, truncated)
        yield Step(s, a, r, next_s, 1 - terminated, n, terminated or truncated, agent.policy)
        ends.add((terminated, truncated))
        s, n = (spaces[0].sample(), 0) if terminated or truncated else (next_s, n + 1)
    assert {(True, False), (False, True)} <= ends


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def evaluate_states(method):
    return np.array([method(s) for s in range(STATES)])


class SoftmaxReference:
    """π(a|s) ∝ exp θ[s, a] and V(s) = w[s]."""

    spaces, settings = DISCRETE_SPACES, SETTINGS | {"network": "tabular"}

    def __init__(self):
        self.theta, self.w = np.zeros((STATES, ACTIONS)), np.zeros(STATES)

    def encode_state(self, s):
        return np.eye(STATES)[s]

    def compute_score(self, s, a):
        return np.outer(self.encode_state(s), np.eye(ACTIONS)[a] - softmax(self.theta[s]))

    def check_actor(self, policy):
        assert_close(evaluate_states(policy.probabilities), softmax(self.theta, axis=1))

    def check_critic(self, policy):
        assert_close(evaluate_states(policy.value), self.w)


class GaussianReference:
    """a ~ N(θ[:3]·x, exp(θ[3])²) and V(s) = w·x, where x is s and a 1."""

    spaces, settings = CONTINUOUS_SPACES, SETTINGS | {"network": "linear", "initial_std": 2.0}
    probes = np.float32([[0, 0], [1, 0], [0, 1]])

    def __init__(self):
        self.theta, self.w = np.array([0, 0, 0, np.log(2)]), np.zeros(3)

    def encode_state(self, s):
        return np.r_[s, 1]

    def compute_score(self, s, a):
        std = np.exp(self.theta[3])
        z = (a.item() - self.theta[:3] @ self.encode_state(s)) / std
        return np.append(z / std * self.encode_state(s), z**2 - 1)

    def check_actor(self, policy):
        for s in self.probes:
            expected = self.theta[:3] @ self.encode_state(s), np.exp(self.theta[3])
            assert_close(np.ravel(policy.mean_and_std(s)), expected)

    def check_critic(self, policy):
        assert_close(
            [policy.value(s) for s in self.probes],
            [self.w @ self.encode_state(s) for s in self.probes],
        )


def test_q_learning():
    q = np.zeros((STATES, ACTIONS))
    algorithm = QLearning.classic(gamma=GAMMA, learning_rate=ALPHA_W)
    for s, a, r, next_s, m, _, _, policy in run_steps(
        algorithm, DISCRETE_SPACES, agent_class=Agent
    ):
        q[s, a] += ALPHA_W * (r + GAMMA * m * q[next_s].max() - q[s, a])
        assert_close(evaluate_states(policy.action_values), q)
    assert_close(evaluate_states(policy.value), q.max(axis=1))
    assert_close(evaluate_states(policy.act), q.argmax(axis=1))
    assert_close(evaluate_states(policy.probabilities), np.eye(ACTIONS)[q.argmax(axis=1)])


def test_double_q_learning():
    q, updated_indices = np.zeros((2, STATES, ACTIONS)), []
    algorithm = QLearning.classic(gamma=GAMMA, learning_rate=ALPHA_W, double=True, epsilon=0.5)
    for s, a, r, next_s, m, _, _, policy in run_steps(algorithm, DISCRETE_SPACES, steps=100):
        tables = np.array([network.body.rows for network in policy.weights.critic.networks])
        j = np.abs(tables - q).sum(axis=(1, 2)).argmax()  # the estimator that was updated
        y = r + GAMMA * m * q[1 - j, next_s, q[j, next_s].argmax()]
        q[j, s, a] += ALPHA_W * (y - q[j, s, a])
        assert_close(tables, q)
        updated_indices.append(j)
    assert 30 < sum(updated_indices) < 70
    assert_close(evaluate_states(policy.action_values), q.mean(axis=0))


@pytest.mark.parametrize(
    ("model", "baseline", "stepwise"),
    [
        (SoftmaxReference, False, True),
        (GaussianReference, True, True),
        (SoftmaxReference, True, False),
    ],
)
def test_reinforce(model, baseline, stepwise):
    reference, episode = model(), []
    summed = {} if stepwise else {"stepwise": False}
    algorithm = Reinforce.classic(
        baseline=baseline, max_episode_length=8, **summed, **reference.settings
    )
    agent_class = DirectAgent if stepwise else Agent  # which also checks the episode buffer
    for step in run_steps(algorithm, reference.spaces, agent_class=agent_class):
        episode.append(step)
        if step.last:
            bootstrap = (
                step.m * reference.w @ reference.encode_state(step.next_s)
            )  # 0 without a baseline
            rewards = [transition.r for transition in episode] + [bootstrap]
            d_w, d_theta = 0, 0
            for n, (s, a, *_) in enumerate(episode):
                G = sum(GAMMA**t * r for t, r in enumerate(rewards[n:]))
                delta = G - reference.w @ reference.encode_state(s)
                d_w += baseline * ALPHA_W * GAMMA**n * delta * reference.encode_state(s)
                d_theta += ALPHA_THETA * GAMMA**n * delta * reference.compute_score(s, a)
                if stepwise or n == step.n:
                    reference.w, reference.theta, d_w, d_theta = (
                        reference.w + d_w,
                        reference.theta + d_theta,
                        0,
                        0,
                    )
            episode = []
        reference.check_actor(step.policy)
        if baseline:
            reference.check_critic(step.policy)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (SoftmaxReference, {}),
        (GaussianReference, {"gamma_n": "actor"}),
        (SoftmaxReference, {"gamma_n": "off"}),
    ],
)
def test_actor_critic(model, change):
    reference, gamma_n = model(), change.get("gamma_n", "both")
    for s, a, r, next_s, m, n, _, policy in run_steps(
        ActorCritic.classic(**reference.settings, **change), reference.spaces
    ):
        delta = (
            r
            + GAMMA * m * reference.w @ reference.encode_state(next_s)
            - reference.w @ reference.encode_state(s)
        )
        reference.w += (
            ALPHA_W * (GAMMA**n if gamma_n == "both" else 1) * delta * reference.encode_state(s)
        )
        reference.theta += (
            ALPHA_THETA
            * (1 if gamma_n == "off" else GAMMA**n)
            * delta
            * reference.compute_score(s, a)
        )
        reference.check_actor(policy)
        reference.check_critic(policy)


@pytest.mark.parametrize("change", [{}, {"critic_target": "expected"}])
def test_a2c_q(change):
    reference, q = SoftmaxReference(), np.zeros((STATES, ACTIONS))
    for s, a, r, next_s, m, n, _, policy in run_steps(
        A2CQ.classic(**reference.settings, **change), DISCRETE_SPACES
    ):
        pi = softmax(reference.theta, axis=1)
        y = r + GAMMA * m * (pi[next_s] @ q[next_s] if change else q[next_s].max())
        delta, advantage = y - q[s, a], y - pi[s] @ q[s]
        q[s, a] += ALPHA_W * GAMMA**n * delta
        reference.theta += ALPHA_THETA * GAMMA**n * advantage * reference.compute_score(s, a)
        reference.check_actor(policy)
        assert_close(evaluate_states(policy.action_values), q)
    assert_close(evaluate_states(policy.value), (softmax(reference.theta, axis=1) * q).sum(axis=1))


def test_dpg():
    """The first action is bounded, so it is squashed and clipped; the second is unbounded."""
    actions = Box(np.float32([-1, -np.inf]), np.float32([1, np.inf]))
    theta, w, pairs = np.zeros((2, 2)), np.zeros((4, 4)), np.triu(np.ones((4, 4)))

    def pi(s):
        raw = theta @ np.r_[s, 1]
        return np.array([np.tanh(raw[0]), raw[1]])

    def q(s, a):  # one weight for each product of two among s, a and 1
        z = np.r_[s, a, 1]
        return z @ w @ z

    samples = []
    algorithm = DPG.classic(network="linear", exploration_std=0.8, **SETTINGS)
    for s, a, r, next_s, m, n, _, policy in run_steps(algorithm, (Box(-1, 1, (1,)), actions)):
        samples.append(a - pi(s) * [0, 1])
        delta, z = r + GAMMA * m * q(next_s, pi(next_s)) - q(s, a), np.r_[s, a, 1]
        w += ALPHA_W * GAMMA**n * delta * np.outer(z, z) * pairs
        q_slope = ((w + w.T) @ np.r_[s, pi(s), 1])[1:3]
        theta += ALPHA_THETA * GAMMA**n * np.outer(q_slope * [1 - pi(s)[0] ** 2, 1], np.r_[s, 1])
        assert_close(policy.act(next_s), pi(next_s))
        assert_close(policy.value(next_s, a), q(next_s, a))
    first, noise = np.transpose(samples)
    assert np.abs(first).max() == 1
    assert np.abs(noise).max() > 1 and 0.6 < noise.std() < 1


def test_dpg_with_the_compatible_critic(tmp_path):
    actions, std = Box(np.float32([-1, -np.inf]), np.float32([1, np.inf])), 0.8
    theta, w, v = np.zeros((2, 2)), np.zeros(4), np.zeros(2)

    def pi(s):
        raw = theta @ np.r_[s, 1]
        return np.array([np.tanh(raw[0]), raw[1]])

    def compute_jacobian(s):  # ∇_θ π(s), as [weights, actions]
        return np.kron(np.diag([1 - pi(s)[0] ** 2, 1]), np.r_[s, 1]).T

    def compute_features(s, a):
        return compute_jacobian(s) @ (a - pi(s)) / std

    def q(s, a):
        return compute_features(s, a) @ w + v @ np.r_[s, 1]

    algorithm = DPG.classic(
        network="linear", exploration_std=std, compatible_critic=True, **SETTINGS
    )
    for s, a, r, next_s, m, n, _, policy in run_steps(algorithm, (Box(-1, 1, (1,)), actions)):
        delta = r + GAMMA * m * v @ np.r_[next_s, 1] - q(s, a)
        w += ALPHA_W * GAMMA**n * delta * compute_features(s, a)
        v += ALPHA_W * GAMMA**n * delta * np.r_[s, 1]
        theta += (
            ALPHA_THETA
            * GAMMA**n
            * (compute_jacobian(s) @ compute_jacobian(s).T @ w / std).reshape(2, 2)
        )
        assert_close(policy.act(next_s), pi(next_s))
        assert_close(policy.value(next_s, a), q(next_s, a))
    policy.save(tmp_path / "policy.safetensors")
    assert_close(load(tmp_path / "policy.safetensors").value(next_s, a), q(next_s, a))
