"""A critic's estimate of a policy's return, against the true return (Fujimoto et al. 2018)."""

import numpy as np

from acritic.algorithm import Algorithm
from acritic.algorithms.ddpg import DDPG
from acritic.algorithms.td3 import TD3
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.experiments.multi_seed import (
    SMALL_OFF_POLICY_SETTINGS,
    compute_stage_ends,
    measure_over_seeds,
    train_in_stages,
)
from acritic.experiments.result import (
    EXACT_LINE_STYLE,
    ExperimentResult,
    create_panels,
    estimate_mean,
    plot_band,
)
from acritic.experiments.value_estimates import compute_learned_and_true_values

STAGE_COUNT = 20
SECOND_HALF = slice(STAGE_COUNT // 2, None)  # the critics' initial values no longer matter here


def run(seeds: int = 10, steps: int = 10_000) -> ExperimentResult:
    """Train with each critic target on Pendulum-v1, for `steps` steps with `seeds` seeds."""
    env = resolve_env("Pendulum-v1")
    vec_env = JaxVecEnv.from_resolved_env(env)
    settings = SMALL_OFF_POLICY_SETTINGS | {"warmup": steps // 10}
    # Without smoothing and delay, TD3 differs from DDPG only in the critic's target.
    clipped_double_q = TD3.classic(smoothing_std=0.0, policy_delay=1, **settings)
    variants = {
        "DDPG": DDPG.classic(**settings),
        "double Q": clipped_double_q.replace(critic_target="double"),
        "clipped double Q": clipped_double_q,
    }

    def measure_values(algorithm: Algorithm, seed: int) -> list[np.ndarray]:
        values = []
        for engine in train_in_stages(algorithm, env, steps, seed, STAGE_COUNT):
            params = engine.get_learner_state().get_policy_params()
            values.append(compute_learned_and_true_values(vec_env, params, algorithm.gamma, seed))
        return values

    results = measure_over_seeds(measure_values, variants, range(seeds))
    stage_ends = compute_stage_ends(steps, STAGE_COUNT)
    learned = {name: values[..., 0] for name, values in results.items()}
    true = {name: values[..., 1] for name, values in results.items()}
    late_errors = {name: (learned[name] - true[name])[:, SECOND_HALF] for name in variants}

    title = f"Values of Pendulum-v1's start states: mean of {seeds} seeds, 95% bands"
    figure, (left, right) = create_panels(title, 2)
    for index, name in enumerate(variants):
        color = f"C{index}"
        plot_band(left, stage_ends, estimate_mean(learned[name]), name, color=color)
        plot_band(left, stage_ends, estimate_mean(true[name]), None, color=color, linestyle=":")
        late_error = estimate_mean(late_errors[name])
        plot_band(right, stage_ends[SECOND_HALF], late_error, name, color=color)
    right.axhline(0, **EXACT_LINE_STYLE)
    left.set(title="learned (solid) and true (dotted)", ylabel="discounted return")
    right.set(title="the second half of the run", ylabel="learned - true")
    for axes in (left, right):
        axes.set_xlabel("environment steps")
        axes.legend()

    summaries = (f"{name} {estimate_mean(late_errors[name].mean(1)):+.1f}" for name in variants)
    mean_true_value = np.mean([values[:, SECOND_HALF] for values in true.values()])
    finding = (
        "Learned minus true value over the run's second half, where the truth is about "
        f"{mean_true_value:.0f}: {'; '.join(summaries)}."
    )
    return ExperimentResult(finding, {"step": stage_ends, "learned": learned, "true": true}, figure)
