"""Which episodes an evaluation runs, and how it acts in them."""

import math
from typing import Literal, NamedTuple

from acritic.policy.trajectory_recording import RecordingMode

ActionMode = Literal["greedy", "sampled", "random"]


class EvaluationConfig(NamedTuple):
    """The settings of one evaluation.

    Attributes:
        episode_count: The number of episodes, unless `step_budget` or `stops_after_cut` lowers it.
        seed: The seed of the environments, and of sampled and random actions.
        max_steps: The length at which evaluation cuts an episode.
        action_mode: How a policy's actions are chosen. "random" ignores the policy.
        step_budget: After the first episode, none starts that is expected to exceed this number of
            steps in total.
        expected_length: The length to expect of an episode, until a longer one has been seen.
        skipped_episodes: The number of episodes to skip first, if they come in a fixed order.
        stops_after_cut: Whether to start no more episodes once one has been cut.
        is_paired: Whether to seed the episodes so that any other policy can run the same ones.
        recording_mode: Which steps to keep in `Evaluation.recording`, if any.
    """

    episode_count: int
    seed: int
    max_steps: int
    action_mode: ActionMode = "greedy"
    step_budget: float = math.inf
    expected_length: int = 1
    skipped_episodes: int = 0
    stops_after_cut: bool = False
    is_paired: bool = False
    recording_mode: RecordingMode | None = None


def compute_eval_env_count(episode_count: int, max_env_count: int) -> int:
    """Return the smallest number of environments that needs no more rounds than `max_env_count`."""
    round_count = math.ceil(episode_count / max_env_count)
    return math.ceil(episode_count / round_count)
