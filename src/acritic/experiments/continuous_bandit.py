"""Deterministic against score-function gradients, on the bandit of Silver et al. 2014."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg

from acritic.algorithm import Algorithm
from acritic.algorithms.actor_critic import ActorCritic
from acritic.algorithms.base import ActorCriticState, GradientBasedAlgorithm
from acritic.algorithms.dpg import DPG
from acritic.algorithms.online import OnlineSamples
from acritic.clock import Clock
from acritic.envs.exact import ContinuousBandit
from acritic.envs.resolution import resolve_env
from acritic.experiments import solvers
from acritic.experiments.multi_seed import run_in_threads
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_median,
    plot_band,
)
from acritic.experiments.sweeps import GridSearch, GridSearchResult, SettingsGrid
from acritic.transition import Transition
from acritic.types import Metrics

TARGET_COST = 0.01  # as a fraction of the initial cost
SGD_GRID = {
    "learning_rate": tuple(2 ** (power / 2) for power in range(-14, -3)),
    "critic_learning_rate": (0.3, 1.0),
}
FITTED_GRID = {"learning_rate": (0.25, 0.35, 0.5, 0.7, 1.0), "critic_learning_rate": (0.0,)}
SGD_STDS = (0.25, 0.5, 1.0, 2.0)
FITTED_STDS = (0.01, 0.1, 1.0)


class LeastSquaresCriticMixin(GradientBasedAlgorithm):
    """Before each update, fits a critic that is linear in its weights to the batch's rewards."""

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        critic = state.critic.network
        samples = OnlineSamples(batch.obs, batch.action, batch.step, batch.reward)
        # The loss is quadratic, so one step of Newton's method reaches its minimum.
        gradient_fn = jax.grad(lambda network: self.critic_loss(network, samples))
        gradient, hessian_product = jax.linearize(gradient_fn, critic)
        critic = jax.tree.map(jnp.subtract, critic, cg(hessian_product, gradient, maxiter=50)[0])
        state = state._replace(critic=state.critic.with_network(critic))
        return super().update(state, batch, clock, key)


class FittedDPG(LeastSquaresCriticMixin, DPG):
    """DPG with a least-squares critic."""


class FittedActorCritic(LeastSquaresCriticMixin, ActorCritic):
    """Actor-critic with a least-squares baseline."""


_TABULAR: dict[str, Any] = {"network": "tabular"}
_COMPATIBLE = _TABULAR | {"compatible_critic": True}
_FIXED_STD = _TABULAR | {"std": "fixed"}
# In a one-step episode δ = r - V, so actor-critic is REINFORCE with a baseline, in batches.
METHODS: dict[str, tuple[Algorithm, SettingsGrid]] = {
    "deterministic": (DPG.classic(**_COMPATIBLE), SGD_GRID | {"exploration_std": SGD_STDS}),
    "score, learned σ": (ActorCritic.classic(**_TABULAR), SGD_GRID | {"initial_std": SGD_STDS}),
    "score, fixed σ": (ActorCritic.classic(**_FIXED_STD), SGD_GRID | {"initial_std": SGD_STDS}),
    "fitted deterministic": (
        FittedDPG.classic(**_COMPATIBLE),
        FITTED_GRID | {"exploration_std": FITTED_STDS},
    ),
    "fitted score": (
        FittedActorCritic.classic(**_TABULAR),
        FITTED_GRID | {"initial_std": FITTED_STDS},
    ),
}


def run(
    seeds: int = 31,
    batches: int = 600,
    tuning_seeds: int = 2,
    dimensions: tuple[int, ...] = (10, 25, 50),
) -> ExperimentResult:
    """Tune each of `METHODS`, and count the actions that it needs to reach `TARGET_COST`.

    Args:
        seeds: The number of runs with the best settings.
        batches: The number of updates in a run, each on 2m actions. Fitted methods get a tenth.
        tuning_seeds: The number of runs at each point of a method's grid.
        dimensions: The action dimensions m to compare.
    """
    envs = {m: resolve_env("acritic/ContinuousBandit-v0", {"dimensions": m}) for m in dimensions}

    def tune_method(m: int, algorithm: Algorithm, grid: SettingsGrid) -> GridSearchResult:
        batch_count = batches // 10 if isinstance(algorithm, LeastSquaresCriticMixin) else batches
        search = GridSearch(envs[m], 2 * m * batch_count, batch_count, seeds, tuning_seeds)
        return search.find_best(
            algorithm.replace(envs=2 * m),
            grid,
            lambda tables: _compute_relative_costs(envs[m].jax_env, tables) > TARGET_COST,
        )

    cases = {(m, name): (m, *METHODS[name]) for name in METHODS for m in envs}
    best = run_in_threads(tune_method, cases)
    costs = {
        m: {name: _compute_relative_costs(env.jax_env, best[m, name].tables) for name in METHODS}
        for m, env in envs.items()
    }
    action_counts = {
        m: {name: 2 * m * _count_batches_to_target(costs[m][name]) for name in METHODS}
        for m in envs
    }

    title = f"A quadratic bandit, at the best step sizes: median of {seeds} seeds, 95% bands"
    figure, panels = create_panels(title, len(dimensions), sharey=True)
    for axes, m in zip(panels, dimensions, strict=True):
        for name, curves in costs[m].items():
            actions_tried = 2 * m * np.arange(1, curves.shape[1] + 1)
            plot_band(axes, actions_tried, estimate_median(curves), name)
        axes.axhline(TARGET_COST, **EXACT_LINE_STYLE)
        axes.set(title=f"{m} dimensions", xlabel="actions tried", xscale="log", yscale="log")
        axes.set_ylim(1e-4, 3)
    panels[0].set_ylabel("cost of the mean action / its first cost")
    panels[-1].legend(loc="lower left", fontsize="small")

    def summarise_method(name: str) -> str:
        medians = (f"{np.median(action_counts[m][name]):,.0f}" for m in dimensions)
        return f"{name} {' / '.join(medians)}"

    finding = (
        f"Actions until the cost is {TARGET_COST:.0%} of the first, in "
        f"{' / '.join(map(str, dimensions))} dimensions: "
        f"{'; '.join(map(summarise_method, METHODS))}."
    )
    settings = {m: {name: best[m, name].settings for name in METHODS} for m in envs}
    numbers = {"cost": costs, "actions_to_goal": action_counts, "settings": settings}
    return ExperimentResult(finding, numbers, figure)


def _compute_relative_costs(bandit: ContinuousBandit, tables: np.ndarray) -> np.ndarray:
    """Return each mean action's cost over the initial cost, or infinity for a diverged run."""
    costs = solvers.bandit_expected_cost(bandit, tables[..., 0, :])
    return np.nan_to_num(costs / solvers.bandit_expected_cost(bandit, 0), nan=np.inf, posinf=np.inf)


def _count_batches_to_target(costs: np.ndarray) -> np.ndarray:
    is_reached = costs <= TARGET_COST
    return np.where(is_reached.any(-1), is_reached.argmax(-1) + 1, np.inf)
