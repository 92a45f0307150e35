"""Small environments whose values, gradients and optimal policies are known exactly.

Each keeps its parameters as float64 NumPy arrays, which `acritic.experiments.solvers` reads.
"""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array
from numpy.typing import ArrayLike

from acritic.envs.adapters.jax_to_gymnasium import JaxToGymnasium
from acritic.envs.jax_env import JaxEnv
from acritic.errors import AcriticError, suggest_close_match

StepOutput = tuple[Array, Array, Array, Array]


class _ExactEnv(JaxEnv):
    fast_keys = True
    cheap_reset = True


class ShortCorridor(_ExactEnv):
    """Sutton and Barto's example 13.1: three cells with the same observation, then the goal.

    Action 0 moves left and 1 moves right, except in the middle cell, where they are swapped. The
    reward is -1 at every step.

    Args:
        max_steps: The time limit.
    """

    def __init__(self, max_steps: int = 1000) -> None:
        self.max_steps = _parse_integer("max_steps", max_steps, minimum=1)
        self.observation_space = Discrete(1)
        self.action_space = Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(0), jnp.int32(0)

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        goes_right = (action == 1) != (state == 1)
        cell = jnp.maximum(state + jnp.where(goes_right, 1, -1), 0)
        return cell, jnp.int32(0), jnp.float32(-1), cell == 3


class FiniteMDP(_ExactEnv):
    """Any finite Markov decision process, with the state's index as the observation.

    Without any of the four arrays, it is `FiniteMDP.random()`.

    Args:
        transitions: `transitions[s, a, t]` is the probability that action a leads from s to t.
        rewards: `rewards[s, a]` is the mean reward for action a in state s.
        start: The probability of each initial state.
        terminal: Whether each state ends the episode; by default none does. The rows of a terminal
            state in `transitions` and `rewards` are ignored.
        max_steps: The time limit.
        reward_noise: The standard deviation of Gaussian noise on each reward.

    Raises:
        AcriticError: If an argument has the wrong shape or an invalid value.
    """

    def __init__(
        self,
        transitions: ArrayLike | None = None,
        rewards: ArrayLike | None = None,
        start: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        max_steps: int = 200,
        reward_noise: float = 0.0,
    ) -> None:
        if all(array is None for array in (transitions, rewards, start, terminal)):
            transitions, rewards, start, terminal = _sample_mdp_tables(states=5, actions=3, seed=0)
        self.rewards = _parse_array("rewards", rewards, "states", "actions")
        states, actions = self.rewards.shape
        flags = np.zeros(states) if terminal is None else _parse_array("terminal", terminal, states)
        if not np.isin(flags, (0, 1)).all():
            raise AcriticError("terminal must hold one true or false for each state.")
        self.terminal = flags == 1

        table = _parse_array("transitions", transitions, states, actions, states)
        table[self.terminal] = np.eye(states)[self.terminal, None]
        self.rewards[self.terminal] = 0
        self.transitions = _parse_probabilities("transitions", table)
        self.start = _parse_probabilities("start", _parse_array("start", start, states))
        if self.start[self.terminal].any():
            raise AcriticError(
                "An episode can't begin in a terminal state. Set start to 0 for those states."
            )

        self.max_steps = _parse_integer("max_steps", max_steps, minimum=1)
        self.reward_noise = _parse_float("reward_noise", reward_noise, minimum=0)
        self.observation_space = Discrete(states)
        self.action_space = Discrete(actions)

    @classmethod
    def random(cls, states: int = 5, actions: int = 3, seed: int = 0) -> "FiniteMDP":
        """Return a random MDP in which every step terminates with probability 0.1.

        Args:
            states: The number of non-terminal states. One terminal state is added.
            actions: The number of actions.
            seed: Determines the transitions and the rewards.
        """
        states = _parse_integer("states", states, minimum=1)
        actions = _parse_integer("actions", actions, minimum=1)
        return cls(*_sample_mdp_tables(states, actions, _parse_integer("seed", seed, minimum=0)))

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = _sample_index(key, _compute_cdf(self.start))
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        reward = _add_reward_noise(jnp.float32(self.rewards)[state, action], self.reward_noise, key)
        state = _sample_index(key, _compute_cdf(self.transitions)[state, action])
        return state, state, reward, jnp.asarray(self.terminal)[state]


