"""Exact solutions, in float64, of the environments in `acritic.envs.exact`.

J is the expected discounted return from the start of an episode, and `gamma` is the discount
factor γ. Time limits are ignored, as they are by an algorithm that bootstraps at truncation.

For a `FiniteMDP`, `policy` is the table π[state, action]. V, Q and μ are 0 in terminal states. The
`mdp_` functions raise `AcriticError` if `policy` has the wrong shape, or if `gamma` is 1 and some
episodes never end.

For a `LinearQuadratic`, `gain` is the matrix K[action, state] of the policy a = -Kx. The `lqr_`
functions raise `AcriticError` if `gain` has the wrong shape, or if the cost is infinite.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from scipy.special import entr, softmax

from acritic.envs.exact import ContinuousBandit, FiniteMDP, LinearQuadratic
from acritic.errors import AcriticError

# The short corridor

SHORT_CORRIDOR_BEST_P = 2 - math.sqrt(2)


def short_corridor_return(p: ArrayLike) -> np.ndarray:
    """Return J at γ = 1, for each probability `p` of going right. At 0 and 1, J is -∞."""
    p = np.asarray(p, dtype=np.float64)
    with np.errstate(divide="ignore"):
        return -2 * (2 - p) / (p * (1 - p))


# Finite MDPs


def mdp_values(mdp: FiniteMDP, policy: ArrayLike, gamma: float) -> np.ndarray:
    """Return the state values V[s] of `policy`, which solve V = r_π + γ P_π V."""
    policy = np.asarray(policy, dtype=np.float64)
    bellman_matrix = _build_bellman_matrix(mdp, policy, gamma)
    return np.linalg.solve(bellman_matrix, (policy * mdp.rewards).sum(axis=1))


def mdp_action_values(mdp: FiniteMDP, policy: ArrayLike, gamma: float) -> np.ndarray:
    """Return the action values of `policy`: Q[s, a] = r + γ E V(s')."""
    return mdp.rewards + gamma * mdp.transitions @ mdp_values(mdp, policy, gamma)


def mdp_return(mdp: FiniteMDP, policy: ArrayLike, gamma: float) -> float:
    """Return the expected return of `policy`: J = E V(s₀)."""
    return float(mdp.start @ mdp_values(mdp, policy, gamma))


def mdp_visits(mdp: FiniteMDP, policy: ArrayLike, gamma: float) -> np.ndarray:
    """Return the unnormalised discounted visit counts of `policy`: μ[s] = Σ_n γⁿ P(s_n = s)."""
    policy = np.asarray(policy, dtype=np.float64)
    return np.linalg.solve(_build_bellman_matrix(mdp, policy, gamma).T, mdp.start)


def mdp_gradient(mdp: FiniteMDP, logits: ArrayLike, gamma: float) -> np.ndarray:
    """Return ∂J/∂logits[s, a] = μ(s) π(a|s) (Q(s,a) - V(s)), for π = softmax(logits)."""
    policy = softmax(np.asarray(logits, dtype=np.float64), axis=-1)
    advantages = mdp_action_values(mdp, policy, gamma) - mdp_values(mdp, policy, gamma)[:, None]
    return mdp_visits(mdp, policy, gamma)[:, None] * policy * advantages


def mdp_optimal_action_values(mdp: FiniteMDP, gamma: float) -> np.ndarray:
    """Return the optimal action values Q*[s, a]."""

    def make_greedy_policy(q: np.ndarray) -> np.ndarray:
        # Split ties evenly, so that at γ = 1 the policy doesn't loop for ever at no cost.
        is_best = q >= q.max(axis=1, keepdims=True) - 1e-12 * np.abs(q).max()
        return is_best / is_best.sum(axis=1, keepdims=True)

    return _run_policy_iteration(mdp, gamma, alpha=0, improve_fn=make_greedy_policy)


def mdp_soft_optimal_policy(mdp: FiniteMDP, gamma: float, alpha: float) -> np.ndarray:
    """Return π ∝ exp(Q_soft / α), which maximises the return plus α times each step's entropy.

    Raises:
        AcriticError: If `alpha` is not positive.
    """
    if not alpha > 0:
        raise AcriticError(f"alpha must be positive, not {alpha}.")

    def make_boltzmann_policy(q: np.ndarray) -> np.ndarray:
        return softmax(q / alpha, axis=1)

    soft_q = _run_policy_iteration(mdp, gamma, alpha, improve_fn=make_boltzmann_policy)
    return make_boltzmann_policy(soft_q)


def _run_policy_iteration(
    mdp: FiniteMDP, gamma: float, alpha: float, improve_fn: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Alternate `improve_fn` and evaluation with an entropy bonus `alpha`, until Q converges."""
    q = np.zeros_like(mdp.rewards)
    for _ in range(1000):
        policy = improve_fn(q)
        rewards = (policy * mdp.rewards + alpha * entr(policy)).sum(axis=1) * ~mdp.terminal
        values = np.linalg.solve(_build_bellman_matrix(mdp, policy, gamma), rewards)
        previous_q = q
        q = mdp.rewards + gamma * mdp.transitions @ values
        if np.abs(q - previous_q).max() <= 1e-10 * np.abs(q).max():
            return q
    raise AcriticError(f"Policy iteration didn't converge at gamma={gamma}. Use a smaller gamma.")


def _build_bellman_matrix(mdp: FiniteMDP, policy: np.ndarray, gamma: float) -> np.ndarray:
    """Return I - γ P_π, where P_π omits the transitions into terminal states."""
    if policy.shape != mdp.rewards.shape:
        raise AcriticError(f"policy must have shape {mdp.rewards.shape}, not {policy.shape}.")
    transitions = gamma * np.einsum("sa,sat->st", policy, mdp.transitions) * ~mdp.terminal
    if gamma >= 1 and _compute_spectral_radius(transitions) > 1 - 1e-9:
        raise AcriticError(f"Some episodes never end, so gamma must be below 1, not {gamma}.")
    return np.eye(len(transitions)) - transitions


# The linear-quadratic regulator


def lqr_optimal_gain(lqr: LinearQuadratic, gamma: float) -> np.ndarray:
    """Return the optimal gain K, from the Riccati equation with A and B scaled by √γ."""
    A, B = math.sqrt(gamma) * lqr.A, math.sqrt(gamma) * lqr.B
    try:
        P = scipy.linalg.solve_discrete_are(A, B, lqr.Q, lqr.R)
    except np.linalg.LinAlgError as error:
        raise AcriticError("No gain makes this regulator stable: check A and B.") from error
    return np.linalg.solve(lqr.R + B.T @ P @ B, B.T @ P @ A)


def lqr_values(lqr: LinearQuadratic, gain: ArrayLike, gamma: float, x: ArrayLike) -> np.ndarray:
    """Return V(x) = -(xᵀPx + the cost of all future noise), for states x[..., state]."""
    P = _solve_cost_to_go(lqr, gain, gamma)
    return -_evaluate_quadratic(P, x) - _sum_future_noise(lqr, gamma) * np.trace(P)


def lqr_action_values(
    lqr: LinearQuadratic, gain: ArrayLike, gamma: float, x: ArrayLike, a: ArrayLike
) -> np.ndarray:
    """Return Q(x, a) = r + γ E V(x'), for states x[..., state] and actions a[..., action]."""
    P = _solve_cost_to_go(lqr, gain, gamma)
    expected_next = np.asarray(x) @ lqr.A.T + np.asarray(a) @ lqr.B.T
    cost = (
        _evaluate_quadratic(lqr.Q, x)
        + _evaluate_quadratic(lqr.R, a)
        + gamma * _evaluate_quadratic(P, expected_next)
    )
    return -cost - _sum_future_noise(lqr, gamma) * np.trace(P)


def lqr_return(lqr: LinearQuadratic, gain: ArrayLike, gamma: float) -> float:
    """Return the expected return J = E V(x₀), with x₀ ~ N(0, I)."""
    return float(
        -(1 + _sum_future_noise(lqr, gamma)) * np.trace(_solve_cost_to_go(lqr, gain, gamma))
    )


def lqr_gradient(lqr: LinearQuadratic, gain: ArrayLike, gamma: float) -> np.ndarray:
    """Return the deterministic policy gradient ∂J/∂K = -Σ_n γⁿ E[∇_a Q(x_n, -Kx_n) x_nᵀ]."""
    K = np.asarray(gain, dtype=np.float64)
    P = _solve_cost_to_go(lqr, gain, gamma)
    # ∇_a Q = slope·x, and covariance = Σ_n γⁿ E[x_n x_nᵀ].
    slope = 2 * (lqr.R @ K - gamma * lqr.B.T @ P @ (lqr.A - lqr.B @ K))
    sources = (1 + _sum_future_noise(lqr, gamma)) * np.eye(len(P))
    covariance = scipy.linalg.solve_discrete_lyapunov(_build_closed_loop(lqr, K, gamma), sources)
    return -slope @ covariance


def _solve_cost_to_go(lqr: LinearQuadratic, gain: ArrayLike, gamma: float) -> np.ndarray:
    """Return the matrix P that solves P = Q + KᵀRK + γ (A - BK)ᵀ P (A - BK)."""
    K = np.asarray(gain, dtype=np.float64)
    loop = _build_closed_loop(lqr, K, gamma)
    return scipy.linalg.solve_discrete_lyapunov(loop.T, lqr.Q + K.T @ lqr.R @ K)


def _build_closed_loop(lqr: LinearQuadratic, K: np.ndarray, gamma: float) -> np.ndarray:
    """Return √γ (A - BK), whose spectral radius must be below 1 for the cost to be finite."""
    if K.shape != lqr.B.T.shape:
        raise AcriticError(f"gain must have shape {lqr.B.T.shape}, not {K.shape}.")
    loop = math.sqrt(gamma) * (lqr.A - lqr.B @ K)
    if _compute_spectral_radius(loop) >= 1:
        raise AcriticError(
            f"gain={K.tolist()} is unstable, so its cost is infinite. "
            "Use a stable gain, such as that of lqr_optimal_gain."
        )
    return loop


def _sum_future_noise(lqr: LinearQuadratic, gamma: float) -> float:
    """Return Σ_{n≥1} γⁿ σ², where σ is the standard deviation of the process noise."""
    if not lqr.noise:
        return 0.0
    if gamma >= 1:
        raise AcriticError(
            f"With noise, the cost is infinite at gamma={gamma}. Use a gamma below 1."
        )
    return lqr.noise**2 * gamma / (1 - gamma)


# The continuous bandit


def bandit_best_action(bandit: ContinuousBandit, context: ArrayLike | None = None) -> np.ndarray:
    """Return the action whose cost is 0, for each `context` or by default for the mean context."""
    if context is None or not bandit.contexts:
        return bandit.centre.copy()
    return bandit.centre + np.asarray(context) @ bandit.W.T


def bandit_expected_cost(
    bandit: ContinuousBandit,
    mean: ArrayLike,
    std: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Return the expected cost -J of the policy a ~ N(mean + weights·context, diag std²).

    Any action bound is ignored. Leading axes of the arguments are batch axes.
    """
    mean_error = np.asarray(mean) - bandit.centre
    weight_error = bandit.W if weights is None else bandit.W - np.asarray(weights)
    # Each context is uniform on [-1, 1], so it has mean 0 and variance 1/3.
    context_cost = _evaluate_quadratic(bandit.C, weight_error.mT).sum(axis=-1) / 3
    noise_cost = (np.square(std) * np.diag(bandit.C)).sum(axis=-1)
    return _evaluate_quadratic(bandit.C, mean_error) + context_cost + noise_cost


def _evaluate_quadratic(matrix: np.ndarray, x: ArrayLike) -> np.ndarray:
    x = np.asarray(x, dtype=np.float64)
    return (x @ matrix * x).sum(axis=-1)


def _compute_spectral_radius(matrix: np.ndarray) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())
