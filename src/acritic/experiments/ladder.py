"""From REINFORCE to the advantage actor-critic: which additions speed up learning, and where."""

import numpy as np
from scipy.special import softmax

from acritic.algorithm import Algorithm
from acritic.algorithms.a2c_q import A2CQ
from acritic.algorithms.actor_critic import ActorCritic
from acritic.algorithms.reinforce import Reinforce
from acritic.envs.exact import FiniteMDP
from acritic.envs.resolution import resolve_env
from acritic.experiments import solvers
from acritic.experiments.multi_seed import compute_stage_ends, run_in_threads
from acritic.experiments.result import ExperimentResult, create_panels, estimate_mean, plot_band
from acritic.experiments.sweeps import GridSearch, GridSearchResult

STAGE_COUNT = 20
GAMMA = 0.95
EPISODE_STEPS = 40  # with equal lengths, the vmapped runs all update at the same steps
LEARNING_RATES = tuple(2.0**power for power in range(-7, 2))
CRITIC_LEARNING_RATES = (0.03, 0.1, 0.3, 1.0)


def make_noisy_rooms() -> FiniteMDP:
    """Return six rooms with three doors each. A room's reward is from 0 to 2, plus noise."""
    rng = np.random.RandomState(0)
    next_states = rng.randint(6, size=(6, 3))
    rewards = rng.uniform(0, 2, (6, 1)).repeat(3, 1)
    return FiniteMDP(np.eye(6)[next_states], rewards, np.full(6, 1 / 6), None, EPISODE_STEPS, 1.0)


def make_chain() -> FiniteMDP:
    """Return six states. Returning to the first gives 0.4, and advancing gives 1 in the last."""
    next_states = [[0, min(state + 1, 5)] for state in range(6)]
    rewards = [[0.4, 0]] * 5 + [[0.4, 1]]
    return FiniteMDP(np.eye(6)[next_states], rewards, np.full(6, 1 / 6), None, EPISODE_STEPS)


def make_lock() -> FiniteMDP:
    """Return a combination lock, whose only reward is 100 for six correct actions in a row."""
    next_states = [[6, min(state + 1, 6)] for state in range(7)]
    rewards = np.zeros((7, 2))
    rewards[5, 1] = 100
    return FiniteMDP(np.eye(7)[next_states], rewards, np.eye(7)[0], None, max_steps=6)


MDPS = {"noisy rooms": make_noisy_rooms(), "chain": make_chain(), "lock": make_lock()}


def run(
    seeds: int = 128, steps: int = 4000, tuning_runs: int = 64, tasks: tuple[str, ...] = (*MDPS,)
) -> ExperimentResult:
    """Tune each method's learning rates on each MDP, and measure its regret during training.

    Args:
        seeds: The number of runs with the best learning rates.
        steps: The length of a run.
        tuning_runs: The number of runs of a method at each of `LEARNING_RATES`.
        tasks: The keys of `MDPS` to train on.
    """
    reinforce = Reinforce.classic(network="tabular", gamma=GAMMA)
    actor_critic = ActorCritic.classic(network="tabular", gamma=GAMMA)
    a2c_q = A2CQ.classic(network="tabular", gamma=GAMMA)
    methods = {
        "REINFORCE": (reinforce, (0.0,)),  # the baseline V stays at 0
        "baseline": (reinforce, CRITIC_LEARNING_RATES),
        "bootstrapping": (actor_critic, CRITIC_LEARNING_RATES),
        "advantage": (a2c_q.replace(critic_target="expected"), CRITIC_LEARNING_RATES),
        "advantage (max)": (a2c_q, CRITIC_LEARNING_RATES),
    }
    envs = {mdp: resolve_env(MDPS[mdp]) for mdp in tasks}

    def tune_method(
        mdp: str, algorithm: Algorithm, critic_rates: tuple[float, ...]
    ) -> GridSearchResult:
        grid = {"learning_rate": LEARNING_RATES, "critic_learning_rate": critic_rates}
        # Every method gets the same number of runs, so REINFORCE, the noisiest, gets most seeds.
        tuning_seed_count = tuning_runs // len(critic_rates)
        search = GridSearch(envs[mdp], steps, STAGE_COUNT, seeds, tuning_seed_count)
        return search.find_best(algorithm, grid, lambda logits: compute_regret(MDPS[mdp], logits))

    cases = {(mdp, name): (mdp, *methods[name]) for name in methods for mdp in envs}
    best = run_in_threads(tune_method, cases)
    stage_ends = compute_stage_ends(steps, STAGE_COUNT)
    regrets = {
        mdp: {name: compute_regret(MDPS[mdp], best[mdp, name].tables) for name in methods}
        for mdp in envs
    }

    title = f"Tables and plain SGD, each at its best step sizes: mean of {seeds} seeds, 95% bands"
    figure, panels = create_panels(title, len(envs), sharey=True)
    for axes, mdp in zip(panels, envs, strict=True):
        for name, style in zip(methods, ("-", "--", "-", "--", ":"), strict=True):
            plot_band(axes, stage_ends, estimate_mean(regrets[mdp][name]), name, linestyle=style)
        axes.set(title=mdp, xlabel="environment steps", ylim=(0, 100))
    panels[0].set_ylabel("regret, in % of the first policy's")
    panels[-1].legend()

    def summarise_mdp(mdp: str) -> str:
        means = (f"{name} {estimate_mean(regrets[mdp][name].mean(1)):.1f}" for name in methods)
        return f"{mdp.capitalize()}: {'; '.join(means)}."

    finding = f"Mean regret over {steps:,} steps, in % of the first policy's. "
    finding += " ".join(map(summarise_mdp, envs))
    settings = {mdp: {name: best[mdp, name].settings for name in methods} for mdp in envs}
    numbers = {"step": stage_ends, "regret": regrets, "settings": settings}
    return ExperimentResult(finding, numbers, figure)


def compute_regret(mdp: FiniteMDP, logits: np.ndarray) -> np.ndarray:
    """Return the regret of each policy `logits[..., state, action]`, in % of the uniform policy's.

    Regret is the optimal return minus the policy's return.
    """
    optimal_return = mdp.start @ solvers.mdp_optimal_action_values(mdp, GAMMA).max(1)
    tables = np.zeros_like(mdp.rewards)[None], logits.reshape(-1, *mdp.rewards.shape)
    policies = softmax(np.concatenate(tables), axis=-1)
    uniform_return, *returns = (solvers.mdp_return(mdp, policy, GAMMA) for policy in policies)
    regrets = optimal_return - np.reshape(returns, logits.shape[:-2])
    return 100 * regrets / (optimal_return - uniform_return)