class LinearQuadratic(_ExactEnv):
    """The regulator x' = Ax + Ba + noise·N(0, I), with reward -(xᵀQx + aᵀRa) and x₀ ~ N(0, I).

    The default A and B are a damped oscillator, which is stable without control, so the state
    doesn't overflow under an untrained policy.

    Args:
        A: The state matrix.
        B: The input matrix, of shape [states, actions].
        Q: The state cost, which is symmetric and positive semi-definite; by default the identity.
        R: The action cost, which is symmetric and positive definite; by default the identity.
        noise: The standard deviation of the process noise.
        max_steps: The time limit.
        reward_noise: The standard deviation of Gaussian noise on each reward.
        bound: Actions are clipped to [-bound, bound]. By default they are unbounded.

    Raises:
        AcriticError: If an argument has the wrong shape or an invalid value.
    """

    def __init__(
        self,
        A: ArrayLike = ((0.9, 0.3), (-0.1, 0.9)),
        B: ArrayLike = ((0.0,), (0.5,)),
        Q: ArrayLike | None = None,
        R: ArrayLike | None = None,
        noise: float = 0.1,
        max_steps: int = 50,
        reward_noise: float = 0.0,
        bound: float | None = None,
    ) -> None:
        states = len(_parse_array("A", A, "states", "states"))
        self.A = _parse_array("A", A, states, states)
        self.B = _parse_array("B", B, states, "actions")
        actions = self.B.shape[1]
        self.Q = _parse_cost_matrix("Q", Q, states, is_definite=False)
        self.R = _parse_cost_matrix("R", R, actions, is_definite=True)
        self.noise = _parse_float("noise", noise, minimum=0)
        self.max_steps = _parse_integer("max_steps", max_steps, minimum=1)
        self.reward_noise = _parse_float("reward_noise", reward_noise, minimum=0)
        self.bound = math.inf if bound is None else _parse_float("bound", bound, minimum=0)
        self.observation_space = Box(-np.inf, np.inf, (states,), np.float32)
        self.action_space = Box(-self.bound, self.bound, (actions,), np.float32)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.normal(key, (len(self.A),), jnp.float32)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        A, B, Q, R, action = map(jnp.float32, (self.A, self.B, self.Q, self.R, action))
        action = jnp.clip(action, -self.bound, self.bound)
        cost = state @ Q @ state + action @ R @ action
        state = A @ state + B @ action
        if self.noise:
            state += self.noise * jax.random.normal(key, state.shape, jnp.float32)
        return state, state, _add_reward_noise(-cost, self.reward_noise, key), jnp.bool_(False)


class ContinuousBandit(_ExactEnv):
    """The bandit of Silver et al. 2014: one step, with reward -(a - a*)ᵀC(a - a*).

    The eigenvalues of C alternate between 1 and 0.1, and its eigenvectors are random.

    Args:
        dimensions: The size of an action.
        contexts: The size of the observation x, which is uniform on [-1, 1]. The optimal action is
            a* = 4 + Wx, which lies between 3 and 5. With 0, a* is 4 in every dimension.
        seed: Determines C and W.
        bound: Actions are clipped to [-bound, bound]. By default they are unbounded.

    Raises:
        AcriticError: If an argument is invalid, or `bound` excludes an optimal action.
    """

    max_steps = 1

    def __init__(
        self, dimensions: int = 10, contexts: int = 0, seed: int = 0, bound: float | None = None
    ) -> None:
        self.dimensions = _parse_integer("dimensions", dimensions, minimum=1)
        self.contexts = _parse_integer("contexts", contexts, minimum=0)
        rng = _make_stable_rng(_parse_integer("seed", seed, minimum=0))
        axes, _ = np.linalg.qr(rng.normal(size=(dimensions, dimensions)))
        self.C = axes * np.resize([1.0, 0.1], dimensions) @ axes.T
        self.centre = np.full(dimensions, 4.0)
        weights = rng.normal(size=(dimensions, contexts))
        self.W = weights / np.abs(weights).sum(axis=1, keepdims=True)

        self.bound = math.inf if bound is None else _parse_float("bound", bound, minimum=0)
        max_optimal_action = 5 if contexts else 4
        if self.bound < max_optimal_action:
            raise AcriticError(
                f"bound={bound} excludes the optimal action. Use at least {max_optimal_action}."
            )
        self.observation_space = Box(-1, 1, (contexts,), np.float32) if contexts else Discrete(1)
        self.action_space = Box(-self.bound, self.bound, (dimensions,), np.float32)

    def reset(self, key: Array) -> tuple[Array, Array]:
        if not self.contexts:
            return jnp.int32(0), jnp.int32(0)
        context = jax.random.uniform(key, (self.contexts,), jnp.float32, -1, 1)
        return context, context

    def step(self, state: Array, action: Array, key: Array) -> StepOutput:
        error = jnp.clip(jnp.float32(action), -self.bound, self.bound) - jnp.float32(self.centre)
        if self.contexts:
            error -= jnp.float32(self.W) @ state
        return state, state, -error @ jnp.float32(self.C) @ error, jnp.bool_(True)


