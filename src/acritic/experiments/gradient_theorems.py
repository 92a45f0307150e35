"""Averages of sampled policy gradients, compared with the exact gradient."""

import numpy as np
from scipy.special import softmax

from acritic.algorithms.dpg import DPG
from acritic.algorithms.reinforce import Reinforce
from acritic.envs.exact import FiniteMDP, LinearQuadratic
from acritic.envs.resolution import resolve_env
from acritic.experiments import solvers
from acritic.experiments.gradients import (
    UNIT_LEARNING_RATE_SETTINGS,
    make_example_mdp,
    sample_gradients,
)
from acritic.experiments.multi_seed import measure_over_seeds
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_geometric_mean,
    plot_band,
)
from acritic.networks.layers import Linear, Quadratic

GAMMA = 0.9


def run(seeds: int = 8, episodes: int = 20_000) -> ExperimentResult:
    """Average the gradient over up to `episodes` episodes, for each of `seeds` random policies."""
    mdp = resolve_env(make_example_mdp())
    regulator = resolve_env(LinearQuadratic(noise=0.5))
    settings = UNIT_LEARNING_RATE_SETTINGS | {"gamma": GAMMA}
    reinforce = Reinforce.classic(network="tabular", stepwise=False, **settings)
    dpg = DPG.classic(network="linear", **settings)
    variants = {
        "stochastic": reinforce.replace(baseline=False),
        "with baseline": reinforce,
        "with baseline, no γ^n": reinforce.replace(gamma_n="off"),
        "deterministic": dpg,
        "deterministic, no γ^n": dpg.replace(gamma_n="off"),
    }
    episode_counts = np.unique(np.geomspace(1, episodes, 25).round().astype(int))

    def measure_errors(algorithm: Reinforce | DPG, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the running mean's relative error and its angle in degrees to the gradient."""
        rng = np.random.default_rng(seed)
        if isinstance(algorithm, DPG):
            env = regulator
            actor, critic, exact = _sample_linear_policy(env.jax_env, rng)
        else:
            env = mdp
            actor, critic, exact = _sample_softmax_policy(env.jax_env, rng)
        samples = sample_gradients(algorithm, env, actor, critic, episodes, seed)
        samples = samples[:, : len(exact)].reshape(episodes, -1)
        exact = exact.ravel()
        means = samples.cumsum(0)[episode_counts - 1] / episode_counts[:, None]
        exact_norm = np.linalg.norm(exact)
        cosines = means @ exact / (np.linalg.norm(means, axis=1) * exact_norm)
        relative_errors = np.linalg.norm(means - exact, axis=1) / exact_norm
        return relative_errors, np.degrees(np.arccos(cosines.clip(-1, 1)))

    results = measure_over_seeds(measure_errors, variants, range(seeds))
    errors = {name: values[:, 0] for name, values in results.items()}
    angles = {name: values[:, 1] for name, values in results.items()}

    title = f"The policy gradient theorems at γ = {GAMMA}: {seeds} random policies, 95% bands"
    figure, (left, right) = create_panels(title, 2, sharey=True)
    for name, algorithm in variants.items():
        axes = right if isinstance(algorithm, DPG) else left
        plot_band(axes, episode_counts, estimate_geometric_mean(errors[name]), name)
    for axes, panel_title in ((left, "reinforce on a finite MDP"), (right, "dpg on a regulator")):
        axes.plot(episode_counts, episode_counts**-0.5, label="1/√episodes", **EXACT_LINE_STYLE)
        axes.set(title=panel_title, xlabel="episodes averaged", xscale="log", yscale="log")
        axes.legend()
    left.set_ylabel("‖estimate - exact‖ / ‖exact‖")

    def summarise_variant(name: str) -> str:
        error = estimate_geometric_mean(errors[name][:, -1]).centre
        angle = estimate_geometric_mean(angles[name][:, -1]).centre
        return f"{name} {error:.1%} ({angle:.1f}°)"

    finding = (
        f"Error, and angle to the exact gradient, after {episodes:,} episodes: "
        f"{'; '.join(map(summarise_variant, variants))}."
    )
    numbers = {"episodes": episode_counts, "relative_error": errors, "angle_in_degrees": angles}
    return ExperimentResult(finding, numbers, figure)


def _sample_softmax_policy(mdp: FiniteMDP, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return random logits, their exact V, and their exact gradient without the terminal state."""
    logits = rng.normal(size=mdp.rewards.shape)
    values = solvers.mdp_values(mdp, softmax(logits, axis=1), GAMMA)
    return logits, values, solvers.mdp_gradient(mdp, logits, GAMMA)[:-1]


def _sample_linear_policy(lqr: LinearQuadratic, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the weights θ = -Kᵀ of a random stable gain K, those of its exact Q, and ∂J/∂θ."""
    gain = rng.uniform(0, 0.3, lqr.B.T.shape)
    # Q is quadratic in (x, a), so a regression on enough points finds its weights exactly.
    inputs = rng.normal(size=(50, 3))
    feature_count = Quadratic.count_features(3)
    identity = Linear(np.eye(feature_count), np.zeros(feature_count))  # type: ignore[arg-type]
    features = Quadratic(identity)(inputs)  # type: ignore[arg-type]
    q_values = solvers.lqr_action_values(lqr, gain, GAMMA, inputs[:, :2], inputs[:, 2:])
    q_weights = np.linalg.lstsq(np.c_[features, np.ones(len(q_values))], q_values)[0][:-1]
    return -gain.T, q_weights, -solvers.lqr_gradient(lqr, gain, GAMMA).T
