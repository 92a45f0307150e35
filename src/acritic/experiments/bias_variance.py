"""The bias and the variance of the policy gradient, for each estimator of the advantage."""

import numpy as np
from scipy.special import softmax

from acritic.algorithm import Algorithm
from acritic.algorithms.a2c import A2C
from acritic.algorithms.a2c_q import A2CQ
from acritic.algorithms.actor_critic import ActorCritic
from acritic.algorithms.reinforce import Reinforce
from acritic.envs.exact import FiniteMDP
from acritic.envs.resolution import resolve_env
from acritic.experiments import solvers
from acritic.experiments.gradients import (
    UNIT_LEARNING_RATE_SETTINGS,
    make_example_mdp,
    sample_gradients,
)
from acritic.experiments.multi_seed import measure_over_seeds
from acritic.experiments.result import (
    ExperimentResult,
    create_panels,
    estimate_geometric_mean,
    estimate_mean,
    plot_error_bars,
)

CRITIC_ERROR_STDS = {"exact critic": 0.0, "critic off by N(0, 1)": 1.0}


def run(seeds: int = 8, episodes: int = 20_000) -> ExperimentResult:
    """Measure each estimator on `episodes` episodes of each of `seeds` random policies."""
    mdp = make_example_mdp()
    env = resolve_env(mdp)
    # A2C omits the factor γ^n. With γ = 1, that can't be mistaken for its estimator's bias.
    settings = UNIT_LEARNING_RATE_SETTINGS | {"network": "tabular", "gamma": 1.0}
    variants = {
        "Monte Carlo": Reinforce.classic(baseline=False, stepwise=False, **settings),
        "with baseline": Reinforce.classic(stepwise=False, **settings),
        **{f"GAE({lam})": A2C.classic(gae_lambda=lam, **settings) for lam in (0.9, 0.7, 0.4)},
        "TD": ActorCritic.classic(**settings),
        "Q critic, expected": A2CQ.classic(critic_target="expected", **settings),
        "Q critic, max": A2CQ.classic(**settings),
    }

    def measure_moments(algorithm: Algorithm, seed: int) -> list[tuple[float, float]]:
        """Return the relative squared bias and variance, for each of `CRITIC_ERROR_STDS`."""
        rng = np.random.default_rng(seed)
        logits = rng.normal(size=mdp.rewards.shape)
        exact_gradient = solvers.mdp_gradient(mdp, logits, 1.0)[~mdp.terminal]
        critic = _compute_critic_fixed_point(algorithm, mdp, softmax(logits, axis=1))
        # Draw one error per state, so that V critics and Q critics get the same errors.
        noise = (rng.normal(size=len(logits)) * ~mdp.terminal)[:, None]
        moments = []
        for std in CRITIC_ERROR_STDS.values():
            samples = sample_gradients(algorithm, env, logits, critic + std * noise, episodes, seed)
            errors = (samples[:, ~mdp.terminal] - exact_gradient) / np.linalg.norm(exact_gradient)
            variance = errors.var(0, ddof=1).sum()
            # Subtract the variance of the sample mean, which would otherwise count as bias.
            moments.append((np.square(errors.mean(0)).sum() - variance / episodes, variance))
        return moments

    results = measure_over_seeds(measure_moments, variants, range(seeds))
    # Each has shape [critic, seed, variant].
    squared_biases, variances = np.array(list(results.values())).T
    title = f"One episode's gradient on a finite MDP: {seeds} random policies, 95% intervals"
    figure, (left, right) = create_panels(title, 2)
    for index, label in enumerate(CRITIC_ERROR_STDS):
        positions = np.arange(len(variants)) + 0.2 * index - 0.1
        plot_error_bars(left, positions, estimate_mean(squared_biases[index]), label)
        plot_error_bars(right, positions, estimate_geometric_mean(variances[index]), label)
    left.set_ylabel("bias² / ‖exact gradient‖²")
    right.set(ylabel="variance / ‖exact gradient‖²", yscale="log")
    for axes in (left, right):
        axes.set_xticks(range(len(variants)), list(variants), rotation=30, ha="right")
    right.legend()

    def summarise_variant(name: str) -> str:
        squared_bias, variance = results[name][:, 1].T
        mean_variance = estimate_geometric_mean(variance).centre
        return f"{name} {estimate_mean(squared_bias):z.3f} and {mean_variance:.0f}"

    reported = "Monte Carlo", "with baseline", "GAE(0.7)", "TD", "Q critic, expected"
    finding = (
        "Relative bias² and variance with an inexact critic: "
        f"{'; '.join(map(summarise_variant, reported))}. "
        f"With exact critics, bias² is {results['TD'][:, 0, 0].mean():z.3f} for TD and "
        f"{results['Q critic, max'][:, 0, 0].mean():.3f} for the Q critic's max target."
    )
    numbers = {
        quantity: {
            critic: {name: values[:, critic_index, index] for name, values in results.items()}
            for critic_index, critic in enumerate(CRITIC_ERROR_STDS)
        }
        for index, quantity in enumerate(("squared_bias", "variance"))
    }
    return ExperimentResult(finding, numbers, figure)


def _compute_critic_fixed_point(
    algorithm: Algorithm, mdp: FiniteMDP, policy: np.ndarray
) -> np.ndarray:
    """Return the table that the critic of `algorithm` converges to under `policy`."""
    if not isinstance(algorithm, A2CQ):
        return solvers.mdp_values(mdp, policy, 1.0)[:, None]
    if algorithm.critic_target == "max":
        return solvers.mdp_optimal_action_values(mdp, 1.0)
    return solvers.mdp_action_values(mdp, policy, 1.0)
