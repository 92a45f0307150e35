"""One update of each deep algorithm against its equations, written again in float64 NumPy.

With plain SGD, the new weights must be the old ones minus the learning rate times the gradient,
which is computed here by finite differences. That checks each target, sign and stop-gradient.
"""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from acritic import A2C, DDPG, PPO, SAC, TD3
from acritic.clock import Clock
from acritic.spaces.spec import Spec
from acritic.transition import Transition

CONTINUOUS = Spec((0, 0, 0), (), (), (True, True))
DISCRETE = Spec((0, 0, 0), (), (3, 2), ())
LEARNING_RATE, GAMMA, TAU = 0.1, 0.9, 0.3
SMALL_SETTINGS = {"width": 4, "depth": 1, "activation": "tanh", "initialisation": "uniform"}
SMALL_SETTINGS |= {
    "optimiser": "sgd",
    "learning_rate": LEARNING_RATE,
    "max_grad_norm": None,
    "gamma": GAMMA,
}
KEY = jax.random.key(7)


def make_clock(updates=0):
    return Clock(np.int32(0), np.int32(1000), np.int32(updates))


def make_random_state(algorithm, spec):
    """Give every network and target different weights, so that confusing them fails a test."""
    rng = np.random.default_rng(0)
    state = jax.jit(lambda: algorithm.init(spec, KEY))()

    def randomise_arrays(tree):
        return jax.tree.map(lambda x: rng.normal(0, 0.6, x.shape).astype("f4"), tree)

    def randomise_trainable(part):
        return dataclasses.replace(
            part, network=randomise_arrays(part.network), target=randomise_arrays(part.target)
        )

    return state._replace(
        actor=randomise_trainable(state.actor), critic=randomise_trainable(state.critic)
    )


def make_random_batch(spec, *shape):
    rng = np.random.default_rng(1)
    obs, next_obs = rng.normal(size=(2, *shape, 3)).astype("f4")
    action = rng.uniform(-1, 1, (*shape, 2)).astype("f4")
    if spec.is_discrete:
        action = rng.integers(0, spec.nvec, (*shape, 2)).astype("i4")
    reward = rng.normal(size=shape).astype("f4")
    ends = np.arange(reward.size).reshape(shape) % 7
    span = rng.integers(1, 4, shape).astype("i4")
    flags = np.isin(ends, (2, 5)), np.isin(ends, (3, 5))
    return Transition(obs, action, reward, next_obs, *flags, 0 * span, span=span)


def run_update(algorithm, state, batch, updates=0):
    step = jax.jit(lambda algorithm, *rest: algorithm.update(*rest))
    algorithm = algorithm.replace(warmup=0) if hasattr(algorithm, "warmup") else algorithm
    return step(algorithm, state, batch, make_clock(updates), KEY)


def get_weights(network):
    return [np.array(leaf, float) for leaf in jax.tree.leaves(network)]


def apply_mlp(w, *inputs, norm=False):
    hidden = np.concatenate(inputs, -1) @ w[0] + w[1]
    if norm:
        hidden = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6)
    return np.tanh(hidden) @ w[2] + w[3]


def compute_q_values(w, obs, action, norm=False):
    return np.array(
        [apply_mlp(w[j : j + 4], obs, action, norm=norm)[:, 0] for j in range(0, len(w), 4)]
    )


