"""Derive the options of a run's `SpaceCodec` from its algorithm's settings."""

from collections.abc import Callable

from acritic.algorithm import Algorithm
from acritic.envs.goal_reward import GoalReward, HindsightUnavailableError
from acritic.errors import AcriticError
from acritic.settings import AUTO
from acritic.spaces.codec import CodecOptions, SpaceCodec
from acritic.spaces.spec import GoalComponents

# With two past observations, a recurrent cell doesn't have to learn to compute velocities.
RECURRENT_HISTORY_LENGTH = 2


def choose_codec_options(
    algorithm: Algorithm, env_options: CodecOptions, goals: GoalComponents | None = None
) -> CodecOptions:
    """Return the codec options for training `algorithm`.

    Args:
        algorithm: Determines the history length, the critic-only keys and whether costs are read.
        env_options: Provides the mask source and the origins, which depend on the environment.
        goals: The goal components of the observation if hindsight is enabled, or else None.

    Raises:
        AcriticError: If an explicit `history=0` contradicts `recurrent` or `smoothness`.
    """
    origins = env_options.origins
    if origins and goals:
        origins = share_goal_origins(origins, goals)
    return CodecOptions(
        origins=origins,
        mask=env_options.mask,
        history=_get_history_length(algorithm),
        cell=algorithm.recurrent_state_size,
        critic_only=str(algorithm.critic_only).split(",") if algorithm.critic_only else None,
        hindsight=goals is not None,
        costs=algorithm.cost_limit is not None,
    )


def apply_algorithm_options(algorithm: Algorithm, codec: SpaceCodec) -> SpaceCodec:
    """Return `codec` with the options that `algorithm` needs, and without hindsight.

    Raises:
        AcriticError: If `history` or `critic_only` is invalid for these settings and spaces.
    """
    return codec.with_options(**choose_codec_options(algorithm, codec.options)._asdict())


def _get_history_length(algorithm: Algorithm) -> int:
    if algorithm.history:
        return algorithm.history
    if algorithm.recurrent_state_size:
        setting_name, length = "recurrent", RECURRENT_HISTORY_LENGTH
    elif algorithm.smoothness:
        # A penalty on action changes is Markovian only if the last action is observed.
        setting_name, length = "smoothness", 1
    else:
        return 0
    if "history" in algorithm.explicit_names:
        raise AcriticError(
            f"history=0 can't be used: {setting_name} needs the last observation and action. "
            "Omit history, or set it to 1 or more."
        )
    return length


def uses_observation_origins(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` subtracts large offsets before observations become float32."""
    return algorithm.normalise_observations and algorithm.robust_scaling


def select_goal_reward(
    algorithm: Algorithm,
    build_goal_reward: Callable[[], GoalReward],
    warn: Callable[[str], None] | None = None,
) -> GoalReward | None:
    """Return the reward function for hindsight relabelling, or None if hindsight stays off.

    Args:
        algorithm: Its `hindsight` setting is true, false or "auto".
        build_goal_reward: Builds and verifies the function. Not called if `hindsight` is false.
        warn: Receives the reason if automatic hindsight stays off.

    Raises:
        HindsightUnavailableError: If `hindsight` is true, but the function can't be built.
    """
    requested = algorithm.requested_hindsight
    if requested != AUTO:
        return build_goal_reward() if requested else None
    try:
        goal_reward = build_goal_reward()
        goal_reward.check_auto_hindsight()
    except HindsightUnavailableError as error:
        if warn:
            warn(str(error))
        return None
    return goal_reward


def share_goal_origins(origins: list[float], goals: GoalComponents) -> list[float]:
    """Return `origins`, with the desired goal's entries replaced by the achieved goal's.

    Hindsight copies achieved goals into desired goals, so both need the same origins.
    """
    shared_origins = list(origins)
    for achieved_index, desired_index in zip(goals.achieved, goals.desired, strict=True):
        shared_origins[desired_index] = origins[achieved_index]
    return shared_origins
