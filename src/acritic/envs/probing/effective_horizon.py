"""Measures how many steps ahead an action matters, which decides γ.

Two instances run the same episode with the same random actions, after a perturbation in which
each holds a different action. Either they soon converge, or a lasting difference in reward
outweighs the perturbation's cost, or neither.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from acritic.envs.probing.episode_runner import EpisodeRunner

DEFAULT_HORIZON = 100  # steps: 1 / (1 - γ), for γ = 0.99
PERTURBATION_STEPS = 20
MIN_RESPONSE_STEPS = 200  # since a delay may hide the perturbation for a while
MAX_RESPONSE_STEPS = 2000


class PerturbationResponse(NamedTuple):
    """The differences between the two instances, with a row for each step."""

    rewards: np.ndarray
    observations: np.ndarray
    has_terminated: bool

    def measure_duration(self) -> int | None:
        """Return the steps after the perturbation until under 1% of it is left, if observed."""
        magnitudes = np.abs(self.rewards)
        has_remainder = np.cumsum(magnitudes[::-1])[::-1] > 0.01 * magnitudes.sum()
        has_remainder |= (self.observations > 0.01 * self.observations.max(0)).any(1)
        if self.has_terminated or not magnitudes.any():
            return None
        steps = max(np.flatnonzero(has_remainder)[-1] + 1 - PERTURBATION_STEPS, 0)
        return int(steps) if len(magnitudes) - PERTURBATION_STEPS >= 2 * steps + 10 else None

    def has_steady_tail(self) -> bool:
        """Return whether the late differences in reward nearly all have the same sign."""
        tail = np.sign(self.rewards[PERTURBATION_STEPS + DEFAULT_HORIZON // 2 :])
        return bool(abs(tail.sum()) >= 0.9 * np.abs(tail).sum())

    def find_long_horizon(self) -> int | None:
        """Return a longer horizon if the default one gives the perturbation the wrong sign."""

        def compute_fraction(horizon: int) -> float:
            discounts = (1 - 1 / horizon) ** np.arange(len(self.rewards))
            return self.rewards @ discounts / self.rewards.sum()

        if not self.rewards.sum() or not self.has_steady_tail():
            return None
        if compute_fraction(DEFAULT_HORIZON) >= 0:
            return None
        return next((horizon for horizon in (200, 500) if compute_fraction(horizon) > 0.5), 1000)


def measure_horizon(first: EpisodeRunner, second: EpisodeRunner, max_steps: int) -> int | None:
    """Return the effective horizon in steps, or None if there is no evidence against the default.

    Args:
        first: The runner of one instance.
        second: The runner of another, which gives the same episode for the same seed.
        max_steps: The budget of steps for both instances together.
    """
    max_length = min(max_steps // 4, MAX_RESPONSE_STEPS)
    durations = []
    last_step = first.step_count + second.step_count + max_steps

    def get_max_length() -> int:
        return min(max_length, (last_step - first.step_count - second.step_count) // 2)

    for seed, actions in enumerate(_generate_perturbations(first)):
        if get_max_length() < 2 * PERTURBATION_STEPS:
            break
        response = _measure_response(first, second, actions, seed, get_max_length())
        if (horizon := response.find_long_horizon()) and get_max_length():
            # With chaotic dynamics, one result may be a coincidence.
            repeat = _measure_response(first, second, actions, seed + 10, get_max_length())
            if repeat.find_long_horizon():
                return horizon
        durations.append(response.measure_duration())
    # Random discrete actions seldom get far in a maze, so they can't shorten the horizon.
    if first.actions.nvec or not durations or None in durations:
        return None
    horizon = max(5 * max(filter(None, durations), default=0), 10)
    return horizon if horizon < DEFAULT_HORIZON else None


def _generate_perturbations(runner: EpisodeRunner) -> Iterator[np.ndarray]:
    """Yield pairs of actions for the two instances to hold."""
    actions = runner.actions
    sampled = actions.sample_uniform(np.random.default_rng(0), 4)
    if actions.nvec:
        last = [*np.int32(actions.nvec) - 1, *[1] * len(actions.bounded)]
        yield np.array([np.zeros_like(sampled[0]), last], sampled.dtype)
        yield from (sampled[:2], sampled[2:])
    else:
        ones = np.ones_like(sampled[0])
        corner = np.sign(sampled[0])
        yield from np.array([[ones, -ones], [corner, 0 * ones], [-corner, sampled[1]]])


def _measure_response(
    first: EpisodeRunner,
    second: EpisodeRunner,
    held_actions: np.ndarray,
    seed: int,
    max_length: int,
) -> PerturbationResponse:
    """Apply one of `held_actions` in each instance, and then the same random actions in both."""
    generator = np.random.default_rng(seed)
    rows: list[np.ndarray] = []
    first.reset(100 + seed)
    second.reset(100 + seed)
    while True:
        actions = held_actions
        if len(rows) >= PERTURBATION_STEPS:
            actions = first.actions.sample_uniform(generator, 1).repeat(2, axis=0)
        first_step = first.step(actions[:1])
        second_step = second.step(actions[1:])
        rows.append(first.make_row(first_step) - second.make_row(second_step))
        is_over = first_step.is_last or second_step.is_last or len(rows) >= max_length
        if is_over or (len(rows) >= MIN_RESPONSE_STEPS and len(rows) % 50 == 0):
            differences = np.nan_to_num(np.array(rows))
            has_terminated = first_step.terminated or second_step.terminated
            response = PerturbationResponse(
                differences[:, 0], np.abs(differences[:, 3:]), has_terminated
            )
            has_decayed = response.measure_duration() is not None
            if is_over or has_decayed or not response.has_steady_tail():
                return response
