"""Errors for NaN and infinity, whether they come from the environment or from learning."""

from collections.abc import Mapping

import numpy as np

from acritic.errors import AcriticError
from acritic.spaces.observations import ObservationCodec, is_all_finite


class NonFiniteError(AcriticError):
    """NaN or infinity has reached the engine's state, which must not replace a checkpoint."""


class DivergenceError(NonFiniteError):
    """NaN or infinity has also reached the networks, which must not be saved as the policy."""


def create_divergence_error(metrics: Mapping[str, float]) -> DivergenceError:
    """Return the error for a diverged run, which names the non-finite values in `metrics`."""
    causes = [f"{name} is {mean}" for name, mean in metrics.items() if not np.isfinite(mean)]
    cause = " and ".join(causes) or "the networks hold NaN or infinity"
    return DivergenceError(f"Learning diverged: {cause}. Try a lower learning rate.")


def check_step_finite(
    observation_codec: ObservationCodec, next_obs: np.ndarray, reward: np.ndarray
) -> None:
    """Check the raw observations and the rewards of one step in each environment.

    Raises:
        AcriticError: If any value in `next_obs` or `reward` is NaN or infinite.
    """
    observation_codec.check_finite(next_obs)
    if not is_all_finite(reward):
        value = reward[~np.isfinite(reward)][0]
        raise AcriticError(
            f"The environment's reward is {value}. Make step return a finite float32 reward."
        )


def create_missing_cost_error() -> AcriticError:
    """Return the error for a step without a finite cost in a run with a `cost_limit`."""
    return AcriticError(
        'cost_limit needs a finite number in info["cost"] at every step. '
        "Make step return 0 there when it has no cost."
    )
