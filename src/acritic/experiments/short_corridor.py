"""Sutton and Barto's figures 13.1 and 13.2: REINFORCE where the optimal policy is stochastic."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from acritic.algorithms.base import ActorCriticState
from acritic.algorithms.reinforce import Reinforce
from acritic.envs.resolution import resolve_env
from acritic.experiments.multi_seed import measure_over_seeds, train_in_stages
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_median,
    plot_band,
)
from acritic.experiments.solvers import SHORT_CORRIDOR_BEST_P, short_corridor_return
from acritic.spaces.spec import Spec

INITIAL_P_RIGHT = 0.05
MAX_EPISODE_STEPS = 500
STEP_BUDGET_PER_EPISODE = 50  # only a run whose policy has collapsed needs more, and it is stopped


class LeftBiasedReinforce(Reinforce):
    """REINFORCE that starts by going right with probability `INITIAL_P_RIGHT`, as in the book."""

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        logits = jnp.log(jnp.array([[1 - INITIAL_P_RIGHT, INITIAL_P_RIGHT]]))
        state = super().init(spec, key)
        return eqx.tree_at(lambda state: state.actor.network.network.body.rows, state, logits)


def run(seeds: int = 100, episodes: int = 1000) -> ExperimentResult:
    """Train for `episodes` episodes with `seeds` seeds, at each of the book's learning rates."""
    env = resolve_env("acritic/ShortCorridor-v0", {"max_steps": MAX_EPISODE_STEPS})
    reinforce = LeftBiasedReinforce.classic(network="tabular", gamma=1.0, baseline=False)
    variants = {
        "α = 2⁻¹²": reinforce.replace(learning_rate=2**-12),
        "α = 2⁻¹³": reinforce.replace(learning_rate=2**-13),
        "α = 2⁻¹⁴": reinforce.replace(learning_rate=2**-14),
        "baseline, α = 2⁻⁹ and 2⁻⁶": reinforce.replace(
            baseline=True, learning_rate=2**-9, critic_learning_rate=2**-6
        ),
    }
    episode_grid = np.linspace(0, episodes, 51)
    steps = STEP_BUDGET_PER_EPISODE * episodes

    def measure_p_right(algorithm: Reinforce, seed: int) -> np.ndarray:
        """Return the probability of going right, interpolated at `episode_grid`."""
        episode_counts = [0]
        probabilities = [INITIAL_P_RIGHT]
        for engine in train_in_stages(algorithm, env, steps, seed, count=steps // 400):
            learner = engine.get_learner_state()
            logits = np.array(learner.state.actor.network.network.body.rows, float)
            episode_counts.append(int(learner.updates))  # there is one update per episode
            probabilities.append(softmax(logits)[0, 1])
            if episode_counts[-1] >= episodes:
                break
        return np.interp(episode_grid, episode_counts, probabilities)

    p_right = measure_over_seeds(measure_p_right, variants, range(seeds))
    returns = {name: short_corridor_return(p) for name, p in p_right.items()}
    medians = [estimate_median(curves) for curves in returns.values()]
    best = float(short_corridor_return(SHORT_CORRIDOR_BEST_P))

    title = f"REINFORCE on the short corridor: median of {seeds} runs, 95% bands"
    figure, (left, right) = create_panels(title, 2, sharey=True)
    names = list(variants)
    for axes, figure_number, indices in ((left, "13.1", (0, 1, 2)), (right, "13.2", (1, 3))):
        for index in indices:
            plot_band(axes, episode_grid, medians[index], names[index], color=f"C{index}")
        axes.axhline(best, label=f"best, {best:.2f}", **EXACT_LINE_STYLE)
        axes.set(title=f"figure {figure_number}", xlabel="episode", ylim=(-90, -8))
        axes.legend(loc="lower right")
    left.set_ylabel("the policy's exact expected return")

    plain, with_baseline = medians[1].centre, medians[3].centre
    collapsed = ", ".join(str(np.sum(curves[:, -1] < curves[:, 0])) for curves in returns.values())
    finding = (
        f"At episode {episode_grid[10]:.0f} the median return is {plain[10]:.1f} without a "
        f"baseline (α = 2⁻¹³) and {with_baseline[10]:.1f} with one; at {episodes:,} it is "
        f"{plain[-1]:.1f} and {with_baseline[-1]:.1f}, where the best is {best:.2f}. "
        f"Of {seeds} runs, {collapsed} ended below their start at α = 2⁻¹², 2⁻¹³, 2⁻¹⁴ and with "
        "the baseline."
    )
    numbers = {"episode": episode_grid, "p_right": p_right, "return": returns}
    return ExperimentResult(finding, numbers, figure)