def _make_entry_point(env_class: type[JaxEnv]) -> Callable[..., JaxToGymnasium]:
    """Return the function that `gymnasium.make` calls to build `env_class`."""

    def make_env(render_mode: str | None = None, **kwargs: Any) -> JaxToGymnasium:
        if render_mode is not None:
            raise AcriticError(f"{env_class.__name__} can't be rendered. Omit render_mode.")
        parameters = inspect.signature(env_class).parameters
        for name in kwargs:
            if name not in parameters:
                suggestion = suggest_close_match(name, parameters)
                raise AcriticError(
                    f"{env_class.__name__} has no argument {name!r}.{suggestion} "
                    f"It takes {', '.join(parameters)}."
                )
        return JaxToGymnasium(env_class(**kwargs))

    return make_env


make_shortcorridor = _make_entry_point(ShortCorridor)
make_finitemdp = _make_entry_point(FiniteMDP)
make_linearquadratic = _make_entry_point(LinearQuadratic)
make_continuousbandit = _make_entry_point(ContinuousBandit)


def _make_stable_rng(seed: int) -> np.random.RandomState:
    """Return a generator whose stream NumPy never changes, so a seed keeps its meaning."""
    return np.random.RandomState(seed % 2**32)


def _sample_mdp_tables(
    states: int, actions: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the `transitions`, `rewards`, `start` and `terminal` of `FiniteMDP.random`."""
    rng = _make_stable_rng(seed)
    nonterminal_transitions = 0.9 * rng.dirichlet(np.full(states, 0.5), size=(states + 1, actions))
    transitions = np.pad(nonterminal_transitions, [(0, 0), (0, 0), (0, 1)], constant_values=0.1)
    terminal = np.arange(states + 1) == states
    return transitions, rng.normal(size=(states + 1, actions)), ~terminal / states, terminal


def _compute_cdf(probabilities: np.ndarray) -> Array:
    """Return sums that end at exactly 1, so that rounding can't select an impossible state."""
    totals = probabilities.cumsum(axis=-1)
    return jnp.float32(totals / totals[..., -1:])


def _sample_index(key: Array, cdf: Array) -> Array:
    return jnp.sum(cdf <= jax.random.uniform(key, (), jnp.float32), dtype=jnp.int32)


def _add_reward_noise(reward: Array, std: float, key: Array) -> Array:
    if not std:
        return reward
    return reward + std * jax.random.normal(jax.random.fold_in(key, 1), (), jnp.float32)


def _parse_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise AcriticError(f"{name} must be an integer, at least {minimum}, not {value!r}.")
    return int(value)


def _parse_float(name: str, value: Any, minimum: float) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not minimum <= value < math.inf:
        raise AcriticError(f"{name} must be a finite number, at least {minimum}, not {value!r}.")
    return float(value)


def _parse_array(name: str, value: Any, *shape: int | str) -> np.ndarray:
    """Return `value` as a new float64 array of `shape`, in which a string allows any size but 0."""
    requirement = (
        f"{name} must be an array of finite numbers with shape [{', '.join(map(str, shape))}]"
    )
    if value is None:
        raise AcriticError(f"{requirement}, but it is missing.")
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise AcriticError(
            f"{requirement}, but it has uneven rows or non-numeric values."
        ) from None
    if array.ndim != len(shape) or not all(
        size > 0 if isinstance(expected, str) else size == expected
        for size, expected in zip(array.shape, shape, strict=True)
    ):
        raise AcriticError(f"{requirement}, but its shape is {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise AcriticError(f"{requirement}, but it holds a NaN or an infinity.")
    return array


def _parse_probabilities(name: str, array: np.ndarray) -> np.ndarray:
    totals = array.sum(axis=-1, keepdims=True)
    invalid_entries = np.argwhere((array < 0) | (np.abs(totals - 1) > 1e-5))
    if len(invalid_entries):
        row = invalid_entries[0, :-1].tolist()
        raise AcriticError(
            f"{name}{row or ''} must be probabilities, none negative, that sum to 1, "
            f"not {array[tuple(row)]}."
        )
    return array / totals


def _parse_cost_matrix(
    name: str, value: ArrayLike | None, size: int, is_definite: bool
) -> np.ndarray:
    matrix = np.eye(size) if value is None else _parse_array(name, value, size, size)
    eigenvalues = np.linalg.eigvalsh(matrix)
    is_positive = eigenvalues[0] > 0 if is_definite else eigenvalues[0] >= -1e-9 * eigenvalues[-1]
    if not (is_positive and np.allclose(matrix, matrix.T)):
        kind = "positive" if is_definite else "no negative"
        raise AcriticError(f"{name} is a cost, so it must be symmetric, with {kind} eigenvalues.")
    return (matrix + matrix.T) / 2