def apply_sgd_step(w, loss):
    w, stepped = [x.copy() for x in w], [x.copy() for x in w]
    for array, result in zip(w, stepped, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-6
            above = loss(w)
            array[index] -= 2e-6
            result[index] -= LEARNING_RATE * (above - loss(w)) / 2e-6
            array[index] += 1e-6
    return stepped


def apply_polyak_update(online, target):
    return [
        TAU * a + (1 - TAU) * batch for a, batch in zip(online, get_weights(target), strict=True)
    ]


def assert_weights(network, expected):
    for actual, expected_array in zip(get_weights(network), expected, strict=True):
        assert_allclose(actual, expected_array, atol=2e-5, rtol=1e-4)


def compute_discount(batch):
    return GAMMA**batch.span * ~batch.terminated


def make_actor_loss(critic, batch):
    def loss(w):
        unsquashed = apply_mlp(w, batch.obs)
        return -compute_q_values(critic, batch.obs, np.tanh(unsquashed))[0].mean() + 0.2 * np.mean(
            unsquashed**2
        )

    return loss


def test_ddpg():
    algorithm = DDPG.classic(**SMALL_SETTINGS, tau=TAU, saturation_penalty=0.2)
    state = make_random_state(algorithm, CONTINUOUS)
    batch = make_random_batch(CONTINUOUS, 12)
    new_state, metrics = run_update(algorithm, state, batch)

    next_action = np.tanh(apply_mlp(get_weights(state.actor.target), batch.next_obs))
    y = (
        batch.reward
        + compute_discount(batch)
        * compute_q_values(get_weights(state.critic.target), batch.next_obs, next_action)[0]
    )

    def critic_loss(w):
        return np.mean((compute_q_values(w, batch.obs, batch.action)[0] - y) ** 2)

    critic = apply_sgd_step(get_weights(state.critic.network), critic_loss)
    actor = apply_sgd_step(get_weights(state.actor.network), make_actor_loss(critic, batch))
    assert_allclose(
        metrics["critic_loss"], critic_loss(get_weights(state.critic.network)), rtol=1e-5
    )
    assert_weights(new_state.critic.network, critic)
    assert_weights(new_state.actor.network, actor)
    assert_weights(new_state.critic.target, apply_polyak_update(critic, state.critic.target))
    assert_weights(new_state.actor.target, apply_polyak_update(actor, state.actor.target))


@pytest.mark.parametrize(
    ("critic_target", "smoothing", "delay"),
    [("min", 0.8, 2), ("double", 0.8, 1), ("single", 0.0, 1)],
)
def test_td3(critic_target, smoothing, delay):
    variant = {"critic_target": critic_target, "smoothing_std": smoothing, "policy_delay": delay}
    algorithm = TD3.classic(
        **SMALL_SETTINGS, **variant, tau=TAU, batch_size=12, saturation_penalty=0.2
    )
    size = algorithm.experience.batch_size
    state = make_random_state(algorithm, CONTINUOUS)
    batch = make_random_batch(CONTINUOUS, size)
    new_state, _ = run_update(algorithm, state, batch, updates=1)

    noise = np.clip(smoothing * np.array(jax.random.normal(KEY, (size, 2))), -0.5, 0.5)
    next_action = np.clip(
        np.tanh(apply_mlp(get_weights(state.actor.target), batch.next_obs)) + noise, -1, 1
    )
    targets = batch.reward + compute_discount(batch) * compute_q_values(
        get_weights(state.critic.target), batch.next_obs, next_action
    )

    def critic_loss(w):
        q = compute_q_values(w, batch.obs, batch.action)
        if critic_target == "double":
            return (
                np.mean((q[0] - targets[1])[::2] ** 2) + np.mean((q[1] - targets[0])[1::2] ** 2)
            ) / 2
        return np.mean((q - targets.min(0)) ** 2)

    critic = apply_sgd_step(get_weights(state.critic.network), critic_loss)
    actor = apply_sgd_step(get_weights(state.actor.network), make_actor_loss(critic, batch))
    assert (size, len(targets)) == {"min": (12, 2), "double": (24, 2), "single": (12, 1)}[
        critic_target
    ]
    assert_weights(new_state.critic.network, critic)
    assert_weights(new_state.actor.network, actor)
    assert_weights(new_state.critic.target, apply_polyak_update(critic, state.critic.target))
    assert_weights(new_state.actor.target, apply_polyak_update(actor, state.actor.target))

    if delay == 2:  # at the other updates, only the critics move
        delayed, _ = run_update(algorithm, state, batch, updates=2)
        assert_weights(delayed.critic.network, critic)
        assert_weights(delayed.critic.target, get_weights(state.critic.target))
        assert_weights(delayed.actor.network, get_weights(state.actor.network))
        assert_weights(delayed.actor.target, get_weights(state.actor.target))


def sample_squashed_gaussian(w, obs, noise):
    mean, log_std = np.split(apply_mlp(w, obs), 2, -1)
    std = np.exp(np.minimum(log_std, 2))
    u = mean + noise * std
    return np.tanh(u), (stats.norm.logpdf(u, mean, std) + 2 * np.log(np.cosh(u))).sum(-1)


@pytest.mark.parametrize(
    "variant",
    [
        {"target_entropy": -30.0},
        {"target_entropy": 0.6},
        {"learn_alpha": False, "actor_q": "mean", "critic_norm": True},
        {"pessimism": "terminating", "actor_q": "same"},
    ],
)
def test_sac(variant):
    check_sac_update(variant, terminates=True)


def check_sac_update(variant, terminates):
    alpha = 0.4
    norm = "critic_norm" in variant
    algorithm = SAC.classic(**SMALL_SETTINGS, **variant, tau=TAU, alpha=alpha)
    state = make_random_state(algorithm, CONTINUOUS)
    batch = make_random_batch(CONTINUOUS, 12)
    batch = batch._replace(terminated=batch.terminated & terminates)
    reduce_fn = np.min if terminates else np.mean
    new_state, metrics = run_update(algorithm, state, batch)

    next_noise, noise = (np.array(jax.random.normal(k, (12, 2))) for k in jax.random.split(KEY))
    next_action, next_log_prob = sample_squashed_gaussian(
        get_weights(state.actor.network), batch.next_obs, next_noise
    )
    next_q = reduce_fn(
        compute_q_values(get_weights(state.critic.target), batch.next_obs, next_action, norm), 0
    )
    y = batch.reward + compute_discount(batch) * (next_q - alpha * next_log_prob)
    critic = apply_sgd_step(
        get_weights(state.critic.network),
        lambda w: np.mean((compute_q_values(w, batch.obs, batch.action, norm) - y) ** 2),
    )

    def actor_loss(w):
        action, log_prob = sample_squashed_gaussian(w, batch.obs, noise)
        q = compute_q_values(critic, batch.obs, action, norm)
        return np.mean(
            alpha * log_prob - (np.mean if algorithm.actor_q == "mean" else reduce_fn)(q, 0)
        )

    assert_allclose(metrics["actor_loss"], actor_loss(get_weights(state.actor.network)), rtol=1e-4)
    assert_weights(new_state.critic.network, critic)
    assert_weights(new_state.critic.target, apply_polyak_update(critic, state.critic.target))
    assert_weights(
        new_state.actor.network, apply_sgd_step(get_weights(state.actor.network), actor_loss)
    )

    # Adam's first step is the learning rate times the negative sign of the gradient.
    log_prob = sample_squashed_gaussian(get_weights(state.actor.network), batch.obs, noise)[
        1
    ].mean()
    shortfall = log_prob + 2 * algorithm.target_entropy
    assert not algorithm.learn_alpha or np.sign(shortfall) == np.sign(algorithm.target_entropy)
    change = LEARNING_RATE * np.sign(shortfall) * algorithm.learn_alpha
    assert_allclose(new_state.log_alpha.network, np.log(alpha) + change, atol=1e-5)


def test_sac_takes_the_critics_mean_until_a_sample_has_terminated():
    variant = {"pessimism": "terminating", "actor_q": "same"}
    check_sac_update(variant, terminates=False)
    algorithm, batch = SAC.classic(**SMALL_SETTINGS, **variant), make_random_batch(CONTINUOUS, 12)
    state = run_update(algorithm, make_random_state(algorithm, CONTINUOUS), batch)[0]
    assert run_update(algorithm, state, batch._replace(terminated=batch.terminated & False))[
        0
    ].has_terminated


class ReferencePolicy:
    """A stochastic policy's log-probability, entropy and KL, from SciPy."""

    def __init__(self, w, obs, std, frozen):
        out = apply_mlp(w, obs)
        self.discrete = std is None
        if self.discrete:
            self.parts = [special.softmax(x, -1) for x in (out[..., :3], out[..., 3:])]
            return
        log_std = w[4] if std == "learned" else frozen[4]
        if std == "state":
            out, log_std = out[..., :2], np.minimum(log_std + out[..., 2:], 2)
        self.mean, self.std = out, np.exp(log_std) + 0 * out

    def log_prob(self, action):
        if self.discrete:
            chosen = (np.take_along_axis(p, action[..., [i]], -1) for i, p in enumerate(self.parts))
            return sum(np.log(p[..., 0]) for p in chosen)
        return stats.norm.logpdf(action, self.mean, self.std).sum(-1)

    def entropy(self):
        if self.discrete:
            return sum(special.entr(p).sum(-1) for p in self.parts)
        return np.log(self.std * np.sqrt(2 * np.pi * np.e)).sum(-1)

    def kl(self, old):
        if self.discrete:
            return sum(
                special.rel_entr(*pair).sum(-1) for pair in zip(self.parts, old.parts, strict=True)
            )
        spread = (self.std**2 + (self.mean - old.mean) ** 2) / (2 * old.std**2)
        return (np.log(old.std / self.std) + spread - 0.5).sum(-1)


def compute_gae(critic, batch, gae_lambda):
    """GAE as its defining sum."""
    value, next_value = (
        apply_mlp(critic, batch.obs)[..., 0],
        apply_mlp(critic, batch.next_obs)[..., 0],
    )
    delta = batch.reward + GAMMA * ~batch.terminated * next_value - value
    advantage = np.zeros_like(delta)
    for t, env_index in np.ndindex(delta.shape):
        for later in range(t, len(delta)):
            advantage[t, env_index] += (GAMMA * gae_lambda) ** (later - t) * delta[later, env_index]
            if batch.terminated[later, env_index] or batch.truncated[later, env_index]:
                break
    return advantage, advantage + value


def make_value_loss(batch, target):
    return lambda w: np.mean((apply_mlp(w, batch.obs)[..., 0] - target) ** 2)


@pytest.mark.parametrize("std", [None, "fixed", "learned", "state"])
def test_a2c(std):
    spec = CONTINUOUS if std else DISCRETE
    algorithm = A2C.classic(**SMALL_SETTINGS, std=std or "fixed", gae_lambda=0.7, entropy_bonus=0.3)
    state = make_random_state(algorithm, spec)
    batch = make_random_batch(spec, 6, 2)
    new_state, _ = run_update(algorithm, state, batch)

    actor, critic = get_weights(state.actor.network), get_weights(state.critic.network)
    advantage, target = compute_gae(critic, batch, 0.7)

    def actor_loss(w):
        policy = ReferencePolicy(w, batch.obs, std, actor)
        return -np.mean(advantage * policy.log_prob(batch.action) + 0.3 * policy.entropy())

    assert_weights(new_state.critic.network, apply_sgd_step(critic, make_value_loss(batch, target)))
    assert_weights(new_state.actor.network, apply_sgd_step(actor, actor_loss))


@pytest.mark.parametrize("objective", ["clip", "kl"])
@pytest.mark.parametrize("std", [None, "learned"])
def test_ppo(objective, std):
    """Three passes over the whole batch: in the later ones ρ is no longer 1."""
    spec = CONTINUOUS if std else DISCRETE
    variant = {"objective": objective, "clip": 0.03, "kl_penalty": 0.8, "entropy_bonus": 0.3}
    algorithm = PPO.classic(**SMALL_SETTINGS, **variant, gae_lambda=0.7, epochs=3, batch_size=12)
    state = make_random_state(algorithm, spec)
    batch = make_random_batch(spec, 6, 2)
    new_state, _ = run_update(algorithm, state, batch)

    actor, critic = get_weights(state.actor.network), get_weights(state.critic.network)
    advantage, target = compute_gae(critic, batch, 0.7)
    advantage = (advantage - advantage.mean()) / advantage.std()
    old = ReferencePolicy(actor, batch.obs, std, None)

    def compute_ratio(w):
        return np.exp(
            ReferencePolicy(w, batch.obs, std, None).log_prob(batch.action)
            - old.log_prob(batch.action)
        )

    def actor_loss(w):
        policy, rho = ReferencePolicy(w, batch.obs, std, None), compute_ratio(w)
        clipped = np.minimum(rho * advantage, np.clip(rho, 0.97, 1.03) * advantage)
        gain = clipped if objective == "clip" else rho * advantage - 0.8 * policy.kl(old)
        return -np.mean(gain + 0.3 * policy.entropy())

    for epoch in range(3):
        assert epoch == 0 or (abs(compute_ratio(actor) - 1) > 0.03).any()
        actor, critic = (
            apply_sgd_step(actor, actor_loss),
            apply_sgd_step(critic, make_value_loss(batch, target)),
        )
    assert_weights(new_state.critic.network, critic)
    assert_weights(new_state.actor.network, actor)


@pytest.mark.parametrize(("algorithm_class", "correlation"), [(TD3, 0.0), (DDPG, 0.8)])
def test_exploration_noise(algorithm_class, correlation):
    """Uniform in the warm-up; then Gaussian, independent across environments and dimensions."""
    noise = {"noise_correlation": correlation, "exploration_std": 0.1, "warmup": 5}
    algorithm = algorithm_class.classic(network="linear", envs=4000, **noise)
    state, obs = algorithm.init(CONTINUOUS, KEY), np.zeros((4000, 3), "f4")
    memory, keys = algorithm.memory(CONTINUOUS, KEY), jax.random.split(KEY, 3)
    act = jax.jit(
        lambda memory, step, key: algorithm.act(state, memory, obs, Clock(step, 9, 0), key)
    )

    warm, memory, _ = act(memory, 4, keys[0])
    first, memory, _ = act(memory, 5, keys[1])
    second, memory, _ = act(memory, 6, keys[2])
    assert stats.kstest(warm.ravel(), stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(second.ravel(), stats.norm(0, 0.1).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(second.T)[0, 1]) < 0.05
    assert_allclose(np.corrcoef(first.ravel(), second.ravel())[0, 1], correlation, atol=0.04)


def test_sac_target_entropy_decays_over_the_run():
    algorithm = SAC.classic(**SMALL_SETTINGS, target_entropy=0.6, entropy_fall=60, warmup=0)
    state = make_random_state(algorithm, CONTINUOUS)
    batch = make_random_batch(CONTINUOUS, 12)
    step = jax.jit(lambda clock: algorithm.update(state, batch, clock, KEY)[0].log_alpha.network)
    changes = [step(make_clock()._replace(step=np.int32(at))) for at in (0, 500)]
    assert_allclose(changes, [LEARNING_RATE, -LEARNING_RATE], atol=1e-5)
