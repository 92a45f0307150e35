"""Entropy-regularised bandits, whose optimal policy is π ∝ exp(R/α)."""

import numpy as np
from scipy.special import softmax

from acritic.algorithms.actor_critic import ActorCritic
from acritic.algorithms.sac import SAC
from acritic.envs.exact import ContinuousBandit, FiniteMDP
from acritic.envs.resolution import resolve_env
from acritic.experiments.multi_seed import measure_over_seeds, train_policies
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_mean,
    plot_error_bars,
)

REWARDS = np.array([1.0, 0.5, 0.0])
ALPHAS = (0.1, 0.2, 0.5, 1.0, 2.0)


def run(seeds: int = 5, steps: int = 6000) -> ExperimentResult:
    """Train actor-critic and SAC for `steps` vector steps, with `seeds` seeds at each α."""
    to_terminal = np.broadcast_to([0.0, 1.0], (2, len(REWARDS), 2))
    mdp = FiniteMDP(to_terminal, [REWARDS, REWARDS], start=[1, 0], terminal=[0, 1])
    discrete_bandit = resolve_env(mdp)
    # R = -(a - 4)². The action bounds are many σ away from the optimum, for every α.
    continuous_bandit = resolve_env(ContinuousBandit(dimensions=1, bound=10))
    # The learning rates decay to 0, so that the last policy is the fixed point without noise.
    actor_critic = ActorCritic.classic(
        network="tabular", envs=8, learning_rate=2.0, critic_learning_rate=0.1
    ).replace(learning_rate_decay=1.0)
    sac = SAC.classic(
        network="linear", learn_alpha=False, learning_rate=0.01, critic_learning_rate=0.3
    ).replace(learning_rate_decay=1.0, batch_size=64, warmup=steps // 5)

    def measure_policies(alpha: float, seed: int) -> list[float]:
        """Return actor-critic's probability of each arm, followed by SAC's σ."""
        regularised = actor_critic.replace(entropy_bonus=alpha)
        (discrete,) = train_policies(regularised, discrete_bandit, 8 * steps, seed)
        (continuous,) = train_policies(sac.replace(alpha=alpha), continuous_bandit, steps, seed)
        return [*discrete.probabilities(0), continuous.mean_and_std(0)[1].item()]

    results = measure_over_seeds(measure_policies, {alpha: alpha for alpha in ALPHAS}, range(seeds))
    table = np.stack(list(results.values()), axis=1)  # [seed, α, measurement]
    probabilities, std = table[..., :-1], table[..., -1]
    alphas = np.array(ALPHAS)

    title = f"The entropy bonus on bandits: mean of {seeds} seeds, 95% intervals"
    figure, (left, right) = create_panels(title, 2)
    dense_alphas = np.geomspace(0.8 * ALPHAS[0], 1.25 * ALPHAS[-1])
    lines = left.plot(dense_alphas, _compute_boltzmann_policy(dense_alphas), **EXACT_LINE_STYLE)
    lines[0].set_label("π ∝ exp(R/α)")
    for arm, reward in enumerate(REWARDS):
        plot_error_bars(left, alphas, estimate_mean(probabilities[..., arm]), f"R = {reward:g}")
    left.set(title="actor-critic, three arms", ylabel="probability")
    right.plot(dense_alphas, np.sqrt(dense_alphas / 2), label="σ = √(α/2)", **EXACT_LINE_STYLE)
    plot_error_bars(right, alphas, estimate_mean(std), "learned")
    right.set(title="sac, R = -(a - 4)²", ylabel="σ of the action")
    for axes in (left, right):
        axes.set(xlabel="α", xscale="log")
        axes.set_xticks(ALPHAS, [f"{alpha:g}" for alpha in ALPHAS])
        axes.legend(fontsize="small")

    exact = {"probabilities": _compute_boltzmann_policy(alphas), "std": np.sqrt(alphas / 2)}
    probability_error = np.abs(probabilities - exact["probabilities"]).max()
    finding = (
        f"Over α from {ALPHAS[0]:g} to {ALPHAS[-1]:g} and every seed, actor-critic's probabilities "
        f"are within {probability_error:.3f} of the Boltzmann policy, "
        f"and SAC's σ is within {np.abs(std / exact['std'] - 1).max():.1%} of √(α/2)."
    )
    numbers = {"alpha": alphas, "probabilities": probabilities, "std": std, "exact": exact}
    return ExperimentResult(finding, numbers, figure)


def _compute_boltzmann_policy(alphas: np.ndarray) -> np.ndarray:
    return softmax(REWARDS / alphas[:, None], axis=1)
